#include "cluster/spec/release.h"

#include "collectives/base/text.h"

namespace muster::cluster {

absl::string_view Release() { return MUSTER_VERSION; }

std::string DescribeRelease(absl::string_view said) {
  constexpr size_t kMostBytes = 32;
  return said.empty() ? "0.1.0" : collectives::Printable(said, kMostBytes);
}

}  // namespace muster::cluster
