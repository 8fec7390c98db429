#include "collectives/base/site.h"

#include <algorithm>

#include "collectives/base/text.h"

namespace muster::collectives {

Site::Site(absl::string_view text) {
  constexpr size_t kMostBytes = 400;
  if (text.empty()) return;
  text_ = std::make_shared<const std::string>(
      text.substr(text.size() - std::min(text.size(), kMostBytes)));
}

absl::string_view Site::place() const {
  const absl::string_view whole = text();
  return whole.substr(whole.rfind('/') + 1);
}

std::string Site::ToString() const {
  return Printable(text(), std::string::npos);
}

std::string Site::At() const { return known() ? " at " + ToString() : ""; }

}  // namespace muster::collectives
