#include "tests/gpu/doubles/nccl_kernel.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <utility>

#include "tests/gpu/doubles/machine.h"
#include "tests/support/reference.h"

namespace muster::doubles {
namespace {

using Kind = Signature::Kind;

DType DTypeFor(ncclDataType_t type) {
  static constexpr std::pair<ncclDataType_t, DType> kTypes[] = {
      {ncclInt8, DType::kInt8},       {ncclUint8, DType::kUInt8},
      {ncclInt32, DType::kInt32},     {ncclUint32, DType::kUInt32},
      {ncclInt64, DType::kInt64},     {ncclUint64, DType::kUInt64},
      {ncclFloat16, DType::kFloat16}, {ncclBfloat16, DType::kBFloat16},
      {ncclFloat32, DType::kFloat32}, {ncclFloat64, DType::kFloat64}};
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == type) return ours;
  }
  Violation("NCCL has no such type");
}

// As fmin and fmax do, for float32 and float64.
void ReplaceNan(test::Array& array, const test::Array& other) {
  const int64_t width = test::WidthOf(array.dtype);
  for (int64_t i = 0; !test::IsIntegral(array.dtype) && i < array.shape[0];
       ++i) {
    if (std::isnan(FloatAt(array, i)))
      array.bytes.replace(i * width, width, other.bytes, i * width, width);
  }
}

// Each step rounds to the type, the last rank comes first, and an average
// scales its terms before it adds them.
std::string ReduceAsNccl(const Signature& signature,
                         const std::vector<std::string>& parts) {
  constexpr ReduceOp kOps[] = {ReduceOp::kSum, ReduceOp::kProd, ReduceOp::kMax,
                               ReduceOp::kMin, ReduceOp::kSum};
  const DType dtype = DTypeFor(signature.type);
  const bool averages = signature.op == ncclAvg;
  if (signature.op > ncclAvg) Violation("NCCL has no such reduction");
  if (averages && test::IsIntegral(dtype))
    Violation("NCCL's average of integers is no mean");
  const auto count = static_cast<int64_t>(signature.count);
  const test::Array scale =
      averages
          ? test::MakeArray(
                dtype, {count},
                std::vector(count, 1.0 / static_cast<double>(parts.size())))
          : test::Array();
  test::Array total;
  for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
    test::Array term = {dtype, {count}, *part};
    if (averages) term = test::Reduce({term, scale}, ReduceOp::kProd, {2});
    if (part != parts.rbegin() &&
        (signature.op == ncclMin || signature.op == ncclMax)) {
      ReplaceNan(total, term);
      ReplaceNan(term, total);
    }
    total = part == parts.rbegin()
                ? term
                : test::Reduce({total, term}, kOps[signature.op], {2});
  }
  return total.bytes;
}

// All that passes between this rank and one other.
struct Traffic {
  std::string outgoing;
  size_t sent = 0;
  std::string incoming;
  size_t expected = 0;
  std::map<size_t, Signature> unchecked;  // By their place in `incoming`.
  size_t taken = 0;
};

size_t BytesOf(const Signature& signature) {
  return signature.count * test::WidthOf(DTypeFor(signature.type));
}

class Kernel {
 public:
  Kernel(Meeting& meeting, int rank)
      : meeting_(meeting),
        rank_(rank),
        size_(meeting.ranks[rank].size),
        traffic_(size_) {}

