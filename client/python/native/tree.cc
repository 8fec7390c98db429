#include "client/python/native/tree.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <tuple>
#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/python/native/ndarrays.h"
#include "client/python/native/tensors.h"
#include "client/session/call.h"
#include "collectives/base/status_macros.h"

namespace muster {

using python::Tree;

namespace {

Tree FlattenNode(const Tree& tree, internal::Leaves& leaves) {
  using internal::Nest;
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

}  // namespace

Tree internal::Nest<Tree>::Flatten(const Tree& tree, Leaves& leaves) {
  Tree blank = FlattenNode(tree, leaves);
  if (tree.details != nullptr) {
    if (!tree.details->labels.empty()) {
      absl::StrAppend(&leaves.structure, leaves.structure.empty() ? "" : " ",
                      tree.details->labels);
    }
    leaves.details = tree.details->nest;
    blank.details = tree.details;
  }
  return blank;
}

void internal::Nest<Tree>::Fill(Results& results, Tree& result) {
  if (result.details != nullptr && result.details->has_placeholders)
    result.node = Tree::List(results.dense_left());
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

// An input's position, a v1::FlexibleInput::Kind, and its least and greatest
// integer.
using Flexible = std::tuple<int, int, int64_t, int64_t>;

void MakeDetails(Details* self, std::string labels,
                 const std::vector<std::string>& paths,
                 const std::vector<std::string>& constant_paths,
                 const std::vector<Flexible>& flexible, const std::string& note,
                 bool is_list) {
  const auto nest = std::make_shared<client::NestDetails>();
  v1::Descriptor& fields = nest->fields;
  for (const std::string& path : paths) fields.add_paths(path);
  for (const std::string& path : constant_paths)
    fields.add_constant_paths(path);
  bool has_placeholders = false;
  for (const auto& [input, kind, least, most] : flexible) {
    v1::FlexibleInput& added = *fields.add_flexible();
    added.set_input(input);
    added.set_kind(static_cast<v1::FlexibleInput::Kind>(kind));
    added.set_least(least);
    added.set_most(most);
    has_placeholders |= kind == v1::FlexibleInput::PLACEHOLDER;
  }
  fields.set_note(note);
  fields.set_is_list(is_list);
  new (self) Details{std::move(labels), nest, has_placeholders};
}

// For tensors of bytes that are to travel as one of this length.
Details DetailsOfBytes(int64_t length) {
  const auto nest = std::make_shared<client::NestDetails>();
  client::AddSpec(DType::kUInt8, {length}, *nest->fields.mutable_inputs());
  return {.nest = nest};
}

bool HasDetails(nb::handle object) {
  return nb::isinstance<nb::tuple>(object) && nb::len(object) == 2;
}

// After an error, the size of `outputs` is the position of the one at fault.
absl::Status AddOutputs(nb::handle object, std::vector<Tensor>& outputs) {
  if (nb::isinstance<Array>(object)) {
    MUSTER_ASSIGN_OR_RETURN(Tensor output,
                            nb::cast<const Array&>(object).AsOutput());
    outputs.push_back(std::move(output));
    return absl::OkStatus();
  }
  if (nb::isinstance<nb::tuple>(object))
    return absl::InvalidArgumentError("out cannot be sparse");
  absl::Status status;
  if (nb::isinstance<nb::list>(object)) {
    for (const nb::handle item : object) {
      if (status.ok()) status = AddOutputs(item, outputs);
    }
    return status;
  }
  std::map<std::string, nb::handle> sorted;
  for (const auto [key, item] : nb::borrow<nb::dict>(object))
    sorted[nb::cast<std::string>(key)] = item;
  for (const auto& [key, item] : sorted) {
    if (status.ok()) status = AddOutputs(item, outputs);
  }
  return status;
}

void AddLeaves(const Tree& tree, nb::list& leaves) {
  if (const auto* tensor = std::get_if<TensorView>(&tree.node)) {
    leaves.append(Array{*tensor});
  } else if (const auto* slices = std::get_if<IndexedSlices>(&tree.node)) {
    leaves.append(
        nb::make_tuple(Array{slices->values}, Array{slices->indices}));
  } else if (const auto* flat = std::get_if<Tree::Flat>(&tree.node)) {
    for (const Tensor& item : *flat->tensors) {
      // NumPy lacks bfloat16 and float8, and before 2.0 more than 32
      // dimensions.
      leaves.append(item.dtype() == DType::kBFloat16 ||
                            IsFloat8(item.dtype()) || item.shape().size() > 32
                        ? nb::cast(Array{item})
                        : ToNdarray(item, /*writable=*/true));
    }
  } else if (const auto* items = std::get_if<Tree::List>(&tree.node)) {
    for (const Tree& item : *items) AddLeaves(item, leaves);
  } else {
    for (const auto& [key, item] : std::get<Tree::Map>(tree.node))
      AddLeaves(item, leaves);
  }
}

}  // namespace

void BindTrees(nb::module_& module) {
  nb::class_<Details>(module, "Details")
      .def("__init__", MakeDetails)
      .def_static("of_bytes", DetailsOfBytes);
}

Tree TreeFrom(nb::handle object) {
  if (nb::isinstance<Array>(object))
    return {nb::cast<const Array&>(object).view};
  if (nb::isinstance<Arrays>(object)) {
    const auto& tensors = nb::cast<const Arrays&>(object).tensors;
    return {Tree::Flat{tensors->size(), tensors}};
  }
  if (HasDetails(object)) {
    Tree tree = TreeFrom(object[0]);
    tree.details =
        std::make_shared<const Details>(nb::cast<const Details&>(object[1]));
    return tree;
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
  nb::list leaves;
  AddLeaves(tree, leaves);
  return leaves;
}

absl::StatusOr<Outputs> OutputsFrom(nb::handle object) {
  const bool has_details = HasDetails(object);
  const nb::object tree =
      has_details ? nb::object(object[0]) : nb::borrow(object);
  if (nb::isinstance<Arrays>(tree)) {
    const auto& arrays = nb::cast<const Arrays&>(tree);
    if (!arrays.writable) return NotWritable();
    return Outputs(*arrays.tensors);
  }
  std::vector<Tensor> outputs;
  const absl::Status status = AddOutputs(tree, outputs);
  if (status.ok()) return Outputs(std::move(outputs));
  if (!has_details) return status;
  const auto& paths = nb::cast<const Details&>(object[1]).nest->fields.paths();
  if (std::cmp_greater_equal(outputs.size(), paths.size())) return status;
  return absl::Status(
      status.code(), absl::StrCat(paths[static_cast<int>(outputs.size())], ": ",
                                  status.message()));
}

std::string StructureOf(Tree tree) {
  tree.details = nullptr;
  return internal::Flattened(tree).leaves.structure;
}

}  // namespace python
}  // namespace muster
