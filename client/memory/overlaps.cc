#include "client/memory/overlaps.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/base/status_macros.h"
#include "collectives/tensor/strided_copy.h"

namespace muster::client {
namespace {

absl::Status OutputsCollide(size_t first, size_t second) {
  return absl::InvalidArgumentError(
      absl::StrCat("outputs ", first, " and ", second,
                   " share memory; give each result an output of its own"));
}

absl::Status FindWrites(absl::Span<const TensorView> inputs,
                        absl::Span<const Tensor> outputs, Overlaps& overlaps) {
  for (const Tensor& output : outputs) {
    if (!output.status().ok()) return output.status();
    if (collectives::MayOverlapItself(output)) {
      return absl::InvalidArgumentError(
          "the output's strides make its elements overlap");
    }
  }
  overlaps.writes = Footprint(outputs);
  if (const auto pair = overlaps.writes.FindCollision())
    return OutputsCollide(pair->first, pair->second);
  const std::vector<int>& aliases = overlaps.writes.aliases();
  for (size_t i = 0; i < aliases.size(); ++i) {
    const size_t first = aliases[i];
    if (first == i) continue;
    if (inputs.size() != outputs.size() ||
        !IsSameView(inputs[first], inputs[i])) {
      return OutputsCollide(first, i);
    }
    overlaps.unwritten.push_back({i, first});
  }
  return absl::OkStatus();
}

// The same for the root of a broadcast that keeps only some of its inputs.
absl::Status FindWritesBesideKept(absl::Span<const TensorView> inputs,
                                  absl::Span<const Tensor> outputs,
                                  Overlaps& overlaps) {
  std::vector<Tensor> written(outputs.begin(), outputs.end());
  std::vector<size_t> kept;
  for (size_t i = 0; i < outputs.size() && i < inputs.size(); ++i) {
    if (!IsSameView(inputs[i], outputs[i])) continue;
    kept.push_back(i);
    written[i] = {};
  }
  MUSTER_RETURN_IF_ERROR(FindWrites(inputs, written, overlaps));
  for (const size_t i : kept) {
    overlaps.unwritten.push_back({.output = i});
    const Footprint memory(outputs.subspan(i, 1));
    if (!memory.Meets(overlaps.writes)) continue;
    size_t other = 0;
    while (!memory.Meets(
        Footprint(absl::MakeConstSpan(written).subspan(other, 1)))) {
      ++other;
    }
    return OutputsCollide(std::min(i, other), std::max(i, other));
  }
  return absl::OkStatus();
}

void FindReads(absl::Span<const TensorView> inputs,
               absl::Span<const Tensor> outputs, bool elementwise,
               Overlaps& overlaps) {
  const std::vector<int>& aliases = overlaps.writes.aliases();
  if (elementwise && AreSameViews(inputs, outputs)) {
    if (aliases.empty()) return;
  } else {
    overlaps.reads = Footprint(inputs);
    if (!overlaps.reads.Meets(overlaps.writes)) return;
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool in_place = elementwise && i < outputs.size() &&
                          IsSameView(inputs[i], outputs[i]) &&
                          (aliases.empty() || std::cmp_equal(aliases[i], i));
    if (!in_place && Footprint(inputs.subspan(i, 1)).Meets(overlaps.writes))
      overlaps.overwritten.push_back(i);
  }
}

}  // namespace

absl::StatusOr<Overlaps> FindOverlaps(absl::Span<const TensorView> inputs,
                                      absl::Span<const Tensor> outputs,
                                      Flow flow) {
  for (const TensorView& input : inputs) {
    if (!input.status().ok()) return input.status();
  }
  Overlaps overlaps;
  if (flow != Flow::kUnchanged) {
    MUSTER_RETURN_IF_ERROR(FindWrites(inputs, outputs, overlaps));
  } else if (AreSameViews(inputs, outputs)) {
    overlaps.keeps_input = true;
  } else {
    MUSTER_RETURN_IF_ERROR(FindWritesBesideKept(inputs, outputs, overlaps));
  }
  if (flow != Flow::kUnread)
    FindReads(inputs, outputs, flow == Flow::kElementwise, overlaps);
  return overlaps;
}

absl::Status CheckOutputs(absl::Span<const Tensor> outputs) {
  Overlaps overlaps;
  return FindWrites({}, outputs, overlaps);
}

}  // namespace muster::client