  void Run(const std::vector<Operation>& operations) {
    while (IsOn("hold")) {
      TurnOn("holding");
      if (std::any_of(
              meeting_.ranks, meeting_.ranks + size_,
              [](const Meeting::Rank& rank) { return rank.stopped.load(); }))
        return;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    for (const Operation& operation : operations) Post(operation);
    if (!Exchange()) return;
    for (const Operation& operation : operations) Finish(operation);
  }

 private:
  // Every rank of a collective hears from every other, if only its signature.
  static size_t Payload(const Signature& signature, int from, int to) {
    const bool moves =
        signature.kind == Kind::kBroadcast
            ? from == signature.root
            : signature.kind != Kind::kReduce || to == signature.root;
    return moves ? BytesOf(signature) : 0;
  }

  bool Receives(const Operation& operation, int peer) const {
    return operation.signature.kind != Kind::kPair ||
           (peer == operation.peer && operation.from == nullptr);
  }

  static char* Locate(const void* address, size_t offset, size_t size,
                      const Signature& signature) {
    if (reinterpret_cast<uintptr_t>(address) %
            test::WidthOf(DTypeFor(signature.type)) !=
        0) {
      Violation("a kernel's buffer is misaligned");
    }
    return Access(static_cast<const char*>(address) + offset, size,
                  /*on_gpu=*/true);
  }

  void Post(const Operation& operation) {
    const Signature& signature = operation.signature;
    for (int peer = 0; peer < size_; ++peer) {
      Traffic& traffic = traffic_[peer];
      if (Receives(operation, peer)) {
        traffic.unchecked[traffic.expected] = signature;
        traffic.expected += sizeof(signature) + Payload(signature, peer, rank_);
      }
      if (signature.kind == Kind::kPair &&
          (peer != operation.peer || operation.from == nullptr))
        continue;
      traffic.outgoing.append(reinterpret_cast<const char*>(&signature),
                              sizeof(signature));
      const size_t size = Payload(signature, rank_, peer);
      const size_t offset =
          signature.kind == Kind::kReduceScatter ? peer * size : 0;
      if (size > 0)
        traffic.outgoing.append(Locate(operation.from, offset, size, signature),
                                size);
    }
  }

  // Returns whether any byte has moved.
  bool Pump(int peer) {
    constexpr size_t kBytes = Meeting::Pipe::kBytes;
    Traffic& traffic = traffic_[peer];
    Meeting::Pipe& out = meeting_.pipes[rank_][peer];
    const size_t written = std::min({traffic.outgoing.size() - traffic.sent,
                                     kBytes - (out.written - out.read),
                                     kBytes - out.written % kBytes});
    std::memcpy(out.bytes + out.written % kBytes,
                traffic.outgoing.data() + traffic.sent, written);
    traffic.sent += written;
    out.written += written;

    Meeting::Pipe& in = meeting_.pipes[peer][rank_];
    const size_t read =
        std::min({traffic.expected - traffic.incoming.size(),
                  in.written - in.read, kBytes - in.read % kBytes});
    traffic.incoming.append(in.bytes + in.read % kBytes, read);
    in.read += read;
    std::erase_if(traffic.unchecked, [&](const auto& entry) {
      Signature theirs;
      if (entry.first + sizeof(theirs) > traffic.incoming.size()) return false;
      std::memcpy(static_cast<void*>(&theirs),
                  traffic.incoming.data() + entry.first, sizeof(theirs));
      if (theirs.kind != entry.second.kind)
        Violation("ranks have launched different calls");
      if (theirs != entry.second)
        Violation("ranks disagree on a count, type, reduction or root");
      return true;
    });
    return written + read > 0;
  }

  bool Exchange() {
    while (!meeting_.ranks[rank_].stopped) {
      bool done = true;
      bool moved = false;
      for (int peer = 0; peer < size_; ++peer) {
        const Traffic& traffic = traffic_[peer];
        if (traffic.sent == traffic.outgoing.size() &&
            traffic.incoming.size() == traffic.expected)
          continue;
        const bool stopped = meeting_.ranks[peer].stopped;
        const bool pumped = Pump(peer);
        if (stopped && !pumped) return false;
        done = false;
        moved |= pumped;
      }
      if (done) return true;
      if (!moved) std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    return false;
  }

  void Finish(const Operation& operation) {
    const Signature& signature = operation.signature;
    std::vector<std::string> parts;
    for (int peer = 0; peer < size_; ++peer) {
      if (!Receives(operation, peer)) continue;
      Traffic& traffic = traffic_[peer];
      const size_t size = Payload(signature, peer, rank_);
      if (size > 0)
        parts.push_back(
            traffic.incoming.substr(traffic.taken + sizeof(signature), size));
      traffic.taken += sizeof(signature) + size;
    }
    if (parts.empty()) return;
    if (signature.kind == Kind::kAllReduce || signature.kind == Kind::kReduce ||
        signature.kind == Kind::kReduceScatter) {
      parts = {ReduceAsNccl(signature, parts)};
    }
    const size_t size = BytesOf(signature);
    for (size_t i = 0; i < parts.size(); ++i)
      parts[i].copy(Locate(operation.to, i * size, size, signature), size);
  }

  Meeting& meeting_;
  const int rank_;
  const int size_;
  std::vector<Traffic> traffic_;
};

struct Range {
  bool Meets(const Range& other) const {
    return size > 0 && other.size > 0 && begin < other.begin + other.size &&
           other.begin < begin + size;
  }

  uintptr_t begin = 0;
  size_t size = 0;
};

// What one rank's operation reads and writes.
struct Buffers {
  Buffers(const Operation& operation, int rank, int size)
      : read{reinterpret_cast<uintptr_t>(operation.from),
             BytesOf(operation.signature)},
        written{reinterpret_cast<uintptr_t>(operation.to), read.size},
        in_place(read.begin == written.begin) {
    const bool is_root = rank == operation.signature.root;
    switch (operation.signature.kind) {
      case Kind::kAllGather:
        in_place = read.begin == written.begin + rank * read.size;
        written.size *= size;
        break;
      case Kind::kReduceScatter:
        in_place = written.begin == read.begin + rank * written.size;
        read.size *= size;
        break;
      case Kind::kBroadcast:
        if (!is_root) read = {};
        break;
      case Kind::kReduce:
        if (!is_root) written = {};
        break;
      case Kind::kPair:
        (operation.from == nullptr ? read : written) = {};
        break;
      case Kind::kAllReduce:
        break;
    }
  }

  Range read;
  Range written;
  bool in_place;
};

}  // namespace

void CheckOverlaps(const std::vector<Operation>& operations, int rank,
                   int size) {
  for (const Operation& operation : operations) {
    const Buffers own(operation, rank, size);
    if (!own.in_place && own.read.Meets(own.written))
      Violation("an input overlaps its output, and is not in place");
    for (const Operation& other : operations) {
      const Buffers others(other, rank, size);
      if (&other != &operation &&
          (own.written.Meets(others.read) || own.written.Meets(others.written)))
        Violation("an output overlaps a buffer of another call in its group");
    }
  }
}

void RunKernel(Meeting& meeting, int rank,
               const std::vector<Operation>& operations) {
  Kernel(meeting, rank).Run(operations);
}

}  // namespace muster::doubles
