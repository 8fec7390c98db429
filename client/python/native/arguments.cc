#include "client/python/native/arguments.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "client/api/call_specs.h"
#include "client/memory/footprint.h"
#include "client/python/native/tensors.h"
#include "collectives/base/errors.h"
#include "collectives/base/text.h"

namespace muster::python {
namespace {

absl::Status WrongKind(absl::string_view option, const char* kind,
                       nb::handle value) {
  constexpr size_t kMostBytes = 80;
  return collectives::Invalid(
      option, " must be ", kind, ", not ",
      collectives::Printable(nb::repr(value).c_str(), kMostBytes));
}

// Anything with __index__, and no float.
template <typename Integer>
bool ReadInteger(nb::handle value, Integer& number) {
  const nb::object index = nb::steal(PyNumber_Index(value.ptr()));
  if (!index.is_valid()) PyErr_Clear();
  return index.is_valid() && nb::try_cast(index, number);
}

bool ReadIntegers(nb::handle value, std::vector<int64_t>& numbers) {
  try {
    for (const nb::handle item : value) {
      if (!ReadInteger(item, numbers.emplace_back())) return false;
    }
    return true;
  } catch (const nb::python_error&) {
    return false;
  }
}

bool ReadTruth(nb::handle value, bool& truth) {
  const int answer = PyObject_IsTrue(value.ptr());
  if (answer < 0) PyErr_Clear();
  truth = answer > 0;
  return answer >= 0;
}

template <typename Word, typename Target>
absl::Status ReadWord(absl::string_view option, nb::handle value,
                      absl::StatusOr<Word> (*parse)(absl::string_view),
                      Target& target) {
  std::string text;
  if (!nb::try_cast(value, text)) return WrongKind(option, "a string", value);
  const absl::StatusOr<Word> word = parse(text);
  if (word.ok()) target = *word;
  return word.status();
}

// The outputs, if they are the input itself. The root of a broadcast never
// writes those.
std::optional<Outputs> KeptInput(const Tree& input, const Tree& out) {
  std::vector<Tensor> outputs;
  const internal::Leaves leaves = internal::Flattened(out).leaves;
  for (const TensorView& view : leaves.dense) {
    absl::StatusOr<Tensor> output = Array{view}.AsOutput();
    if (!output.ok()) return std::nullopt;
    outputs.push_back(*std::move(output));
  }
  if (!leaves.sparse.empty() ||
      !client::AreSameViews(internal::Flattened(input).leaves.dense, outputs)) {
    return std::nullopt;
  }
  return Outputs(std::move(outputs));
}

}  // namespace

absl::StatusOr<std::optional<absl::Duration>> TimeoutFrom(nb::handle value) {
  if (value.is_none()) return std::nullopt;
  const nb::object given = nb::hasattr(value, "total_seconds")
                               ? value.attr("total_seconds")()
                               : nb::borrow(value);
  double seconds = 0;
  if (!nb::try_cast(given, seconds) || std::isnan(seconds))
    return WrongKind("timeout", "seconds or a timedelta", value);
  return absl::Seconds(seconds);
}

Arguments::Arguments(nb::handle tensors, nb::handle out,
                     const nb::dict& options,
                     std::optional<int> rank_in_broadcast)
    : input(TreeFrom(tensors)) {
  for (const auto [option, value] : options) {
    if (!value.is_none())
      problem.Update(Read(nb::borrow<nb::str>(option).c_str(), value));
  }
  if (!out.is_none()) {
    absl::StatusOr<Outputs> brought = OutputsFrom(out);
    if (!brought.ok() && rank_in_broadcast == root) {
      if (std::optional<Outputs> kept = KeptInput(input, TreeFrom(out)))
        brought = *std::move(kept);
    }
    problem.Update(brought.status());
    if (brought.ok()) outputs = *std::move(brought);
    // The SDK sees only a list of outputs, and could not tell.
    const bool is_plain = std::holds_alternative<TensorView>(input.node);
    if (!out.is(tensors) && (!is_plain || outputs.tensors().size() != 1) &&
        StructureOf(input) != StructureOf(TreeFrom(out))) {
      problem.Update(
          collectives::Invalid("out has another structure than the input"));
    }
  }
  const auto* tensor = std::get_if<TensorView>(&input.node);
  if (problem.ok() || (tensor != nullptr && !tensor->status().ok())) return;
  input = {TensorView::Invalid(problem)};
  outputs = {};
}

absl::Status Arguments::Read(absl::string_view option, nb::handle value) {
  const auto unless = [&](bool read, const char* kind) {
    return read ? absl::OkStatus() : WrongKind(option, kind, value);
  };
  if (option == "op") return ReadWord(option, value, ParseReduceOp, op);
  if (option == "hint") return ReadWord(option, value, ParseHint, hint);
  if (option == "compression")
    return ReadWord(option, value, ParseDType, compression);
  if (option == "name") return unless(nb::try_cast(value, name), "a string");
  if (option == "key")
    return unless(ReadInteger(value, key.emplace()), "an integer of 64 bits");
  if (option == "tag")
    return unless(ReadInteger(value, tag), "an integer of 64 bits");
  if (option == "axis")
    return unless(ReadInteger(value, axis.emplace()), "an integer");
  if (option == "splits")
    return unless(ReadIntegers(value, splits), "a list of integers");
  if (option == "receive_splits")
    return unless(ReadIntegers(value, receive_splits), "a list of integers");
  if (option == "padded")
    return unless(ReadTruth(value, padded), "true or false");
  if (option == "strict")
    return unless(ReadTruth(value, strict), "true or false");
  if (option == "stack")
    return unless(ReadTruth(value, stack), "true or false");
  if (option == "exclusive")
    return unless(ReadTruth(value, exclusive), "true or false");
  if (option == "ok") return unless(ReadTruth(value, vote), "true or false");
  if (option == "timeout") {
    const auto read = TimeoutFrom(value);
    timeout = read.value_or(std::nullopt);
    return read.status();
  }
  // As root, to or source. No send may go to rank 0 by mistake.
  root = client::kNoRank;
  // The caller has put ranks in place of the members' names.
  if (std::string text; nb::try_cast(value, text))
    return client::NoSuchMember(text);
  return unless(ReadInteger(value, root), "a rank");
}

GatherOptions Arguments::ForGather(std::vector<int64_t>* sizes) const {
  return {
      axis.value_or(0), outputs, name,           key,  timeout, hint, padded,
      strict,           sizes,   /*vote=*/false, stack};
}

ReduceOptions Arguments::ForReduce() const {
  return {op, outputs, name, key, timeout, hint, axis, compression};
}

ScatterOptions Arguments::ForScatter(std::vector<int64_t>* sizes) const {
  return {axis.value_or(0), splits, op,          outputs, name,          key,
          timeout,          hint,   compression, sizes,   receive_splits};
}

}  // namespace muster::python
