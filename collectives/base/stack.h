// Where a replica's program is, and how messages say so. Plain values.
// muster.v1.Stack is the same on the wire.

#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace muster::collectives {

inline constexpr size_t kMaxStackFrames = 64;

struct Stack {
  enum class State : uint8_t { kNoFrames, kFrames, kHoldsGil, kStopped };

  // Its names are safe to print.
  struct Frame {
    // "data.py:11 (`__getitem__`)".
    std::string ToString() const;

    std::string file;
    int line = 0;
    std::string function;
    bool in_library = false;
  };

  // Completes "rank 1 ...": "is in data.py:11 (`__getitem__`)", by the user's
  // innermost frame, or "holds the GIL". Empty if nothing is known.
  std::string Summary() const;
  // A line for each frame. Of a long stack, the middle is left out.
  std::vector<std::string> Lines(size_t most = kMaxStackFrames) const;

  State state = State::kNoFrames;
  std::vector<Frame> frames;  // Innermost first.
};

}  // namespace muster::collectives
