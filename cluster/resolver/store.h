// What an election asks of etcd, and hears from it. Plain values.
//
// etcd holds a cluster's office, a key that names the worker with the resolver
// and lasts as long as that renews its lease, and each job's newest view.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "cluster/resolver/view.h"

namespace muster::cluster {

// etcd grants no less than 2 s. This leaves time to try a second member.
inline constexpr absl::Duration kLeaseTime = absl::Seconds(3);

struct Office {
  int worker = 0;
  uint64_t incarnation = 0;
  // The revision at which it was taken, and that of its holder's last write.
  int64_t term = 0;
  int64_t revision = 0;
};

struct StoreRequest {
  enum class Kind : uint8_t {
    kRead,  // The office.
    kGrant,
    kRenew,
    kRevoke,
    // One transaction, and only if the office is at `revision`, where 0 means
    // vacant: puts the asker into it with the lease, and stores `views`.
    kWrite,
  };
  // By job. Null deletes one.
  using Views = std::map<std::string, std::shared_ptr<const View>>;

  // A worker that looks for the resolver must soon try another member.
  absl::Duration timeout() const {
    return absl::Seconds(kind == Kind::kRead ? 1 : 2);
  }

  Kind kind = Kind::kRead;
  int64_t lease = 0;
  int64_t revision = 0;
  Views views;
};

struct StoreReply {
  // After kGrant and kRenew; 0 if it has run out.
  int64_t lease = 0;
  // After kRead and kWrite.
  std::optional<Office> office;
  bool is_written = false;
  // All that are stored, if the write has taken a vacant office.
  StoreRequest::Views views;
};

}  // namespace muster::cluster
