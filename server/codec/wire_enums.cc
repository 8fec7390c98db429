// The daemon and the SDK cast these enums to and from those of muster.v1.

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "collectives/agreement/descriptor.h"
#include "muster/v1/call.pb.h"

namespace muster::server {
namespace {

using C = collectives::Collective;
using E = collectives::EngineKind;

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
                           {C::kSubgroup, v1::SUBGROUP}}));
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
                           {E::kNccl, v1::NCCL_ENGINE}}));

}  // namespace
}  // namespace muster::server
