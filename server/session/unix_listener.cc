#include "server/session/unix_listener.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/loop/log.h"

namespace muster::server {
namespace {

bool IsPath(const std::string& name) { return name.front() != '@'; }

bool IsAbandoned(const std::string& path) {
  struct stat file = {};
  return lstat(path.c_str(), &file) == 0 && S_ISSOCK(file.st_mode) &&
         !proto::ConnectTo(path).valid() && errno == ECONNREFUSED;
}

}  // namespace

absl::StatusOr<std::unique_ptr<UnixSocket>> UnixSocket::Bind(std::string name,
                                                             bool open_to_all) {
  const auto failure = [&name] {
    return absl::UnavailableError(absl::StrCat(
        "Cannot listen on the Unix socket ", name, ": ",
        errno == EADDRINUSE ? "it is already in use" : std::strerror(errno),
        "."));
  };
  const std::optional<proto::SocketAddress> address =
      proto::SocketAddress::Parse(name);
  if (!address) return failure();
  if (IsPath(name) && IsAbandoned(name)) unlink(name.c_str());
  proto::UniqueFd fd(
      socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid() || bind(fd.get(), address->get(), address->size) != 0 ||
      (open_to_all && IsPath(name) && chmod(name.c_str(), DEFFILEMODE) != 0) ||
      listen(fd.get(), SOMAXCONN) != 0) {
    return failure();
  }
  return std::make_unique<UnixSocket>(std::move(name), std::move(fd));
}

UnixSocket::UnixSocket(std::string name, proto::UniqueFd fd)
    : name_(std::move(name)), fd_(std::move(fd)) {}

UnixSocket::~UnixSocket() {
  if (IsPath(name_)) unlink(name_.c_str());
}

UnixListener::UnixListener(EventLoop& loop, const UnixSocket& socket,
                           const cluster::SocketAcl& acl, uint64_t incarnation,
                           Handlers handlers)
    : loop_(loop),
      acl_(acl),
      incarnation_(incarnation),
      handlers_(std::move(handlers)),
      accept_loop_(loop, socket.fd(), [this](proto::UniqueFd connection) {
        OnConnection(std::move(connection));
      }) {}

UnixListener::~UnixListener() {
  while (!silent_.empty()) Take(silent_.front().get());
}

void UnixListener::OnConnection(proto::UniqueFd connection) {
  constexpr size_t kMostSilent = 1024;
  const int fd = connection.get();
  if (const absl::Status verdict = acl_.Admit(fd); !verdict.ok()) {
    const absl::string_view reason = verdict.message();
    send(fd, reason.data(), reason.size(), MSG_NOSIGNAL);
    if (std::exchange(last_refusal_, verdict) != verdict) {
      LogError(absl::StrCat("Refused a connection: ", reason));
    }
    return;
  }
  if (silent_.size() == kMostSilent) Take(silent_.front().get());
  silent_.push_back(std::move(connection));
  loop_.Watch(fd, [this, fd] { Sort(fd); });
}

void UnixListener::Sort(int fd) {
  char first = 0;
  const ssize_t peeked = recv(fd, &first, 1, MSG_PEEK);
  if (peeked < 0 && errno == EAGAIN) return;
  proto::UniqueFd connection = Take(fd);
  if (peeked <= 0) return;
  if (first == 'P') return handlers_.grpc(std::move(connection));

  const auto opening = proto::ReceiveNote(fd);
  if (!opening || !handlers_.channel) return;
  const auto& [note, memory] = *opening;
  // The client may have found another daemon than it meant under this name.
  if (note.kind != proto::Note::Kind::kOpen ||
      (note.value != 0 && note.value != incarnation_)) {
    return;
  }
  if (proto::SealedSize(memory.get()) != proto::kChannelBytes) {
    return LogError(
        "Refused a channel that is no sealed memfd of the right size.");
  }
  auto mapping = std::make_shared<const proto::Mapping>(memory.get(),
                                                        proto::kChannelBytes);
  if (mapping->data() == nullptr) {
    return LogError(
        absl::StrCat("Cannot map a channel: ", std::strerror(errno)));
  }
  handlers_.channel(std::move(connection), std::move(mapping));
}

proto::UniqueFd UnixListener::Take(int fd) {
  loop_.Unwatch(fd);
  const auto found = std::find_if(
      silent_.begin(), silent_.end(),
      [fd](const proto::UniqueFd& other) { return other.get() == fd; });
  proto::UniqueFd connection = std::move(*found);
  silent_.erase(found);
  return connection;
}

}  // namespace muster::server
