// Memory on the doubles' GPUs. An allocation has addresses that nothing is
// mapped at, and its bytes in a file that only streams look into.

#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>

#include "tests/gpu/doubles/machine.h"

namespace muster::doubles {
namespace {

constexpr size_t kLargestAllocation = size_t{1} << 30;

// At the start of an allocation's file.
struct Header {
  // The writes that one process has on its streams.
  struct Writes {
    struct Range {
      std::atomic<bool> is_taken;
      // The beginning in the upper half, so that a reader gets both ends at
      // once.
      std::atomic<uint64_t> ends;
    };

    bool Touch(size_t begin, size_t end) const {
      return std::any_of(
          ranges.begin(), ranges.begin() + used, [&](auto& range) {
            const uint64_t ends = range.ends;
            return begin < (ends & 0xffffffff) && (ends >> 32) < end;
          });
    }

    Range& Add(size_t begin, size_t end) {
      for (int place = 0; place < std::ssize(ranges); ++place) {
        if (ranges[place].is_taken.exchange(true)) continue;
        int seen = used;
        while (seen <= place && !used.compare_exchange_weak(seen, place + 1)) {
        }
        ranges[place].ends = begin << 32 | end;
        return ranges[place];
      }
      Violation("more writes are pending than the doubles can follow");
    }

    std::atomic<int> pid;
    std::atomic<int> used;
    std::array<Range, 16384> ranges;
  };

  int gpu;
  std::atomic<bool> freed;
  // The other process that has it open, if one has.
  std::atomic<int> guest;
  Writes of_owner;
  Writes of_guest;
};

constexpr size_t kHeaderBytes = (sizeof(Header) / 4096 + 1) * 4096;

struct Allocation {
  enum class Kind : uint8_t { kOwn, kPooled, kOpened };

  Header& header() const { return *reinterpret_cast<Header*>(file->data()); }
  size_t size() const { return file->size() - kHeaderBytes; }
  size_t OffsetOf(const void* address) const {
    return static_cast<const char*>(address) - base;
  }

