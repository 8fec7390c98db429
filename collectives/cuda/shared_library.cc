#include "collectives/cuda/shared_library.h"

#include <cstdlib>
#include <vector>

#include "absl/strings/str_split.h"

namespace muster::collectives {

SharedLibrary OpenGpuLibrary(absl::Span<const std::string> names) {
  for (const std::string& name : names) {
    if (SharedLibrary library(name, RTLD_NOLOAD); library.loaded())
      return library;
  }
  std::vector<std::string> paths;
  for (const char* variable : {"LD_LIBRARY_PATH", "MUSTER_GPU_LIBRARY_PATH"}) {
    for (const absl::string_view folder :
         absl::StrSplit(absl::NullSafeStringView(secure_getenv(variable)), ':',
                        absl::SkipEmpty())) {
      for (const std::string& name : names)
        paths.push_back(absl::StrCat(folder, "/", name));
    }
  }
  paths.insert(paths.end(), names.begin(), names.end() - 1);
  for (const std::string& path : paths) {
    if (SharedLibrary library(path); library.loaded()) return library;
  }
  return SharedLibrary(names.back());
}

}  // namespace muster::collectives
