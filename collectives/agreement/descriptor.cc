#include "collectives/agreement/descriptor.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "collectives/base/errors.h"
#include "collectives/base/limits.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"
#include "collectives/kernels/kernels.h"

namespace muster::collectives {
namespace {

// Indexed by Collective.
constexpr std::array<Traits, 16> kTraits = {{
    {.name = "call"},
    {.name = "barrier"},
    {.name = "commit"},
    {.name = "all_gather", .joins = true},
    {.name = "all_reduce", .reduces = true},
    {.name = "broadcast", .from_root = true},
    {.name = "reduce", .reduces = true, .to_root = true},
    {.name = "gather", .joins = true, .to_root = true},
    {.name = "scatter", .cuts = true, .from_root = true},
    {.name = "reduce_scatter", .reduces = true, .cuts = true},
    {.name = "all_to_all", .joins = true, .cuts = true},
    {.name = "send", .point_to_point = true},
    {.name = "recv", .point_to_point = true},
    {.name = "the creation"},
    {.name = "check_equal", .compares = true},
    {.name = "scan", .reduces = true, .scans = true},
}};

absl::Status PastLimit(absl::string_view what, int64_t value, int64_t limit) {
  return absl::ResourceExhaustedError(
      absl::StrCat(what, " is ", value, ", and the limit is ", limit));
}

absl::Status ValidateSizes(absl::Span<const TensorSpec> specs) {
  if (specs.size() > kMaxTensorsPerCall) {
    return PastLimit("the number of tensors",
                     static_cast<int64_t>(specs.size()), kMaxTensorsPerCall);
  }
  int64_t total = 0;
  for (const TensorSpec& spec : specs) {
    MUSTER_ASSIGN_OR_RETURN(const int64_t bytes, CheckedBytes(spec));
    total += bytes;
  }
  if (total > kMaxCallBytes) {
    return PastLimit("the size in bytes", total, kMaxCallBytes);
  }
  return absl::OkStatus();
}

absl::Status ValidateInput(const Descriptor& descriptor,
                           const TensorSpec& input) {
  const Traits& traits = descriptor.traits();
  const int dimensions =
      static_cast<int>(input.shape.size()) + descriptor.stack;
  const bool needs_axis = traits.has_axis() && !descriptor.shape_only;
  if (needs_axis && dimensions == 0) {
    return Invalid(ToString(input), " is a scalar, which has no axis for ",
                   traits.name, "; reshape it to [1]",
                   traits.cuts ? "" : ", or ask for stack");
  }
  if (needs_axis &&
      (descriptor.axis < -dimensions || descriptor.axis >= dimensions)) {
    return Invalid("axis ", descriptor.axis, " is out of range for ",
                   ToString(input));
  }
  return traits.reduces && !descriptor.check_only
             ? CheckReduction(input.dtype, descriptor.op)
             : absl::OkStatus();
}

absl::Status ValidateSparse(const Descriptor& descriptor) {
  if (descriptor.collective != Collective::kAllReduce ||
      descriptor.op > ReduceOp::kMean) {
    return absl::UnimplementedError(
        "sparse input can only be summed or averaged, by all_reduce");
  }
  if (!descriptor.outputs.empty()) {
    return Invalid("a call with sparse input takes no outputs");
  }
  if (2 * descriptor.dense_rows.size() > descriptor.inputs.size()) {
    return Invalid("a sparse tensor lacks its indices or its values");
  }
  auto input = descriptor.inputs.begin() + descriptor.num_dense();
  for (const int64_t rows : descriptor.dense_rows) {
    const TensorSpec& indices = *input++;
    const TensorSpec& values = *input++;
    if (rows < 0 || values.shape.empty() ||
        indices != TensorSpec{DType::kInt64, {values.shape[0]}}) {
      return Invalid("the indices ", ToString(indices), " and the values ",
                     ToString(values), " make no sparse tensor of ", rows,
                     " rows");
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateFlexible(const Descriptor& descriptor) {
  constexpr std::array kOfNumbers = {DType::kBool, DType::kInt64,
                                     DType::kUInt64, DType::kFloat64,
                                     DType::kComplex128};
  int previous = -1;
  for (const FlexibleInput& each : descriptor.flexible) {
    if (each.input <= std::exchange(previous, each.input) ||
        std::cmp_greater_equal(each.input, descriptor.num_dense())) {
      return Invalid("the flexible inputs are not dense inputs in order");
    }
    const DType dtype = descriptor.inputs[each.input].dtype;
    const bool sound =
        each.kind == FlexibleInput::Kind::kNumbers
            ? std::count(kOfNumbers.begin(), kOfNumbers.end(), dtype) > 0
        : each.kind == FlexibleInput::Kind::kPlaceholder
            ? descriptor.shape_only
            : each.kind == FlexibleInput::Kind::kEmpty;
    if (!sound) {
      return Invalid("input ", each.input, " cannot be flexible in that way");
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateCompression(const Descriptor& descriptor) {
  if (descriptor.compression != DType::kFloat16 &&
      descriptor.compression != DType::kBFloat16) {
    return Invalid("compression must be to float16 or bfloat16");
  }
  if (!descriptor.traits().reduces || descriptor.op > ReduceOp::kMean) {
    return Invalid("only sums and means can be compressed");
  }
  return absl::OkStatus();
}

absl::Status ValidateCheck(const Descriptor& descriptor) {
  if (descriptor.collective == Collective::kCommit || descriptor.on_gpu ||
      descriptor.compression || !descriptor.dense_rows.empty() ||
      !descriptor.flexible.empty()) {
    return Invalid(
        "check_only goes with no commit, on_gpu or compression, and with no "
        "sparse or flexible input");
  }
  return absl::OkStatus();
}

absl::Status ValidateSplits(const Descriptor& descriptor, int size) {
  const size_t count = descriptor.splits.size();
  if (std::cmp_not_equal(count, size) &&
      count != size * descriptor.inputs.size()) {
    return Invalid("there are ", count, " splits for a group of ", size);
  }
  for (size_t i = 0; i < descriptor.inputs.size(); ++i) {
    const TensorSpec& input = descriptor.inputs[i];
    const std::vector<int64_t> splits = SplitsOf(descriptor, i, size);
    int64_t rest = input.shape[AxisOf(descriptor, input)];
    for (const int64_t length : splits) {
      rest = length < 0 || length > rest ? -1 : rest - length;
    }
    if (rest != 0) {
      return Invalid(AtInput(descriptor, i, "the splits ["),
                     absl::StrJoin(splits, ","),
                     "] are not lengths that add up to axis ", descriptor.axis,
                     " of ", ToString(input));
    }
  }
  return absl::OkStatus();
}

// Only these codes tell the other replicas that their group is still usable.
absl::Status AsRefusal(const absl::Status& reason) {
  const bool keeps_code =
      absl::IsUnimplemented(reason) || absl::IsResourceExhausted(reason);
  return {keeps_code ? reason.code() : absl::StatusCode::kInvalidArgument,
          Printable(reason.message(), kMaxReasonBytes)};
}

}  // namespace

absl::string_view NameOf(EngineKind engine) {
  constexpr std::array kNames = {"none", "cpu", "nccl", "delegate"};
  const auto index = static_cast<size_t>(engine);
  return kNames[index < kNames.size() ? index : 0];
}

const Traits& TraitsOf(Collective collective) {
  const auto index = static_cast<size_t>(collective);
  return kTraits[index < kTraits.size() ? index : 0];
}

absl::Status Validate(const Descriptor& descriptor) {
  if (!descriptor.refusal.ok()) return AsRefusal(descriptor.refusal);
  const Traits& traits = descriptor.traits();
  if (&traits == kTraits.data()) {
    return Invalid("the collective is missing or unknown");
  }
  if (descriptor.op > ReduceOp::kXor) return Invalid("unknown reduction");
  if (descriptor.hint > Hint::kNccl) return Invalid("unknown hint");
  if (descriptor.stack && (!traits.joins || traits.cuts))
    return Invalid("only a gather can stack");
  if (descriptor.name.size() > kMaxNameBytes) {
    return PastLimit("the name's length in bytes",
                     static_cast<int64_t>(descriptor.name.size()),
                     kMaxNameBytes);
  }
  if (descriptor.collective <= Collective::kCommit &&
      !descriptor.inputs.empty()) {
    return Invalid(traits.name, " takes no tensors");
  }
  if (traits.compares &&
      (descriptor.digests.size() != descriptor.inputs.size() ||
       descriptor.on_gpu || !descriptor.flexible.empty())) {
    return Invalid(traits.name,
                   " takes a digest for each input, and none that is flexible "
                   "or on_gpu");
  }
  absl::Status status = ValidateSizes(descriptor.inputs);
  status.Update(ValidateSizes(descriptor.outputs));
  if (descriptor.check_only) status.Update(ValidateCheck(descriptor));
  if (status.ok() && !descriptor.dense_rows.empty()) {
    status = ValidateSparse(descriptor);
  }
  for (size_t i = 0; status.ok() && i < descriptor.inputs.size(); ++i) {
    status = ValidateInput(descriptor, descriptor.inputs[i]);
    if (!status.ok())
      return {status.code(), AtInput(descriptor, i, status.message())};
  }
  if (status.ok() && !descriptor.flexible.empty())
    status = ValidateFlexible(descriptor);
  if (status.ok() && descriptor.compression) {
    status = ValidateCompression(descriptor);
  }
  return status;
}

absl::Status Validate(const Descriptor& descriptor, int rank, int size) {
  MUSTER_RETURN_IF_ERROR(Validate(descriptor));
  const Traits& traits = descriptor.traits();
  MUSTER_RETURN_IF_ERROR(ValidateRoot(descriptor, rank, size));
  const bool is_read = descriptor.collective != Collective::kRecv &&
                       (!traits.from_root || rank == descriptor.root);
  if (descriptor.shape_only && is_read) {
    return Invalid("the input has only a shape, where its bytes are needed");
  }
  if (!descriptor.receive_splits.empty() &&
      (descriptor.collective != Collective::kAllToAll ||
       descriptor.inputs.size() != 1 ||
       std::cmp_not_equal(descriptor.receive_splits.size(), size))) {
    return Invalid("there are ", descriptor.receive_splits.size(),
                   " splits to receive, where an all_to_all of one tensor has ",
                   size);
  }
  if (traits.cuts && is_read && !descriptor.splits.empty()) {
    return ValidateSplits(descriptor, size);
  }
  return absl::OkStatus();
}

absl::Status ValidateRoot(const Descriptor& descriptor, int rank, int size) {
  const Traits& traits = descriptor.traits();
  if (!traits.has_root() || (descriptor.collective == Collective::kRecv &&
                             descriptor.root == kAll && size > 1)) {
    return absl::OkStatus();
  }
  if (descriptor.root < 0 || descriptor.root >= size) {
    return Invalid("there is no rank ", descriptor.root, " in a group of ",
                   size);
  }
  if (traits.point_to_point && descriptor.root == rank) {
    return Invalid("a replica cannot send to itself");
  }
  return absl::OkStatus();
}

Descriptor Refusing(const Descriptor& descriptor, const absl::Status& reason) {
  constexpr size_t kNameBytes = 64;
  return {.collective = descriptor.collective,
          .axis = descriptor.axis,
          .name = Printable(descriptor.name, kNameBytes),
          .refusal = AsRefusal(reason),
          .root = descriptor.root,
          .tag = descriptor.tag,
          .check_only = descriptor.check_only,
          .launched_early = descriptor.launched_early,
          .site = descriptor.site};
}

int64_t BytesOf(absl::Span<const TensorSpec> specs) {
  int64_t total = 0;
  for (const TensorSpec& spec : specs) total += BytesOf(spec);
  return total;
}

int AxisOf(const Descriptor& descriptor, const TensorSpec& input) {
  if (descriptor.axis >= 0) return descriptor.axis;
  return descriptor.axis + static_cast<int>(input.shape.size()) +
         descriptor.stack;
}

int64_t InputBytesOf(const Descriptor& descriptor) {
  return descriptor.shape_only || descriptor.check_only ||
                 descriptor.traits().compares
             ? 0
             : BytesOf(descriptor.inputs);
}

std::vector<int64_t> SplitsOf(const Descriptor& descriptor, size_t input,
                              int size) {
  if (!descriptor.splits.empty()) {
    const auto first =
        descriptor.splits.begin() +
        (std::cmp_equal(descriptor.splits.size(), size) ? 0 : input * size);
    return {first, first + size};
  }
  const TensorSpec& spec = descriptor.inputs[input];
  const int64_t length = spec.shape[AxisOf(descriptor, spec)];
  std::vector<int64_t> splits(size, length / size);
  std::fill_n(splits.begin(), length % size, length / size + 1);
  return splits;
}

bool HasPlaceholder(const Descriptor& descriptor) {
  return std::any_of(descriptor.flexible.begin(), descriptor.flexible.end(),
                     [](const FlexibleInput& each) {
                       return each.kind == FlexibleInput::Kind::kPlaceholder;
                     });
}

std::string NameOfInput(const Descriptor& descriptor, size_t input,
                        absl::string_view otherwise) {
  return input < descriptor.paths.size()
             ? Printable(descriptor.paths[input], kMaxNameBytes)
             : absl::StrCat(otherwise, " ", input);
}

std::string AtInput(const Descriptor& descriptor, size_t input,
                    absl::string_view text) {
  if (input >= descriptor.paths.size()) return std::string(text);
  return absl::StrCat(NameOfInput(descriptor, input, ""), ": ", text);
}

int64_t FootprintOf(const Descriptor& descriptor) {
  size_t bytes = sizeof(Descriptor) + descriptor.name.size() +
                 descriptor.refusal.message().size() +
                 descriptor.structure.size() + descriptor.note.size() +
                 descriptor.site.text().size() +
                 descriptor.flexible.size() * sizeof(FlexibleInput) +
                 (descriptor.splits.size() + descriptor.receive_splits.size() +
                  descriptor.dense_rows.size() + descriptor.digests.size()) *
                     sizeof(int64_t);
  for (const auto* paths : {&descriptor.paths, &descriptor.constant_paths}) {
    for (const std::string& path : *paths)
      bytes += sizeof(std::string) + path.size();
  }
  for (const Specs* specs : {&descriptor.inputs, &descriptor.outputs}) {
    for (const TensorSpec& spec : *specs) {
      bytes += sizeof(TensorSpec) + spec.shape.size() * sizeof(int64_t);
    }
  }
  return static_cast<int64_t>(bytes);
}

std::string Title(const Descriptor& descriptor, const Instance& instance) {
  const Traits& traits = descriptor.traits();
  std::string title(traits.name);
  if (descriptor.collective == Collective::kSubgroup) return title;
  if (instance.number != 0) absl::StrAppend(&title, " #", instance.number);
  if (!descriptor.name.empty()) {
    absl::StrAppend(&title, " \"", Printable(descriptor.name, kMaxNameBytes),
                    "\"");
  }
  if (instance.key) absl::StrAppend(&title, " with key ", *instance.key);
  if (traits.point_to_point) {
    absl::StrAppend(
        &title, descriptor.collective == Collective::kSend ? " to " : " from ",
        descriptor.root == kAll ? "any rank"
        : descriptor.root < 0   ? "no rank"
                                : FormatRanks({descriptor.root}),
        " (tag ", descriptor.tag, ")");
  } else if (traits.has_root() && descriptor.root >= kAll) {
    absl::StrAppend(&title, " (root ", descriptor.root, ")");
  }
  if (traits.has_axis())
    absl::StrAppend(&title, " (axis ", descriptor.axis, ")");
  return title;
}

std::string TitleAndSite(const Descriptor& descriptor,
                         const Instance& instance) {
  return Title(descriptor, instance) + descriptor.site.At();
}

}  // namespace muster::collectives
