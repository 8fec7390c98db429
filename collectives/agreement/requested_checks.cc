#include "collectives/agreement/requested_checks.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "collectives/agreement/mismatch.h"

namespace muster::collectives {
namespace {

bool HaveOneSite(const Descriptor& a, const Descriptor& b) {
  return a.site.place() == b.site.place();
}

bool HaveEqualDigests(const Descriptor& a, const Descriptor& b) {
  return a.digests == b.digests;
}

// The inputs in which they differ.
std::vector<size_t> UnequalInputs(const Descriptor& a, const Descriptor& b) {
  std::vector<size_t> inputs;
  for (size_t i = 0; i < a.digests.size(); ++i) {
    if (a.digests[i] != b.digests[i]) inputs.push_back(i);
  }
  return inputs;
}

std::string NameOfLeaf(const Descriptor& descriptor, size_t input) {
  return descriptor.inputs.size() == 1 && descriptor.paths.empty()
             ? "the tensor"
             : NameOfInput(descriptor, input, "tensor");
}

}  // namespace

absl::Status CompareSites(const GroupView& view, const Instance& instance,
                          const Table& table) {
  if (std::none_of(table.begin(), table.end(),
                   [](const auto& each) { return each->same_site; })) {
    return absl::OkStatus();
  }
  Table placed = table;
  for (auto& descriptor : placed) {
    if (!descriptor->site.known()) descriptor = nullptr;
  }
  const Descriptor& majority = *table[FindMajority(placed, HaveOneSite)];
  const auto agrees = [&](const auto& descriptor) {
    return descriptor == nullptr || HaveOneSite(majority, *descriptor);
  };
  if (std::all_of(placed.begin(), placed.end(), agrees))
    return absl::OkStatus();

  std::vector<Finding> findings;
  for (int rank = 0; rank < view.size(); ++rank) {
    if (placed[rank] == nullptr) continue;
    findings.push_back(
        {rank, !agrees(placed[rank]), placed[rank]->site.ToString()});
  }
  return ErrorWithFindings(
      absl::StatusCode::kInvalidArgument,
      absl::StrCat("Site mismatch in ", Title(view, majority, instance),
                   ": the call sites must be equal."),
      view, findings);
}

absl::Status CompareDigests(const GroupView& view, const Instance& instance,
                            const Table& table) {
  if (!table[0]->traits().compares) return absl::OkStatus();
  const Descriptor& majority = *table[FindMajority(table, HaveEqualDigests)];
  const size_t count = majority.inputs.size();
  size_t first = count;
  std::vector<Finding> findings;
  for (int rank = 0; rank < view.size(); ++rank) {
    const std::vector<size_t> unequal = UnequalInputs(majority, *table[rank]);
    if (unequal.empty()) {
      findings.push_back({rank, false, "taken to be right"});
      continue;
    }
    first = std::min(first, unequal.front());
    std::string text =
        absl::StrCat("other bits in ", NameOfLeaf(majority, unequal.front()));
    if (unequal.size() > 1) {
      absl::StrAppend(&text, " and in ", unequal.size() - 1, " more of ", count,
                      " tensors");
    }
    findings.push_back({rank, true, std::move(text)});
  }
  if (first == count) return absl::OkStatus();
  return ErrorWithSites(
      absl::StatusCode::kInvalidArgument,
      absl::StrCat("Value mismatch in ", Title(view, majority, instance), ": ",
                   NameOfLeaf(majority, first), " must be equal."),
      view, table, std::move(findings));
}

}  // namespace muster::collectives
