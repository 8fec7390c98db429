// A hash that processes can agree on. Abseil's change from process to process;
// this one, FNV-1a, is fixed for good.

#pragma once

#include <cstdint>

#include "absl/strings/string_view.h"

namespace muster::collectives {

inline uint64_t StableHash(absl::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) {
    hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  }
  return hash;
}

}  // namespace muster::collectives
