// A nest whose structure is known only at run time. It describes itself as the
// C++ nests do, so that Python and C++ replicas can share a group.
//
// In Python it is a Tensor, Tensors, a list, a dict with str keys, or for a
// sparse tensor, a tuple of its values, indices and dense shape.

#ifndef MUSTER_CLIENT_PYTHON_NATIVE_TREE_H_
#define MUSTER_CLIENT_PYTHON_NATIVE_TREE_H_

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

struct Tree {
  using List = std::vector<Tree>;
  using Map = std::map<std::string, Tree>;

  // A whole nest that is Tensors. Its result is a list of NumPy's arrays.
  struct Flat {
    size_t size = 0;
    std::shared_ptr<const std::vector<Tensor>> tensors;  // Null in a blank.
  };

  std::variant<TensorView, IndexedSlices, List, Map, Flat> node;
};

// These need the GIL.
Tree TreeFrom(nb::handle object);
nb::object ToPython(const Tree& tree);
// Its tensors in the order of a call's results.
absl::StatusOr<Outputs> OutputsFrom(nb::handle object);

}  // namespace muster::python

template <>
struct muster::internal::Nest<muster::python::Tree> {
  using Result = python::Tree;
  static Result Flatten(const python::Tree& tree, Leaves& leaves);
  static void Fill(Results& results, Result& result);
};

#endif  // MUSTER_CLIENT_PYTHON_NATIVE_TREE_H_
