#include "proto/shm/local_channel.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <linux/magic.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstring>
#include <ctime>

namespace muster::proto {
namespace {

// A Note and room for the one descriptor that may come with it.
struct Envelope {
  explicit Envelope(Note& note) : io{&note, sizeof(note)} {
    header.msg_iov = &io;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }

  iovec io;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  msghdr header = {};
};

timespec ToTimespec(std::chrono::nanoseconds time) {
  return {.tv_sec = time.count() / std::nano::den,
          .tv_nsec = time.count() % std::nano::den};
}

}  // namespace

bool SendNote(int socket, const Note& note, int fd) {
  Note copy = note;
  Envelope envelope(copy);
  if (fd < 0) {
    envelope.header.msg_controllen = 0;
  } else {
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
  }
  return sendmsg(socket, &envelope.header, MSG_DONTWAIT | MSG_NOSIGNAL) ==
         sizeof(note);
}

std::optional<std::pair<Note, UniqueFd>> ReceiveNote(int socket) {
  Note note;
  Envelope envelope(note);
  const ssize_t size =
      recvmsg(socket, &envelope.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (size < 0) return std::nullopt;
  int received = -1;
  const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len == CMSG_LEN(sizeof(int))) {
    std::memcpy(&received, CMSG_DATA(rights), sizeof(received));
  }
  UniqueFd fd(received);
  if (size == sizeof(note)) return std::pair(note, std::move(fd));
  fd = {};
  errno = size == 0 ? ECONNRESET : EPROTO;
  return std::nullopt;
}

std::string DefaultSocketName(const std::string& address) {
  constexpr size_t kMostBytes = 96;  // The end has the port, so keep that.
  return "@muster/" + address.substr(address.size() > kMostBytes
                                         ? address.size() - kMostBytes
                                         : 0);
}

std::optional<SocketAddress> SocketAddress::Parse(const std::string& name) {
  SocketAddress parsed;
  if (name.empty() || name.size() >= sizeof(parsed.address.sun_path)) {
    errno = name.empty() ? EINVAL : ENAMETOOLONG;
    return std::nullopt;
  }
  parsed.address.sun_family = AF_UNIX;
  name.copy(parsed.address.sun_path, name.size());
  if (name.front() == '@') parsed.address.sun_path[0] = '\0';
  parsed.size =
      static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + name.size());
  return parsed;
}

UniqueFd ConnectTo(const std::string& name) {
  const std::optional<SocketAddress> address = SocketAddress::Parse(name);
  if (!address) return {};
  UniqueFd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (fd.valid() && connect(fd.get(), address->get(), address->size) != 0) {
    return {};
  }
  return fd;
}

bool PeerIsTrusted(int socket) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         (peer.uid == geteuid() || peer.uid == 0);
}

int PidOfPeer(int socket) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer.pid;
}

UniqueFd CreateSharedMemory(const char* name, int64_t size) {
  // `ulimit -f` counts it as a file, and would end the process with SIGXFSZ.
  if (rlimit limit = {}; getrlimit(RLIMIT_FSIZE, &limit) == 0 &&
                         static_cast<rlim_t>(size) > limit.rlim_cur) {
    errno = EFBIG;
    return {};
  }
  UniqueFd fd(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (fd.valid() && (ftruncate(fd.get(), size) != 0 ||
                     fcntl(fd.get(), F_ADD_SEALS,
                           F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)) {
    return {};
  }
  return fd;
}

std::optional<int64_t> SealedSize(int fd) {
  // A memfd of huge pages is sealable too, but faults when its pool runs dry.
  const int seals = fcntl(fd, F_GET_SEALS);
  struct statfs filesystem = {};
  struct stat file = {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 ||
      fstatfs(fd, &filesystem) != 0 || filesystem.f_type != TMPFS_MAGIC ||
      fstat(fd, &file) != 0) {
    return std::nullopt;
  }
  return file.st_size;
}

Mapping::Mapping(int fd, int64_t size) : size_(size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                    MAP_SHARED | MAP_NORESERVE, fd, 0);
  if (data != MAP_FAILED) data_ = static_cast<std::byte*>(data);
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_);
}

bool Mapping::Detach(int64_t offset, int64_t size) const {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t begin = offset / page * page;
  const int64_t length = (offset + size + page - 1) / page * page - begin;
  void* copy = mmap(nullptr, length, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) return false;
  std::memcpy(copy, data_ + begin, length);
  if (mremap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED,
             data_ + begin) != MAP_FAILED) {
    return true;
  }
  munmap(copy, length);
  return false;
}

bool Mapping::ProtectAllBut(int64_t offset, int64_t size) const {
  return mprotect(data_, size_, PROT_READ) == 0 &&
         mprotect(data_ + offset, size, PROT_READ | PROT_WRITE) == 0;
}

std::shared_ptr<const Mapping> Mapping::Duplicate() const {
  // With an old size of zero, the old mapping stays.
  void* data = mremap(data_, 0, size_, MREMAP_MAYMOVE);
  if (data == MAP_FAILED) return nullptr;
  return std::shared_ptr<const Mapping>(
      new Mapping(static_cast<std::byte*>(data), size_));
}

void LowerAndWake(std::atomic<uint32_t>& asleep, int socket) {
  // If the socket is full, the other side has wake-ups enough.
  if (asleep.load() != 0 && asleep.exchange(0) != 0) {
    SendNote(socket, {Note::Kind::kWake});
  }
}

bool TakeNote(int socket, Areas& areas) {
  auto note = ReceiveNote(socket);
  if (note && note->first.kind == Note::Kind::kArea)
    areas[note->first.value] = std::move(note->second);
  return note.has_value();
}

bool SleepOn(int socket, std::chrono::nanoseconds most, Areas& areas) {
  const timespec timeout = ToTimespec(most);
  pollfd watched = {.fd = socket, .events = POLLIN};
  return ppoll(&watched, 1, &timeout, nullptr) <= 0 ||
         TakeNote(socket, areas) || errno != ECONNRESET;
}

void SleepOn(const std::atomic<uint32_t>& word, uint32_t seen,
             std::chrono::nanoseconds most) {
  const timespec timeout = ToTimespec(most);
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &timeout);
}

void WakeAllOn(const std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX);
}

}  // namespace muster::proto
