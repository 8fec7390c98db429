#include "muster/device_scope.h"

#include <utility>

namespace muster {
namespace {

thread_local const DeviceScope* innermost = nullptr;

}  // namespace

DeviceScope::DeviceScope(absl::string_view device)
    : device_(device), outer_(std::exchange(innermost, this)) {}

DeviceScope::~DeviceScope() { innermost = outer_; }

const DeviceScope* DeviceScope::Innermost() { return innermost; }

}  // namespace muster
