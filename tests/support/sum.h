// An all_reduce that checks its own result, for tests in which the values
// matter less than what happens meanwhile. They differ by rank, element, size,
// epoch and key, so that a stale or misplaced one shows. Thread-compatible.

#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "muster/group.h"

namespace muster::test {

// Numbers of elements. With the default tuning, the first goes inline, the
// second does not, and the third takes long enough to interrupt.
inline constexpr int64_t kSmall = 7;
inline constexpr int64_t kMedium = 300'001;
inline constexpr int64_t kLarge = int64_t{16} << 20;

enum class Memory : uint8_t { kPlain, kShared };

// On the replica's device.
Tensor Allocate(Group& group, Memory memory, Shape shape, DType dtype);

// The tensor itself if it is on the host, and otherwise a copy there.
Tensor OnHost(const Tensor& tensor);
// Lets `write` fill a contiguous tensor in host memory, wherever it is.
void Fill(const Tensor& tensor, absl::FunctionRef<void(const Tensor&)> write);

class Sum {
 public:
  // Starts the call.
  Sum(Group& group, int64_t count, const CallOptions& options = {},
      Memory memory = Memory::kPlain);
  Sum(const Sum&) = delete;
  Sum& operator=(const Sum&) = delete;
  ~Sum() { future_.Cancel(); }

  // The call's error, or DATA_LOSS if the output is wrong or the input changed.
  absl::Status Wait() const;

  const AnyFuture& future() const { return future_; }
  const Tensor& output() const { return output_; }

 private:
  uint32_t Term(int64_t index) const;
  Future<Tensor> Start(Group& group, const CallOptions& options);

  uint32_t salt_;
  uint32_t weight_;
  uint32_t total_weight_;
  Tensor input_;
  Tensor output_;
  Future<Tensor> future_;
};

}  // namespace muster::test
