#include "collectives/base/stack.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace muster::collectives {

std::string Stack::Frame::ToString() const {
  return absl::StrCat(file, ":", line, " (`", function, "`)");
}

std::string Stack::Summary() const {
  if (state == State::kStopped) return "is stopped or frozen";
  if (state == State::kHoldsGil) return "holds the GIL";
  if (frames.empty()) return "";
  const auto own =
      std::find_if(frames.begin(), frames.end(),
                   [](const Frame& frame) { return !frame.in_library; });
  return "is in " + (own == frames.end() ? frames.front() : *own).ToString();
}

std::vector<std::string> Stack::Lines(size_t most) const {
  std::vector<std::string> lines;
  lines.reserve(frames.size());
  for (const Frame& frame : frames) lines.push_back(frame.ToString());
  if (lines.size() <= most) return lines;
  const auto gap = lines.begin() + static_cast<int>(2 * most / 3);
  const auto count = static_cast<int>(lines.size() - most + 1);
  *gap = absl::StrCat("(", count, " more)");
  lines.erase(gap + 1, gap + count);
  return lines;
}

}  // namespace muster::collectives
