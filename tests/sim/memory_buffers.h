// A port onto plain memory, for tests that drive a Worker without the rest of
// the simulator. Like a port onto shared memory, it lends out its input and its
// output. It aborts when it is called out of turn or out of bounds.
//
// Only the worker's thread may call it.

#pragma once

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "collectives/engine/call_buffers.h"
#include "collectives/group/roll_call.h"
#include "tests/sim/script.h"

namespace muster::sim {

class MemoryBuffers final : public collectives::CallBuffers {
 public:
  using Bytes = collectives::Bytes;
  using Layout = collectives::Layout;
  using OnEnd = std::function<void(absl::StatusOr<Bytes> output)>;

  static collectives::Submission Submit(const Operation& operation, int rank,
                                        OnEnd on_end) {
    Bytes input = ToBytes(operation.InputOf(rank));
    return {
        .descriptor = operation.DescriptorOf(rank),
        .key = operation.key,
        .input = input,
        .buffers = std::make_shared<MemoryBuffers>(input, std::move(on_end))};
  }

  MemoryBuffers(Bytes input, OnEnd on_end)
      : input_(std::move(input)), on_end_(std::move(on_end)) {}

  void Answer(const collectives::Outcome& outcome,
              const Bytes& output) override {
    Require(!moving_ && output.size() == BytesOf(outcome.outputs));
    End(output);
  }
  void Begin(const collectives::Outcome& outcome) override {
    Require(on_end_ && !std::exchange(moving_, true));
    output_size_ = BytesOf(outcome.outputs);
    // A fuzzed peer may announce terabytes, though it can never send them.
    constexpr int64_t kMostBytes = 16 << 20;
    if (output_size_ > kMostBytes) return;
    output_ = collectives::Buffer::Allocate(output_size_);
  }
  PendingInput ReadInput(const Layout& input) override {
    RequireWithin(input, input_.size());
    return std::make_shared<std::optional<Bytes>>(input.Extract(input_));
  }
  collectives::Buffer Reserve(const Layout& output) override {
    RequireWithin(output, output_size_);
    if (output_.data == nullptr || !output.contiguous()) {
      return collectives::Buffer::Allocate(output.size());
    }
    return {output_.data + output.regions()[0].offset, output.size(),
            output_.owner};
  }
  void WriteOutput(const Layout& output, const Bytes& bytes) override {
    RequireWithin(output, output_size_);
    Require(bytes.size() == output.size());
    delivered_ += bytes.size();
    if (output_.data != nullptr && bytes.owner() != output_.owner) {
      output.Spread(bytes, output_.data);
    }
  }
  bool Backlogged() const override { return false; }
  bool Stalled(absl::Time /*now*/) const override { return false; }
  void Finish() override {
    Require(moving_ && delivered_ == output_.size);
    End(std::move(output_).Seal());
  }
  void Fail(const absl::Status& error) override {
    Require(!error.ok());
    End(error);
  }
  void Warn(absl::string_view /*message*/) override { Require(!!on_end_); }

 private:
  static void Require(bool condition) {
    if (!condition) std::abort();
  }
  void RequireWithin(const Layout& layout, int64_t size) const {
    Require(moving_);
    for (const collectives::Region& region : layout.regions()) {
      Require(region.FitsIn(size));
    }
  }
  void End(absl::StatusOr<Bytes> output) {
    Require(!!on_end_);
    moving_ = false;
    std::exchange(on_end_, nullptr)(std::move(output));
  }

  const Bytes input_;
  OnEnd on_end_;  // Null once the call has ended.
  bool moving_ = false;
  int64_t output_size_ = 0;
  int64_t delivered_ = 0;
  collectives::Buffer output_;
};

}  // namespace muster::sim
