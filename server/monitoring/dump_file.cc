#include "server/monitoring/dump_file.h"

#include <fcntl.h>
#include <google/protobuf/util/json_util.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "cluster/host/background_thread.h"
#include "cluster/resolver/view.h"
#include "cluster/spec/environment.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/base/mutex.h"
#include "collectives/base/status_macros.h"
#include "server/loop/log.h"

namespace muster::server {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kLastWritePatience = absl::Seconds(2);

absl::Status MakeFolder(const fs::path& folder) {
  std::error_code ignored;  // The next step fails too.
  fs::create_directories(folder.parent_path(), ignored);
  if ((mkdir(folder.c_str(), S_IRWXU) == 0 || errno == EEXIST) &&
      access((folder / ".").c_str(), W_OK | X_OK) == 0) {
    return absl::OkStatus();
  }
  return absl::ErrnoToStatus(
      errno, absl::StrCat("Cannot write dumps to ", folder.string()));
}

// mkostemp makes a file that only this user can read.
absl::Status Replace(const fs::path& path, const v1::Dump& dump) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = options.preserve_proto_field_names = true;
  std::string text;
  if (!MessageToJsonString(dump, &text, options).ok())
    return absl::InternalError("Cannot make JSON of a dump.");
  MUSTER_RETURN_IF_ERROR(MakeFolder(path.parent_path()));
  std::string temporary = path.parent_path() / ".muster-XXXXXX";
  const int fd = mkostemp(temporary.data(), O_CLOEXEC);
  FILE* const file = fd < 0 ? nullptr : fdopen(fd, "w");
  bool written = file != nullptr && std::fputs(text.c_str(), file) >= 0;
  written = file != nullptr && std::fclose(file) == 0 && written;
  if (written && std::rename(temporary.c_str(), path.c_str()) == 0)
    return absl::OkStatus();
  const int error = errno;
  if (fd >= 0) unlink(temporary.c_str());
  return absl::ErrnoToStatus(error, "Cannot write " + path.string());
}

}  // namespace

struct DumpFile::Shared {
  void WriteUntilClosed() {
    const MutexLock lock(mutex);
    for (;;) {
      while (next.empty() && !closed) changed.Wait(mutex);
      if (next.empty()) break;
      const auto entry = next.extract(next.begin());
      const MutexUnlock unlock(mutex);
      if (const absl::Status status = Replace(entry.key(), entry.mapped());
          !status.ok())
        LogError(status.message());
    }
    ended = true;
    changed.NotifyAll();
  }

  fs::path stem;
  Mutex mutex;
  CondVar changed;
  std::map<fs::path, v1::Dump> next ABSL_GUARDED_BY(mutex);
  bool closed ABSL_GUARDED_BY(mutex) = false;
  bool ended ABSL_GUARDED_BY(mutex) = false;
};

absl::StatusOr<std::unique_ptr<DumpFile>> DumpFile::Open(
    const fs::path& folder, absl::string_view task) {
  std::error_code ignored;
  fs::path whole = fs::absolute(folder, ignored).lexically_normal();
  if (!whole.has_filename()) whole = whole.parent_path();
  MUSTER_RETURN_IF_ERROR(MakeFolder(whole));
  // Several clusters, and several runs of one, may share the folder.
  const std::string name = absl::StrReplaceAll(
      absl::StrCat("muster-", task, "-", cluster::HostName(), "-", getpid()),
      {{":", "-"}, {"/", "-"}});
  return std::unique_ptr<DumpFile>(new DumpFile(whole / name));
}

DumpFile::DumpFile(fs::path stem) : shared_(std::make_shared<Shared>()) {
  shared_->stem = std::move(stem);
  cluster::StartBackgroundThread([shared = shared_] {
    shared->WriteUntilClosed();
  }).detach();
}

DumpFile::~DumpFile() {
  const absl::Time limit = cluster::MonotonicNow() + kLastWritePatience;
  const MutexLock lock(shared_->mutex);
  shared_->closed = true;
  shared_->changed.NotifyAll();
  while (!shared_->ended && cluster::MonotonicNow() < limit)
    shared_->changed.Wait(shared_->mutex, limit - cluster::MonotonicNow());
}

void DumpFile::Write(const std::string& job, v1::Dump dump) {
  fs::path path = shared_->stem;
  // A job's name may be none that a file can have.
  if (!job.empty()) path += absl::StrCat("-", absl::Hex(cluster::JobIdOf(job)));
  path += ".json";
  const MutexLock lock(shared_->mutex);
  shared_->next[path] = std::move(dump);
  shared_->changed.NotifyAll();
}

}  // namespace muster::server
