#include "client/cli/run/output_forwarder.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/base/console.h"
#include "client/os/process.h"
#include "collectives/base/status_macros.h"

namespace muster::cli {
namespace {

constexpr size_t kPipeBytes = 64 << 10;
constexpr size_t kLongestWholeLine = 1 << 20;

// What a terminal would be left showing of a line. Here and below, npos + 1 is
// 0.
absl::string_view LastDrawing(absl::string_view line) {
  line = line.substr(0, line.find_last_not_of('\r') + 1);
  return line.substr(line.rfind('\r') + 1);
}

}  // namespace

OutputForwarder::OutputForwarder() {
  struct stat out = {};
  struct stat err = {};
  same_file_ = fstat(STDOUT_FILENO, &out) == 0 &&
               fstat(STDERR_FILENO, &err) == 0 && out.st_dev == err.st_dev &&
               out.st_ino == err.st_ino;
}

OutputForwarder::~OutputForwarder() {
  Pump(absl::ZeroDuration(), /*wake_fd=*/-1);
  for (Source& source : sources_) Close(source);
}

absl::StatusOr<proto::UniqueFd> OutputForwarder::Open(int target,
                                                      std::string prefix) {
  MUSTER_ASSIGN_OR_RETURN(client::Pipe pipe, client::Pipe::Create());
  fcntl(pipe.reader.get(), F_SETFL, O_NONBLOCK);
  sources_.push_back({.pipe = std::move(pipe.reader),
                      .target = target,
                      .terminal = isatty(target) == 1,
                      .prefix = std::move(prefix)});
  return std::move(pipe.writer);
}

void OutputForwarder::Pump(absl::Duration timeout, int wake_fd) {
  std::vector<pollfd> fds;
  fds.reserve(sources_.size() + 1);
  for (const Source& source : sources_) {
    fds.push_back({.fd = source.pipe.get(), .events = POLLIN});
  }
  fds.push_back({.fd = wake_fd, .events = POLLIN});
  poll(fds.data(), fds.size(),
       static_cast<int>(absl::ToInt64Milliseconds(timeout)));
  auto polled = fds.begin();
  for (Source& source : sources_) {
    if ((polled++)->revents != 0) Read(source);
  }
  sources_.remove_if([](const Source& source) { return !source.pipe.valid(); });
}

void OutputForwarder::Announce(absl::string_view message) {
  Pump(absl::ZeroDuration(), /*wake_fd=*/-1);
  Write(STDERR_FILENO, TakeCursor(STDERR_FILENO, nullptr));
  Say(message);
}

void OutputForwarder::Read(Source& source) {
  // One read empties the pipe, and a second finds its end. More would let one
  // replica starve the others.
  for (int reads = 0; reads < 2; ++reads) {
    char bytes[kPipeBytes];
    const ssize_t count = read(source.pipe.get(), bytes, sizeof(bytes));
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (count <= 0) return Close(source);
    source.unfinished.append(bytes, count);
    Forward(source);
  }
}

void OutputForwarder::Forward(Source& source) {
  absl::string_view rest = source.unfinished;
  std::string text;
  const auto put = [&](absl::string_view piece) {
    absl::StrAppend(&text, TakeCursor(source.target, &source), piece);
  };
  for (size_t end = 0; (end = rest.find('\n')) != absl::string_view::npos;
       rest.remove_prefix(end + 1)) {
    const absl::string_view line = rest.substr(0, end);
    put(source.terminal ? LastDrawing(line) : line);
    text += '\n';
  }
  if (rest.size() >= kLongestWholeLine) {
    put(std::exchange(rest, ""));
    CursorOf(source.target) = {.owner = &source};
  } else if (source.terminal && absl::StrContains(rest, '\r')) {
    const absl::string_view drawing = LastDrawing(rest);
    put(drawing);
    CursorOf(source.target) = {.owner = &source, .erasable = true};
    // Keep the drawing, and the carriage return that marks it as one.
    if (drawing.data() != rest.data()) {
      rest.remove_prefix(drawing.data() - rest.data() - 1);
    }
  }
  source.unfinished.erase(0, source.unfinished.size() - rest.size());
  Write(source.target, text);
}

void OutputForwarder::Close(Source& source) {
  if (!source.unfinished.empty() || CursorOf(source.target).owner == &source) {
    source.unfinished += '\n';
    Forward(source);
  }
  source.pipe = {};
}

std::string OutputForwarder::TakeCursor(int target, const Source* source) {
  const Cursor cursor = std::exchange(CursorOf(target), {});
  std::string prefix = source == nullptr ? "" : source->prefix;
  if (cursor.owner == nullptr) return prefix;
  if (cursor.erasable) return absl::StrCat("\r\x1b[K", prefix);
  return cursor.owner == source ? "" : absl::StrCat("\n", prefix);
}

OutputForwarder::Cursor& OutputForwarder::CursorOf(int target) {
  return cursors_[same_file_ || target == STDOUT_FILENO ? 0 : 1];
}

void OutputForwarder::Write(int target, absl::string_view bytes) {
  const int error = WriteAll(target, bytes);
  if (target == STDOUT_FILENO && stdout_error_ == 0) stdout_error_ = error;
}

}  // namespace muster::cli
