// Turns the arguments of a Group's collectives into CallSpecs. A bad argument
// never returns early: it becomes the call's refusal, so that all replicas hear
// of it.

#pragma once

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "client/session/call.h"
#include "muster/group.h"

namespace muster::client {

// In place of a root that could not be made out. It is no Recv's "any" either.
inline constexpr int kNoRank = -2;

absl::Status NoSuchMember(absl::string_view name);

// Takes those of the options that several collectives have.
template <typename Options>
CallSpec SpecOf(const internal::CallForm& form, const Options& options) {
  CallSpec spec{.name = options.name,
                .timeout = options.timeout,
                .awaited = form.waits,
                .site = form.site};
  spec.descriptor.set_collective(static_cast<v1::Collective>(form.kind));
  if constexpr (requires { options.key; }) spec.key = options.key;
  if constexpr (requires { options.out; }) spec.outputs = options.out.tensors();
  if constexpr (requires { options.sizes; }) spec.sizes = options.sizes;
  if constexpr (requires { options.tag; }) spec.descriptor.set_tag(options.tag);
  if constexpr (requires { options.vote; }) {
    if (options.vote) spec.descriptor.set_vote(true);
  }
  if constexpr (requires { options.hint; }) {
    spec.descriptor.set_hint(static_cast<v1::Hint>(options.hint));
  }
  if constexpr (requires { options.op; }) {
    spec.descriptor.set_op(static_cast<v1::ReduceOp>(options.op));
  }
  if constexpr (requires { options.compression; }) {
    if (options.compression) {
      spec.descriptor.set_compression(
          static_cast<v1::DType>(*options.compression));
    }
  }
  return spec;
}

// Each is for the collectives that take those options, and the first for
// CheckEqual.
CallSpec SpecOf(const Group& group, const internal::Leaves& leaves,
                const internal::CallForm& form, const CallOptions& options);
CallSpec SpecOf(const Group& group, const internal::Leaves& leaves,
                const internal::CallForm& form, const GatherOptions& options);
CallSpec SpecOf(const Group& group, const internal::Leaves& leaves,
                const internal::CallForm& form, const ReduceOptions& options);
CallSpec SpecOf(const Group& group, const internal::Leaves& leaves,
                const internal::CallForm& form,
                const BroadcastOptions& options);
CallSpec SpecOf(const Group& group, const internal::Leaves& leaves,
                const internal::CallForm& form, const ScatterOptions& options);
CallSpec SpecOf(const Group& group, const internal::Leaves& leaves,
                const internal::CallForm& form, const SendOptions& options);
CallSpec SpecOf(const Group& group, const internal::Leaves& leaves,
                const internal::CallForm& form, const RecvOptions& options);
CallSpec SpecOf(const Group& group, const internal::Leaves& leaves,
                const internal::CallForm& form, const ScanOptions& options);

// Describes the parts as the one tensor that they would make if joined.
absl::Status DescribeParts(absl::Span<const TensorView> parts, int size,
                           v1::Descriptor& descriptor);

}  // namespace muster::client
