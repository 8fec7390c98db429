// Where a call's results go when the caller brings no outputs: each where its
// input is, or where the first is if they do not pair up. Immutable.

#ifndef MUSTER_CLIENT_SESSION_RESULT_PLACES_H_
#define MUSTER_CLIENT_SESSION_RESULT_PLACES_H_

#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "muster/tensor.h"

namespace muster::client {

class ResultPlaces {
 public:
  explicit ResultPlaces(absl::Span<const TensorView> inputs) {
    for (const TensorView& input : inputs) places_.push_back(input.gpu());
  }

  std::optional<Gpu> Of(size_t result, size_t results) const {
    if (places_.empty()) return std::nullopt;
    return places_[results == places_.size() ? result : 0];
  }

 private:
  std::vector<std::optional<Gpu>> places_;
};

}  // namespace muster::client

#endif  // MUSTER_CLIENT_SESSION_RESULT_PLACES_H_
