// The process's environment, in which an empty variable counts as unset.

#ifndef MUSTER_CLIENT_ENVIRONMENT_H_
#define MUSTER_CLIENT_ENVIRONMENT_H_

#include <cstdlib>
#include <string>

namespace muster::client {

inline std::string EnvironmentVariable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace muster::client

#endif  // MUSTER_CLIENT_ENVIRONMENT_H_
