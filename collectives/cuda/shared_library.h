// A library that is loaded at run time and never unloaded. Thread-compatible.

#pragma once

#include <dlfcn.h>

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace muster::collectives {

class SharedLibrary {
 public:
  explicit SharedLibrary(std::string name, int flags = 0)
      : name_(std::move(name)),
        handle_(dlopen(name_.c_str(), RTLD_NOW | RTLD_LOCAL | flags)) {
    if (handle_ == nullptr)
      status_ =
          absl::FailedPreconditionError(absl::NullSafeStringView(dlerror()));
  }

  // Null if the library or the symbol is missing, which status() then says.
  template <typename Function>
  Function* Find(const char* symbol) {
    void* address = handle_ != nullptr ? dlsym(handle_, symbol) : nullptr;
    if (address == nullptr) {
      status_.Update(absl::FailedPreconditionError(
          absl::StrCat(name_, " lacks ", symbol)));
    }
    return reinterpret_cast<Function*>(address);
  }

  bool loaded() const { return handle_ != nullptr; }
  const absl::Status& status() const { return status_; }

 private:
  const std::string name_;
  void* const handle_;
  absl::Status status_;
};

// One of NVIDIA's, by any of its names. It takes one that the process has
// loaded already, or else the first in LD_LIBRARY_PATH, in
// MUSTER_GPU_LIBRARY_PATH, or among the system's.
SharedLibrary OpenGpuLibrary(absl::Span<const std::string> names);

}  // namespace muster::collectives

// Declares a member that is called as `function` is. The extra step lets a
// header rename the function to a versioned symbol, as cuda.h does.
#define MUSTER_IMPORT(library, function) MUSTER_IMPORT_AS(library, function)
#define MUSTER_IMPORT_AS(library, symbol) \
  decltype(&::symbol) symbol = (library).Find<decltype(::symbol)>(#symbol)
