// Any bytes give either an error that names their origin, or a spec that
// survives being written out and read again.

#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "absl/strings/match.h"
#include "cluster/file/cluster_file.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using muster::cluster::FormatClusterFile;
  using muster::cluster::ParseClusterFile;

  const auto spec =
      ParseClusterFile({reinterpret_cast<const char*>(data), size}, "input");
  if (!spec.ok()) {
    if (!absl::StartsWith(spec.status().message(), "input:")) std::abort();
    return 0;
  }
  const auto again = ParseClusterFile(FormatClusterFile(*spec), "output");
  if (spec->workers.empty() || !again.ok() || *again != *spec) std::abort();
  return 0;
}
