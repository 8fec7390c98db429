// The file in which a worker leaves its last dump. A thread of its own writes
// it, as a disk may take long, and nobody ever finds half of it.
//
// One thread may call it.

#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "muster/v1/status.pb.h"

namespace muster::server {

class DumpFile {
 public:
  // Makes the folder, and fails unless this user can write there.
  static absl::StatusOr<std::unique_ptr<DumpFile>> Open(
      const std::filesystem::path& folder, absl::string_view task);
  // Waits a short while for the last write.
  ~DumpFile();

  // It takes the place of one that has yet to be written.
  void Write(v1::Dump dump);

 private:
  struct Shared;

  explicit DumpFile(std::filesystem::path path);

  const std::shared_ptr<Shared> shared_;
};

}  // namespace muster::server
