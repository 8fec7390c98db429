// What a collective takes, and what it gives back for that.
//
//   TensorView, Tensor, std::vector<float>, ...  ->  Tensor
//   IndexedSlices                                ->  IndexedSlices
//   Value                                        ->  Value
//   std::vector<T>, absl::Span<const T>, {a, b}  ->  std::vector<ResultOf<T>>
//   std::map<std::string, T>                     ->  a map with the same keys
//
// However many tensors a nest holds, and of whatever shapes and dtypes, it goes
// as one call. All replicas must pass the same structure. Maps match by key.

#pragma once

#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "muster/tensor.h"

namespace muster {

namespace client {
struct NestDetails;
}  // namespace client

// A sparse tensor: row indices[i] of a tensor of `dense_shape` is values[i],
// and the other rows are zero. An index may repeat, and its rows then add up.
struct IndexedSlices {
  TensorView values;
  TensorView indices;  // int32 or int64, and int64 in a result.
  Shape dense_shape;
};

// For a list or a map that mixes dense and sparse tensors.
using Value = std::variant<TensorView, IndexedSlices>;

namespace internal {

// A nest's tensors in order, and what else must be the same on every replica.
struct Leaves {
  absl::InlinedVector<TensorView, 1> dense;
  std::vector<IndexedSlices> sparse;
  std::string structure;
  std::vector<std::string>
      paths;  // Of the dense tensors, if the call needs them.
  std::shared_ptr<const client::NestDetails>
      details;  // Only Python's have any.
};

// Hands out a call's results in the order of its leaves. A replica that gets no
// result, as all but the root of a Gather do, gets empty tensors.
class Results {
 public:
  Results(absl::Span<const Tensor> dense,
          absl::Span<const IndexedSlices> sparse)
      : dense_(dense), sparse_(sparse) {}

  size_t dense_left() const { return dense_.size(); }
  Tensor NextDense() { return Next(dense_); }
  IndexedSlices NextSparse() { return Next(sparse_); }

 private:
  template <typename T>
  static T Next(absl::Span<const T>& rest) {
    if (rest.empty()) return {};
    const T& next = rest.front();
    rest.remove_prefix(1);
    return next;
  }

  absl::Span<const Tensor> dense_;
  absl::Span<const IndexedSlices> sparse_;
};

template <typename T>
concept Dense = std::is_convertible_v<const T&, TensorView>;

// Flatten adds the leaves, and returns a blank result of the same structure,
// for Fill to put the call's results into.
template <typename T>
struct Nest;

template <Dense T>
struct Nest<T> {
  using Result = Tensor;
  static Result Flatten(const T& tensor, Leaves& leaves) {
    leaves.dense.emplace_back(tensor);
    return {};
  }
  static void Fill(Results& results, Result& result) {
    result = results.NextDense();
  }
};

template <>
struct Nest<IndexedSlices> {
  using Result = IndexedSlices;
  static Result Flatten(const IndexedSlices& slices, Leaves& leaves) {
    // Sparse tensors travel behind the dense ones, which would lose their
    // places.
    absl::StrAppend(&leaves.structure, "(sparse at ",
                    leaves.dense.size() + leaves.sparse.size(), ")");
    leaves.sparse.push_back(slices);
    return {};
  }
  static void Fill(Results& results, Result& result) {
    result = results.NextSparse();
  }
};

template <>
struct Nest<Value> {
  using Result = Value;
  static Result Flatten(const Value& value, Leaves& leaves) {
    if (const auto* slices = std::get_if<IndexedSlices>(&value)) {
      return Nest<IndexedSlices>::Flatten(*slices, leaves);
    }
    return Nest<TensorView>::Flatten(std::get<TensorView>(value), leaves);
  }
  static void Fill(Results& results, Result& result) {
    result = result.index() == 0 ? Value(results.NextDense())
                                 : Value(results.NextSparse());
  }
};

template <typename T>
struct Nest<absl::Span<T>> {
  using Item = Nest<std::remove_const_t<T>>;
  using Result = std::vector<typename Item::Result>;
  static Result Flatten(absl::Span<const T> items, Leaves& leaves) {
    // The number of tensors says enough of a plain list that stands alone.
    const bool plain = Dense<T> && leaves.structure.empty();
    if (!plain) absl::StrAppend(&leaves.structure, "[", items.size(), "]");
    Result result;
    result.reserve(items.size());
    for (const T& item : items) result.push_back(Item::Flatten(item, leaves));
    return result;
  }
  static void Fill(Results& results, Result& result) {
    for (auto& item : result) Item::Fill(results, item);
  }
};

template <typename T>
requires(!Dense<std::vector<T>>) struct Nest<std::vector<T>>
    : Nest<absl::Span<const T>> {
};

template <typename T>
struct Nest<std::map<std::string, T>> {
  using Result = std::map<std::string, typename Nest<T>::Result>;
  static Result Flatten(const std::map<std::string, T>& items, Leaves& leaves) {
    Result result;
    leaves.structure += '{';
    for (const auto& [key, item] : items) {
      absl::StrAppend(&leaves.structure, result.empty() ? "\"" : ", \"", key,
                      "\"");
      result.emplace_hint(result.end(), key, Nest<T>::Flatten(item, leaves));
    }
    leaves.structure += '}';
    return result;
  }
  static void Fill(Results& results, Result& result) {
    for (auto& entry : result) Nest<T>::Fill(results, entry.second);
  }
};

// Adds where each tensor of a blank result lies, as in x["a"][0].
template <typename Result>
void AddPaths(const Result& result, const std::string& path,
              std::vector<std::string>& paths) {
  if constexpr (requires { typename Result::mapped_type; }) {
    for (const auto& [key, item] : result)
      AddPaths(item, absl::StrCat(path, "[\"", key, "\"]"), paths);
  } else if constexpr (requires { result.size(); }) {
    for (size_t i = 0; i < result.size(); ++i)
      AddPaths(result[i], absl::StrCat(path, "[", i, "]"), paths);
  } else {
    paths.push_back(path);
  }
}

// A nest, taken apart.
template <typename T>
struct Flattened {
  explicit Flattened(const T& nest) : blank(Nest<T>::Flatten(nest, leaves)) {}

  // The same structure around other tensors.
  typename Nest<T>::Result With(absl::Span<const Tensor> tensors) const {
    typename Nest<T>::Result result = blank;
    Results source(tensors, {});
    Nest<T>::Fill(source, result);
    return result;
  }

  Leaves leaves;
  typename Nest<T>::Result blank;
};

}  // namespace internal

template <typename T>
using ResultOf = typename internal::Nest<T>::Result;

// What a braced list of tensors is taken for.
using TensorList = std::vector<TensorView>;

}  // namespace muster
