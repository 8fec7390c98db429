// XXH3 on vectors twice as wide as every x86-64 processor has. The bits are the
// same.

#pragma once

#include <cstddef>

namespace muster::client {

// As XXH3_64bits_update. On x86-64 it needs AVX2. Its file is compiled for
// that, and so must share no inline function with others.
void UpdateXxh3WithAvx2(void* state, const void* bytes, size_t size);

}  // namespace muster::client
