#include "collectives/descriptor.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "collectives/fault.h"
#include "collectives/kernels.h"
#include "collectives/limits.h"

namespace muster::collectives {
namespace {

// Indexed by Collective.
constexpr std::array<Traits, 5> kTraits = {{
    {.name = "call"},
    {.name = "barrier"},
    {.name = "commit"},
    {.name = "all_gather", .joins = true},
    {.name = "all_reduce", .reduces = true},
}};

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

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
    const absl::StatusOr<int64_t> bytes = CheckedBytes(spec);
    if (!bytes.ok()) return bytes.status();
    total += *bytes;
  }
  if (total > kMaxCallBytes) {
    return PastLimit("the size in bytes", total, kMaxCallBytes);
  }
  return absl::OkStatus();
}

absl::Status ValidateInput(const Descriptor& descriptor,
                           const TensorSpec& input) {
  const Traits& traits = descriptor.traits();
  const auto dimensions = static_cast<int>(input.shape.size());
  if (traits.joins && dimensions == 0) {
    return Invalid(ToString(input), " is a scalar, which has no axis for ",
                   traits.name, "; reshape it to [1]");
  }
  if (traits.joins &&
      (descriptor.axis < -dimensions || descriptor.axis >= dimensions)) {
    return Invalid("axis ", descriptor.axis, " is out of range for ",
                   ToString(input));
  }
  if (traits.reduces && FindKernel(input.dtype, descriptor.op) == nullptr) {
    return Invalid("the reduction \"", NameOf(descriptor.op),
                   "\" has no meaning for ", NameOf(input.dtype));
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
  if (descriptor.name.size() > kMaxNameBytes) {
    return PastLimit("the name's length in bytes",
                     static_cast<int64_t>(descriptor.name.size()),
                     kMaxNameBytes);
  }
  if (descriptor.collective <= Collective::kCommit &&
      !descriptor.inputs.empty()) {
    return Invalid(traits.name, " takes no tensors");
  }
  absl::Status status = ValidateSizes(descriptor.inputs);
  status.Update(ValidateSizes(descriptor.outputs));
  for (const TensorSpec& input : descriptor.inputs) {
    if (status.ok()) status = ValidateInput(descriptor, input);
  }
  return status;
}

Descriptor Refusing(const Descriptor& descriptor, const absl::Status& reason) {
  constexpr size_t kNameBytes = 64;
  return {.collective = descriptor.collective,
          .axis = descriptor.axis,
          .name = Printable(descriptor.name, kNameBytes),
          .refusal = AsRefusal(reason)};
}

int64_t BytesOf(absl::Span<const TensorSpec> specs) {
  int64_t total = 0;
  for (const TensorSpec& spec : specs) total += BytesOf(spec);
  return total;
}

int AxisOf(const Descriptor& descriptor, const TensorSpec& input) {
  return descriptor.axis +
         (descriptor.axis < 0 ? static_cast<int>(input.shape.size()) : 0);
}

int64_t FootprintOf(const Descriptor& descriptor) {
  size_t bytes = sizeof(Descriptor) + descriptor.name.size() +
                 descriptor.refusal.message().size();
  for (const Specs* specs : {&descriptor.inputs, &descriptor.outputs}) {
    for (const TensorSpec& spec : *specs) {
      bytes += sizeof(TensorSpec) + spec.shape.size() * sizeof(int64_t);
    }
  }
  return static_cast<int64_t>(bytes);
}

std::string Title(const Descriptor& descriptor, const Instance& instance) {
  std::string title(descriptor.traits().name);
  if (!instance.key) absl::StrAppend(&title, " #", instance.number);
  if (!descriptor.name.empty()) {
    absl::StrAppend(&title, " \"", Printable(descriptor.name, kMaxNameBytes),
                    "\"");
  }
  if (instance.key) absl::StrAppend(&title, " with key ", *instance.key);
  if (descriptor.traits().joins) {
    absl::StrAppend(&title, " (axis ", descriptor.axis, ")");
  }
  return title;
}

}  // namespace muster::collectives
