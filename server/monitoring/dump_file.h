// The files in which a worker leaves each job's last dump. A thread of its own
// writes them, as a disk may take long, and nobody ever finds half of one.
//
// One thread may call it.

#pragma once

#include <filesystem>
#include <memory>
#include <string>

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

  // It takes the place of one of that job that has yet to be written.
  void Write(const std::string& job, v1::Dump dump);

 private:
  struct Shared;

  // The files' paths start with `stem`.
  explicit DumpFile(std::filesystem::path stem);

  const std::shared_ptr<Shared> shared_;
};

}  // namespace muster::server
