// Numbers that depend on a seed alone, with any compiler and standard library.
// Draw at most one in the arguments of a call, whose order is unspecified.
// Thread-compatible.

#pragma once

#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

#include "absl/time/time.h"

namespace muster::sim {

// The SplitMix64 finaliser, over two numbers.
inline uint64_t Mix(uint64_t a, uint64_t b) {
  uint64_t x = a + (b + 1) * 0x9e3779b97f4a7c15U;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
  x = (x ^ x >> 27) * 0x94d049bb133111ebU;
  return x ^ x >> 31;
}

class Random {
 public:
  explicit Random(uint64_t seed) : seed_(Mix(seed, 0)) {}

  uint64_t Next() { return Mix(seed_, draws_++); }
  int Below(int64_t limit) { return static_cast<int>(Next() % limit); }
  bool OneIn(int odds) { return Below(odds) == 0; }
  absl::Duration UpTo(absl::Duration most) {
    return absl::Microseconds(Below(absl::ToInt64Microseconds(most) + 1));
  }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }
  template <typename T>
  void Shuffle(std::vector<T>& items) {
    for (int64_t left = std::ssize(items); left > 1; --left)
      std::swap(items[left - 1], items[Below(left)]);
  }

 private:
  uint64_t seed_;
  uint64_t draws_ = 0;
};

}  // namespace muster::sim