  Kind kind = Kind::kOwn;
  std::shared_ptr<SharedFile> file;
  char* base = nullptr;
  int opens = 1;
};

struct Heap {
  std::mutex mutex;
  std::map<const void*, Allocation> allocations;
};

Heap& TheHeap() {
  static auto* const heap = new Heap();
  return *heap;
}

std::optional<Allocation> FindAllocation(const void* address) {
  const std::lock_guard lock(TheHeap().mutex);
  auto found = TheHeap().allocations.upper_bound(address);
  if (found == TheHeap().allocations.begin()) return std::nullopt;
  const Allocation& allocation = (--found)->second;
  if (allocation.OffsetOf(address) >= allocation.size()) return std::nullopt;
  return allocation;
}

// It needs the lock.
void* MapAllocation(Allocation::Kind kind, std::shared_ptr<SharedFile> file) {
  void* base = mmap(nullptr, file->size() - kHeaderBytes, PROT_NONE,
                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  TheHeap().allocations[base] = {kind, std::move(file),
                                 static_cast<char*>(base)};
  return base;
}

cudaError_t Allocate(Allocation::Kind kind, void** base, size_t size) {
  if (size > kLargestAllocation || IsOn("out-of-memory"))
    return cudaErrorMemoryAllocation;
  std::shared_ptr<SharedFile> file = SharedFile::Create(kHeaderBytes + size);
  reinterpret_cast<Header*>(file->data())->gpu = CurrentGpu();
  std::memset(file->data() + kHeaderBytes, 0xa5, size);
  const std::lock_guard lock(TheHeap().mutex);
  *base = MapAllocation(kind, std::move(file));
  return cudaSuccess;
}

bool IsRunning(int pid) { return kill(pid, 0) == 0; }

cudaError_t Unmap(const char* caller, void* base, bool opened) {
  const std::optional<Allocation> allocation = FindAllocation(base);
  if (!allocation || allocation->base != base ||
      opened != (allocation->kind == Allocation::Kind::kOpened)) {
    Violation(std::string(caller) + " of memory that is not its to release");
  }
  SynchronizeGpu(caller, allocation->header().gpu);
  Header& header = allocation->header();
  if (!opened && header.guest != 0 && IsRunning(header.guest))
    Violation("memory was freed while another process had it open");
  if (!opened) header.freed = true;
  const std::lock_guard lock(TheHeap().mutex);
  if (--TheHeap().allocations.at(base).opens > 0) return cudaSuccess;
  header.guest = 0;
  TheHeap().allocations.erase(base);
  munmap(base, allocation->size());
  return cudaSuccess;
}

}  // namespace

char* Access(const void* address, size_t size, bool on_gpu) {
  const std::optional<Allocation> allocation = FindAllocation(address);
  if (!allocation) {
    if (on_gpu) Violation("a kernel used memory that is on no GPU");
    return static_cast<char*>(const_cast<void*>(address));
  }
  const size_t offset = allocation->OffsetOf(address);
  if (offset + size > allocation->size())
    Violation("a stream's work left its allocation");
  const Header& header = allocation->header();
  if (header.freed) Violation("memory was used after its owner freed it");
  const Header::Writes& theirs = allocation->kind == Allocation::Kind::kOpened
                                     ? header.of_owner
                                     : header.of_guest;
  if (theirs.Touch(offset, offset + size) && IsRunning(theirs.pid)) {
    Violation("memory was used before another process's stream had written it");
  }
  return allocation->file->data() + kHeaderBytes + offset;
}

bool Fits(const void* address, size_t size) {
  const std::optional<Allocation> allocation = FindAllocation(address);
  return !allocation ||
         allocation->OffsetOf(address) + size <= allocation->size();
}

std::shared_ptr<void> PendWrite(const void* address, size_t size) {
  const std::optional<Allocation> allocation = FindAllocation(address);
  if (!allocation) return nullptr;
  Header& header = allocation->header();
  Header::Writes& writes = allocation->kind == Allocation::Kind::kOpened
                               ? header.of_guest
                               : header.of_owner;
  const size_t begin = allocation->OffsetOf(address);
  writes.pid = getpid();
  return std::shared_ptr<Header::Writes::Range>(
      &writes.Add(begin, begin + size),
      [file = allocation->file](Header::Writes::Range* range) {
        range->ends = 0;
        range->is_taken = false;
      });
}

// NOLINTBEGIN(readability-i*): the names are CUDA's.
extern "C" {

cudaError_t cudaMalloc(void** base, size_t size) {
  return Allocate(Allocation::Kind::kOwn, base, size);
}

cudaError_t cudaMallocAsync(void** base, size_t size, cudaStream_t /*stream*/) {
  return Allocate(Allocation::Kind::kPooled, base, size);
}

cudaError_t cudaFree(void* base) {
  return Unmap("cudaFree", base, /*opened=*/false);
}

cudaError_t cudaHostAlloc(void** base, size_t size, unsigned /*flags*/) {
  *base = mmap(nullptr, size, PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes,
                                     const void* address) {
  const std::optional<Allocation> allocation = FindAllocation(address);
  attributes->type =
      allocation ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  attributes->device =
      allocation ? OrdinalOf(allocation->header().gpu) : cudaInvalidDeviceId;
  return cudaSuccess;
}

// A pointer into an allocation gets the handle of its start.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  const std::optional<Allocation> allocation = FindAllocation(address);
  if (!allocation || allocation->kind != Allocation::Kind::kOwn)
    return cudaErrorInvalidValue;
  *handle = {};
  std::memcpy(handle->reserved, &allocation->file->handle(),
              sizeof(SharedFile::Handle));
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** base, cudaIpcMemHandle_t handle,
                                 unsigned /*flags*/) {
  SharedFile::Handle source;
  std::memcpy(static_cast<void*>(&source), handle.reserved, sizeof(source));
  if (source.pid == getpid()) return cudaErrorDeviceUninitialized;
  std::shared_ptr<SharedFile> file =
      IsOn("no-ipc") ? nullptr : SharedFile::Open(source);
  if (file == nullptr) return cudaErrorInvalidResourceHandle;
  auto& header = *reinterpret_cast<Header*>(file->data());
  if (header.gpu != CurrentGpu())
    Violation("a handle was opened on another GPU");
  header.guest = getpid();
  const std::lock_guard lock(TheHeap().mutex);
  for (auto& [address, allocation] : TheHeap().allocations) {
    if (allocation.file->handle().inode != source.inode) continue;
    ++allocation.opens;
    *base = allocation.base;
    return cudaSuccess;
  }
  *base = MapAllocation(Allocation::Kind::kOpened, std::move(file));
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* base) {
  return Unmap("cudaIpcCloseMemHandle", base, /*opened=*/true);
}

}  // extern "C"
// NOLINTEND(readability-i*)

}  // namespace muster::doubles
