// The contract between the SDK and a daemon on the same host.
//
// The daemon's Unix socket serves gRPC and this channel, and tells them apart
// by the first byte. The client sends Notes there. The first brings a sealed
// memfd that holds a Channel followed by the staging area. From then on the
// Requests and Replies of worker.proto pass through the Channel's rings, and
// the socket is left with three jobs: it carries memfds, it wakes a side that
// sleeps, and its closing tells each side of the other's death.
//
// The functions here fail by returning an invalid result with errno set.

#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "proto/shm/ring.h"
#include "proto/shm/unique_fd.h"

namespace muster::proto {

// Of a Request without its data, on either channel.
inline constexpr size_t kMaxRequestBytes = size_t{8} << 20;

struct Channel {
  Ring requests;
  Ring replies;
  // Each side raises its flag, looks at the rings once more, and sleeps.
  // Whoever lowers the other's flag wakes it with a Note. Unlike a futex, that
  // makes Linux prefer the waker's core if none is idle.
  alignas(64) std::atomic<uint32_t> daemon_asleep;
  alignas(64) std::atomic<uint32_t> client_asleep;
  // The core on which the client last waited. Only a hint.
  alignas(64) std::atomic<int32_t> client_core;
  // Raised by a client that has given its daemon up. If that was only frozen,
  // it must keep off the client's GPU memory when it wakes.
  alignas(64) std::atomic<uint32_t> abandoned;
  // Raised by a daemon that has a core to itself, while the client shares one
  // with another. The client lowers it and sleeps, to be woken on that core.
  alignas(64) std::atomic<uint32_t> invited;
};

inline constexpr int64_t kStagingOffset = int64_t{2} << 20;
// Address space only: the daemon uses the start of it, and little of that.
inline constexpr int64_t kStagingBytes = int64_t{1} << 30;
inline constexpr int64_t kChannelBytes = kStagingOffset + kStagingBytes;
static_assert(sizeof(Channel) <= kStagingOffset);

struct Note {
  // None is the "P" with which HTTP/2 starts. A change to this file's layouts
  // that is more than a hint takes a new kind of opening, which an older daemon
  // refuses by closing the socket; the SDK then uses gRPC.
  enum class Kind : uint64_t {
    kOpen = 1,   // With the Channel's memfd.
    kShare = 2,  // With a buffer's memfd. Reply.shared answers it.
    kWake = 3,
    kArea = 4,  // From the daemon, with the memfd of the Area that follows.
  };

  Kind kind = Kind::kWake;
  // The daemon's incarnation (or 0 for any), or a buffer's or an area's id.
  uint64_t value = 0;
};

// Neither blocks. With nothing to receive, errno is EAGAIN; at the end of the
// stream it is ECONNRESET.
bool SendNote(int socket, const Note& note, int fd = -1);
std::optional<std::pair<Note, UniqueFd>> ReceiveNote(int socket);

// The socket of the daemon at a TCP address, unless it was given another. The
// name is abstract: it is seen wherever the port is, and goes with the daemon.
std::string DefaultSocketName(const std::string& address);

struct SocketAddress {
  // `name` is a path, or "@" and an abstract name.
  static std::optional<SocketAddress> Parse(const std::string& name);
  const sockaddr* get() const {
    return reinterpret_cast<const sockaddr*>(&address);
  }

  sockaddr_un address = {};
  socklen_t size = 0;
};

// A non-blocking connection, closed on exec.
UniqueFd ConnectTo(const std::string& name);

// Whether the other end belongs to this process's user, or to root.
bool PeerIsTrusted(int socket);
// The process at the other end, or 0 if this one's PID namespace lacks it.
int PidOfPeer(int socket);

// A memfd that nobody can shrink, so that no mapping of it can raise SIGBUS.
// Unlike a file in /dev/shm, it is not held to that mount's size.
UniqueFd CreateSharedMemory(const char* name, int64_t size);
// The size of such a memfd, or nothing if `fd` is anything else.
std::optional<int64_t> SealedSize(int fd);

// Owns a shared, writable mapping.
class Mapping {
 public:
  Mapping(int fd, int64_t size);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  // Null if the mapping failed.
  std::byte* data() const { return data_; }
  int64_t size() const { return size_; }

  // Swaps the pages of a range for private copies, at the same addresses and
  // without a moment in which they read otherwise. Neither process sees what
  // the other writes to them afterwards.
  bool Detach(int64_t offset, int64_t size) const;

  // Makes all of it read-only but for a range of whole pages.
  bool ProtectAllBut(int64_t offset, int64_t size) const;

  // Another mapping of the same memory, or null. It needs no descriptor, but no
  // page of this one may have been detached.
  std::shared_ptr<const Mapping> Duplicate() const;

 private:
  Mapping(std::byte* data, int64_t size) : data_(data), size_(size) {}

  std::byte* data_ = nullptr;
  int64_t size_;
};

// Wakes the other side if it has raised its flag.
void LowerAndWake(std::atomic<uint32_t>& asleep, int socket);
// The memfds that a client has been sent and has yet to hear of, by area.
using Areas = std::map<uint64_t, UniqueFd>;
// Takes one of the daemon's Notes. Returns whether there was one.
bool TakeNote(int socket, Areas& areas);
// The client's sleep, until it is woken or `most` has passed. Returns false if
// the daemon has closed the socket.
bool SleepOn(int socket, std::chrono::nanoseconds most, Areas& areas);

// Sleeps until a word in shared memory is no longer `seen` and WakeAllOn has
// been called for it, or `most` has passed.
void SleepOn(const std::atomic<uint32_t>& word, uint32_t seen,
             std::chrono::nanoseconds most);
void WakeAllOn(const std::atomic<uint32_t>& word);

}  // namespace muster::proto
