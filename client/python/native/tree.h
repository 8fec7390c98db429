// A nest whose structure is known only at run time. It describes itself as the
// C++ nests do, so that Python and C++ replicas can share a group.
//
// In Python it is a Tensor, Tensors, a list, a dict with str keys, or for a
// sparse tensor, a tuple of its values, indices and dense shape. A whole tree
// may also come as a pair of itself and its Details.

#pragma once

#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "client/python/native/gil.h"
#include "muster/nest.h"
#include "muster/options.h"

namespace muster::python {

// muster._native.Details: what a Python nest has that C++ nests have not.
struct Details {
  // They extend the structure, so replicas must agree on them.
  std::string labels;
  std::shared_ptr<const client::NestDetails> nest;
  // Whether the results' number is for the root or the sender to say.
  bool has_placeholders = false;
};

struct Tree {
  using List = std::vector<Tree>;
  using Map = std::map<std::string, Tree>;

  // A whole nest that is Tensors. Its result is a list of NumPy's arrays.
  struct Flat {
    size_t size = 0;
    std::shared_ptr<const std::vector<Tensor>> tensors;  // Null in a blank.
  };

  std::variant<TensorView, IndexedSlices, List, Map, Flat> node;
  std::shared_ptr<const Details> details;  // Only a whole tree may have any.
};

// These need the GIL.
void BindTrees(nb::module_& module);
Tree TreeFrom(nb::handle object);
// A Tensor for one that stands alone, and otherwise a list of the leaves in
// order.
nb::object ToPython(const Tree& tree);
// Its tensors in the order of a call's results.
absl::StatusOr<Outputs> OutputsFrom(nb::handle object);
// Of the tensors alone, without any labels.
std::string StructureOf(Tree tree);

}  // namespace muster::python

template <>
struct muster::internal::Nest<muster::python::Tree> {
  using Result = python::Tree;
  static Result Flatten(const python::Tree& tree, Leaves& leaves);
  static void Fill(Results& results, Result& result);
};
