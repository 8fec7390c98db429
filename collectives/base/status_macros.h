// Passes an error on to the caller.

#pragma once

#include <utility>

#include "absl/status/status.h"

#define MUSTER_RETURN_IF_ERROR(...)                                      \
  do {                                                                   \
    if (absl::Status muster_status = (__VA_ARGS__); !muster_status.ok()) \
      return muster_status;                                              \
  } while (false)

// Assigns the value of an absl::StatusOr to `target`, which may be a
// declaration. It is several statements, so it cannot be the whole body of an
// `if`.
#define MUSTER_ASSIGN_OR_RETURN(target, ...) \
  MUSTER_ASSIGN_VIA(MUSTER_JOIN(muster_result_, __LINE__), target, __VA_ARGS__)

#define MUSTER_ASSIGN_VIA(result, target, ...) \
  auto result = (__VA_ARGS__);                 \
  if (!result.ok()) return result.status();    \
  target = *std::move(result)
#define MUSTER_JOIN(a, b) MUSTER_JOIN_EXPANDED(a, b)
#define MUSTER_JOIN_EXPANDED(a, b) a##b
