#include "server/codec/call_codec.h"

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "collectives/base/errors.h"
#include "collectives/base/text.h"

namespace muster::server {
namespace {

// The daemon and the SDK cast these enums to and from those of muster.v1.
using C = collectives::Collective;
using E = collectives::EngineKind;
using S = collectives::Stack::State;

template <typename Enum>
constexpr bool AreEqual(std::initializer_list<std::pair<Enum, int>> pairs) {
  return std::all_of(pairs.begin(), pairs.end(), [](const auto& pair) {
    return static_cast<int>(pair.first) == pair.second;
  });
}

static_assert(AreEqual<C>({{C::kUnspecified, v1::COLLECTIVE_UNSPECIFIED},
                           {C::kBarrier, v1::BARRIER},
                           {C::kCommit, v1::COMMIT},
                           {C::kAllGather, v1::ALL_GATHER},
                           {C::kAllReduce, v1::ALL_REDUCE},
                           {C::kBroadcast, v1::BROADCAST},
                           {C::kReduce, v1::REDUCE},
                           {C::kGather, v1::GATHER},
                           {C::kScatter, v1::SCATTER},
                           {C::kReduceScatter, v1::REDUCE_SCATTER},
                           {C::kAllToAll, v1::ALL_TO_ALL},
                           {C::kSend, v1::SEND},
                           {C::kRecv, v1::RECV},
                           {C::kSubgroup, v1::SUBGROUP},
                           {C::kCheckEqual, v1::CHECK_EQUAL}}));
static_assert(AreEqual<Hint>({{Hint::kAuto, v1::AUTO},
                              {Hint::kRing, v1::RING},
                              {Hint::kNccl, v1::NCCL}}));
static_assert(AreEqual<ReduceOp>({{ReduceOp::kSum, v1::SUM},
                                  {ReduceOp::kMean, v1::MEAN},
                                  {ReduceOp::kProd, v1::PROD},
                                  {ReduceOp::kMin, v1::MIN},
                                  {ReduceOp::kMax, v1::MAX},
                                  {ReduceOp::kAnd, v1::AND},
                                  {ReduceOp::kOr, v1::OR},
                                  {ReduceOp::kXor, v1::XOR}}));
static_assert(AreEqual<DType>({{DType::kBool, v1::BOOL},
                               {DType::kInt8, v1::INT8},
                               {DType::kInt16, v1::INT16},
                               {DType::kInt32, v1::INT32},
                               {DType::kInt64, v1::INT64},
                               {DType::kUInt8, v1::UINT8},
                               {DType::kUInt16, v1::UINT16},
                               {DType::kUInt32, v1::UINT32},
                               {DType::kUInt64, v1::UINT64},
                               {DType::kFloat16, v1::FLOAT16},
                               {DType::kBFloat16, v1::BFLOAT16},
                               {DType::kFloat32, v1::FLOAT32},
                               {DType::kFloat64, v1::FLOAT64},
                               {DType::kComplex64, v1::COMPLEX64},
                               {DType::kComplex128, v1::COMPLEX128},
                               {DType::kFloat8E4M3FN, v1::FLOAT8_E4M3FN},
                               {DType::kFloat8E4M3FNUZ, v1::FLOAT8_E4M3FNUZ},
                               {DType::kFloat8E5M2, v1::FLOAT8_E5M2},
                               {DType::kFloat8E5M2FNUZ, v1::FLOAT8_E5M2FNUZ},
                               {DType::kFloat8E8M0FNU, v1::FLOAT8_E8M0FNU}}));
static_assert(AreEqual<E>({{E::kNone, v1::NO_ENGINE},
                           {E::kCpu, v1::CPU_ENGINE},
                           {E::kNccl, v1::NCCL_ENGINE},
                           {E::kDelegate, v1::DELEGATE}}));
static_assert(AreEqual<S>({{S::kNoFrames, v1::Stack::NO_FRAMES},
                           {S::kFrames, v1::Stack::FRAMES},
                           {S::kHoldsGil, v1::Stack::HOLDS_GIL},
                           {S::kStopped, v1::Stack::STOPPED}}));

// An unknown value stays unknown, where a bare cast could wrap to a known one.
template <typename Enum>
Enum Narrow(int value) {
  return static_cast<Enum>(value < 0 || value > UINT8_MAX ? UINT8_MAX : value);
}

collectives::Specs DecodeSpecs(
    const google::protobuf::RepeatedPtrField<v1::TensorSpec>& messages) {
  collectives::Specs specs;
  specs.reserve(messages.size());
  for (const v1::TensorSpec& message : messages) {
    collectives::TensorSpec& spec = specs.emplace_back();
    spec.dtype = Narrow<DType>(message.dtype());
    for (const int64_t size : message.shape()) spec.shape.push_back(size);
  }
  return specs;
}

std::vector<collectives::FlexibleInput> DecodeFlexible(
    const google::protobuf::RepeatedPtrField<v1::FlexibleInput>& messages) {
  std::vector<collectives::FlexibleInput> flexible;
  flexible.reserve(messages.size());
  for (const v1::FlexibleInput& each : messages) {
    flexible.push_back({each.input(),
                        Narrow<collectives::FlexibleInput::Kind>(each.kind()),
                        each.least(), each.most()});
  }
  return flexible;
}

}  // namespace

void Encode(const collectives::Specs& specs,
            google::protobuf::RepeatedPtrField<v1::TensorSpec>& messages) {
  messages.Reserve(static_cast<int>(specs.size()));
  for (const collectives::TensorSpec& spec : specs) {
    v1::TensorSpec& message = *messages.Add();
    message.set_dtype(static_cast<v1::DType>(spec.dtype));
    message.mutable_shape()->Add(spec.shape.begin(), spec.shape.end());
  }
}

void Encode(const collectives::Descriptor& descriptor,
            v1::Descriptor& message) {
  message.set_collective(static_cast<v1::Collective>(descriptor.collective));
  Encode(descriptor.inputs, *message.mutable_inputs());
  if (!descriptor.outputs.empty() && descriptor.outputs == descriptor.inputs) {
    message.set_outputs_as_inputs(true);
  } else {
    Encode(descriptor.outputs, *message.mutable_outputs());
  }
  message.set_axis(descriptor.axis);
  message.set_op(static_cast<v1::ReduceOp>(descriptor.op));
  message.set_hint(static_cast<v1::Hint>(descriptor.hint));
  message.set_padded(descriptor.padded);
  message.set_strict(descriptor.strict);
  message.set_stack(descriptor.stack);
  message.set_exclusive(descriptor.exclusive);
  message.set_vote(descriptor.vote);
  if (!descriptor.name.empty()) message.set_name(descriptor.name);
  if (!descriptor.refusal.ok()) {
    Encode(descriptor.refusal, *message.mutable_refusal());
  }
  message.set_root(descriptor.root);
  message.set_tag(descriptor.tag);
  message.mutable_splits()->Add(descriptor.splits.begin(),
                                descriptor.splits.end());
  if (descriptor.compression) {
    message.set_compression(static_cast<v1::DType>(*descriptor.compression));
  }
  if (!descriptor.structure.empty())
    message.set_structure(descriptor.structure);
  message.set_shape_only(descriptor.shape_only);
  message.mutable_dense_rows()->Add(descriptor.dense_rows.begin(),
                                    descriptor.dense_rows.end());
  message.set_can_densify(descriptor.can_densify);
  message.set_on_gpu(descriptor.on_gpu);
  for (const std::string& path : descriptor.paths) message.add_paths(path);
  for (const collectives::FlexibleInput& each : descriptor.flexible) {
    v1::FlexibleInput& added = *message.add_flexible();
    added.set_input(each.input);
    added.set_kind(static_cast<v1::FlexibleInput::Kind>(each.kind));
    added.set_least(each.least);
    added.set_most(each.most);
  }
  if (!descriptor.note.empty()) message.set_note(descriptor.note);
  for (const std::string& path : descriptor.constant_paths)
    message.add_constant_paths(path);
  message.set_is_list(descriptor.is_list);
  message.set_check_only(descriptor.check_only);
  message.set_launched_early(descriptor.launched_early);
  message.mutable_receive_splits()->Add(descriptor.receive_splits.begin(),
                                        descriptor.receive_splits.end());
  if (const absl::string_view site = descriptor.site.text(); !site.empty())
    message.set_site(site.data(), site.size());
  message.set_same_site(descriptor.same_site);
  message.mutable_digests()->Add(descriptor.digests.begin(),
                                 descriptor.digests.end());
}

collectives::Descriptor Decode(const v1::Descriptor& message) {
  return {
      .collective = Narrow<collectives::Collective>(message.collective()),
      .inputs = DecodeSpecs(message.inputs()),
      .outputs = DecodeSpecs(message.outputs_as_inputs() ? message.inputs()
                                                         : message.outputs()),
      .axis = message.axis(),
      .op = Narrow<ReduceOp>(message.op()),
      .hint = Narrow<Hint>(message.hint()),
      .padded = message.padded(),
      .strict = message.strict(),
      .vote = message.vote(),
      .name = message.name(),
      .refusal =
          message.has_refusal() ? Decode(message.refusal()) : absl::OkStatus(),
      .root = message.root(),
      .tag = message.tag(),
      .splits = {message.splits().begin(), message.splits().end()},
      .compression = message.compression() == v1::DTYPE_UNSPECIFIED
                         ? std::nullopt
                         : std::optional(Narrow<DType>(message.compression())),
      .structure = message.structure(),
      .shape_only = message.shape_only(),
      .dense_rows = {message.dense_rows().begin(), message.dense_rows().end()},
      .can_densify = message.can_densify(),
      .on_gpu = message.on_gpu(),
      .paths = {message.paths().begin(), message.paths().end()},
      .flexible = DecodeFlexible(message.flexible()),
      .note = message.note(),
      .constant_paths = {message.constant_paths().begin(),
                         message.constant_paths().end()},
      .is_list = message.is_list(),
      .check_only = message.check_only(),
      .launched_early = message.check_only() && message.launched_early(),
      .receive_splits = {message.receive_splits().begin(),
                         message.receive_splits().end()},
      .site = collectives::Site(message.site()),
      .same_site = message.same_site(),
      .digests = {message.digests().begin(), message.digests().end()},
      .stack = message.stack(),
      .exclusive = message.exclusive()};
}

void Encode(const collectives::Stack& stack, v1::Stack& message) {
  message.Clear();
  message.set_state(static_cast<v1::Stack::State>(stack.state));
  for (const collectives::Stack::Frame& frame : stack.frames) {
    v1::Stack::Frame& added = *message.add_frames();
    added.set_file(frame.file);
    added.set_line(frame.line);
    added.set_function(frame.function);
    added.set_in_library(frame.in_library);
  }
}

collectives::Stack Decode(const v1::Stack& message) {
  constexpr size_t kMostBytes = 400;
  collectives::Stack stack;
  if (v1::Stack::State_IsValid(message.state()))
    stack.state = static_cast<S>(message.state());
  for (const v1::Stack::Frame& frame : message.frames()) {
    if (stack.frames.size() == collectives::kMaxStackFrames) break;
    stack.frames.push_back(
        {collectives::Printable(frame.file(), kMostBytes), frame.line(),
         collectives::Printable(frame.function(), kMostBytes),
         frame.in_library()});
  }
  return stack;
}

void Encode(const absl::Status& error, v1::Error& message) {
  message.set_code(static_cast<int>(error.code()));
  message.set_message(std::string(error.message()));
  for (const int rank : RanksAtFault(error)) message.add_ranks(rank);
}

absl::Status Decode(const v1::Error& message) {
  return collectives::FaultFromWire(message.code(), message.message(),
                                    message.ranks());
}

}  // namespace muster::server
