#include "client/python/native/tree.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <type_traits>
#include <utility>

#include "client/python/native/ndarrays.h"
#include "client/python/native/tensors.h"

namespace muster {

using python::Tree;

Tree internal::Nest<Tree>::Flatten(const Tree& tree, Leaves& leaves) {
  // A list of tensors alone says less of itself than one of nests.
  if (const auto* list = std::get_if<Tree::List>(&tree.node)) {
    TensorList tensors;
    for (const Tree& item : *list) {
      if (const auto* tensor = std::get_if<TensorView>(&item.node))
        tensors.push_back(*tensor);
    }
    if (tensors.size() == list->size()) {
      Nest<TensorList>::Flatten(tensors, leaves);
      return {Tree::List(list->size())};
    }
  }
  return std::visit(
      [&]<typename Node>(const Node& node) -> Tree {
        if constexpr (std::is_same_v<Node, Tree::Flat>) {
          leaves.dense.insert(leaves.dense.end(), node.tensors->begin(),
                              node.tensors->end());
          return {Tree::Flat{node.size}};
        } else {
          return {Nest<Node>::Flatten(node, leaves)};
        }
      },
      tree.node);
}

void internal::Nest<Tree>::Fill(Results& results, Tree& result) {
  std::visit(
      [&]<typename Node>(Node& node) {
        if constexpr (std::is_same_v<Node, TensorView>) {
          node = results.NextDense();
        } else if constexpr (std::is_same_v<Node, Tree::Flat>) {
          const auto tensors = std::make_shared<std::vector<Tensor>>(node.size);
          Nest<TensorList>::Fill(results, *tensors);
          node.tensors = tensors;
        } else {
          Nest<Node>::Fill(results, node);
        }
      },
      result.node);
}

namespace python {
namespace {

absl::Status AddOutputs(nb::handle object, std::vector<Tensor>& outputs) {
  if (nb::isinstance<Array>(object)) {
    absl::StatusOr<Tensor> output = nb::cast<const Array&>(object).AsOutput();
    if (!output.ok()) return output.status();
    outputs.push_back(*std::move(output));
    return absl::OkStatus();
  }
  if (nb::isinstance<nb::tuple>(object))
    return absl::InvalidArgumentError("out cannot be sparse");
  absl::Status status;
  if (nb::isinstance<nb::list>(object)) {
    for (const nb::handle item : object)
      status.Update(AddOutputs(item, outputs));
    return status;
  }
  std::map<std::string, nb::handle> sorted;
  for (const auto [key, item] : nb::borrow<nb::dict>(object))
    sorted[nb::cast<std::string>(key)] = item;
  for (const auto& [key, item] : sorted)
    status.Update(AddOutputs(item, outputs));
  return status;
}

}  // namespace

Tree TreeFrom(nb::handle object) {
  if (nb::isinstance<Array>(object))
    return {nb::cast<const Array&>(object).view};
  if (nb::isinstance<Arrays>(object)) {
    const auto& tensors = nb::cast<const Arrays&>(object).tensors;
    return {Tree::Flat{tensors->size(), tensors}};
  }
  if (nb::isinstance<nb::tuple>(object)) {
    const auto shape = nb::cast<std::vector<int64_t>>(object[2]);
    return {IndexedSlices{nb::cast<const Array&>(object[0]).view,
                          nb::cast<const Array&>(object[1]).view,
                          {shape.begin(), shape.end()}}};
  }
  if (nb::isinstance<nb::list>(object)) {
    Tree::List list;
    for (const nb::handle item : object) list.push_back(TreeFrom(item));
    return {std::move(list)};
  }
  Tree::Map map;
  for (const auto [key, item] : nb::cast<nb::dict>(object))
    map[nb::cast<std::string>(key)] = TreeFrom(item);
  return {std::move(map)};
}

nb::object ToPython(const Tree& tree) {
  if (const auto* tensor = std::get_if<TensorView>(&tree.node))
    return nb::cast(Array{*tensor});
  if (const auto* slices = std::get_if<IndexedSlices>(&tree.node)) {
    return nb::make_tuple(
        Array{slices->values}, Array{slices->indices},
        std::vector(slices->dense_shape.begin(), slices->dense_shape.end()));
  }
  if (const auto* flat = std::get_if<Tree::Flat>(&tree.node)) {
    nb::list list;
    for (const Tensor& item : *flat->tensors) {
      // NumPy lacks bfloat16 and float8, and before 2.0 more than 32
      // dimensions.
      list.append(item.dtype() == DType::kBFloat16 || IsFloat8(item.dtype()) ||
                          item.shape().size() > 32
                      ? nb::cast(Array{item})
                      : ToNdarray(item, /*writable=*/true));
    }
    return list;
  }
  if (const auto* items = std::get_if<Tree::List>(&tree.node)) {
    nb::list list;
    for (const Tree& item : *items) list.append(ToPython(item));
    return list;
  }
  nb::dict dict;
  for (const auto& [key, item] : std::get<Tree::Map>(tree.node))
    dict[nb::cast(key)] = ToPython(item);
  return dict;
}

absl::StatusOr<Outputs> OutputsFrom(nb::handle object) {
  if (nb::isinstance<Arrays>(object)) {
    const auto& arrays = nb::cast<const Arrays&>(object);
    if (!arrays.writable) return NotWritable();
    return Outputs(*arrays.tensors);
  }
  std::vector<Tensor> outputs;
  if (absl::Status status = AddOutputs(object, outputs); !status.ok())
    return status;
  return Outputs(std::move(outputs));
}

}  // namespace python
}  // namespace muster
