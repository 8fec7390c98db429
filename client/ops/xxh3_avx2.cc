#include "client/ops/xxh3_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace muster::client {

void UpdateXxh3WithAvx2(void* state, const void* bytes, size_t size) {
  XXH3_64bits_update(static_cast<XXH3_state_t*>(state), bytes, size);
}

}  // namespace muster::client
