#include "tests/gpu/doubles/machine.h"

#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <vector>

namespace muster::doubles {
namespace {

constexpr int kGpus = 4;

// The thread's device, as an ordinal. Its context is that plus one, or null.
thread_local int current = -1;

std::vector<int> ReadVisibleGpus() {
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream list(visible != nullptr ? visible : "0,1,2,3");
  std::vector<int> gpus;
  for (int gpu = 0; list >> gpu && gpu >= 0 && gpu < kGpus; list.ignore())
    gpus.push_back(gpu);
  return gpus;
}

const std::vector<int>& VisibleGpus() {
  static const auto* const gpus = new std::vector(ReadVisibleGpus());
  return *gpus;
}

bool IsOrdinal(int ordinal) {
  return ordinal >= 0 && ordinal < std::ssize(VisibleGpus());
}

std::string BusIdOf(int gpu) {
  return "0000:0" + std::to_string(gpu + 1) + ":00.0";
}

std::string PathOfSwitch(const std::string& name) {
  const char* const folder = std::getenv("MUSTER_DOUBLES_SWITCHES");
  return folder != nullptr ? std::string(folder) + "/" + name : "";
}

}  // namespace

void Violation(const std::string& what) {
  std::fprintf(stderr, "GPU doubles: %s\n", what.c_str());
  std::abort();
}

bool IsOn(const std::string& name) {
  return access(PathOfSwitch(name).c_str(), F_OK) == 0 ||
         access(PathOfSwitch(name + "." + std::to_string(getpid())).c_str(),
                F_OK) == 0;
}

void TurnOn(const std::string& name) {
  const std::ofstream file(PathOfSwitch(name + "." + std::to_string(getpid())));
}

int CurrentGpu() { return VisibleGpus().at(std::max(current, 0)); }

int OrdinalOf(int gpu) {
  const auto found = std::find(VisibleGpus().begin(), VisibleGpus().end(), gpu);
  return found == VisibleGpus().end()
             ? -1
             : static_cast<int>(found - VisibleGpus().begin());
}

std::shared_ptr<SharedFile> SharedFile::Create(size_t size) {
  const int fd = memfd_create("gpu-double", MFD_CLOEXEC);
  if (fd < 0 || ftruncate(fd, static_cast<off_t>(size)) != 0)
    Violation("the host is out of descriptors");
  return std::make_shared<SharedFile>(fd);
}

std::shared_ptr<SharedFile> SharedFile::Open(const Handle& handle) {
  const std::string path = "/proc/" + std::to_string(handle.pid) + "/fd/" +
                           std::to_string(handle.fd);
  struct stat status = {};
  if (stat(path.c_str(), &status) != 0 || status.st_ino != handle.inode)
    return nullptr;
  const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  return fd < 0 ? nullptr : std::make_shared<SharedFile>(fd);
}

SharedFile::SharedFile(int fd) {
  struct stat status = {};
  fstat(fd, &status);
  handle_ = {getpid(), fd, status.st_ino};
  size_ = status.st_size;
  data_ = static_cast<char*>(
      mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
}

SharedFile::~SharedFile() {
  munmap(data_, size_);
  close(handle_.fd);
}

// NOLINTBEGIN(readability-i*): the names are CUDA's.
extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

CUresult cuDriverGetVersion(int* version) {
  const char* const chosen = std::getenv("MUSTER_DOUBLES_DRIVER_VERSION");
  *version = chosen != nullptr ? std::atoi(chosen) : 13000;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(VisibleGpus().size());
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int ordinal) {
  if (!IsOrdinal(ordinal)) return cudaErrorInvalidDevice;
  current = ordinal;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = std::max(current, 0);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int ordinal) {
  if (!IsOrdinal(ordinal)) return cudaErrorInvalidDevice;
  std::snprintf(id, size, "%s", BusIdOf(VisibleGpus()[ordinal]).c_str());
  return cudaSuccess;
}

cudaError_t cudaDeviceGetByPCIBusId(int* ordinal, const char* id) {
  for (*ordinal = 0; IsOrdinal(*ordinal); ++*ordinal) {
    if (BusIdOf(VisibleGpus()[*ordinal]) == id) return cudaSuccess;
  }
  return cudaErrorInvalidDevice;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  thread_local std::string text;
  text = "CUDA error " + std::to_string(error);
  return text.c_str();
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(static_cast<intptr_t>(current + 1));
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = static_cast<int>(reinterpret_cast<intptr_t>(context)) - 1;
  return CUDA_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-i*)

}  // namespace muster::doubles
