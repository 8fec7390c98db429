// Calls one member of etcd. One thread calls each object.

#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cluster/security/credentials.h"
#include "cluster/spec/spec.h"

namespace grpc {
class Channel;
class CompletionQueue;
}  // namespace grpc

namespace muster::cluster {

inline constexpr char kEtcdTxn[] = "/etcdserverpb.KV/Txn";
inline constexpr char kEtcdGrant[] = "/etcdserverpb.Lease/LeaseGrant";
inline constexpr char kEtcdRenew[] = "/etcdserverpb.Lease/LeaseKeepAlive";
inline constexpr char kEtcdRevoke[] = "/etcdserverpb.Lease/LeaseRevoke";

// With its message serialized.
struct EtcdRequest {
  const char* method;
  std::string message;
};

// All of a cluster's keys start with this.
std::string EtcdPrefixOf(const ClusterSpec& spec);

// It must last until its tag has come out of the queue.
class EtcdCall {
 public:
  virtual ~EtcdCall() = default;
  virtual void Cancel() = 0;
  // Once the tag has come. After an error a write may yet happen.
  virtual absl::StatusOr<std::string> TakeReply() = 0;
};

class EtcdConnection {
 public:
  // One for each of the spec's members, of which none is dialled yet. It is an
  // error if one needs TLS, and there are no files for that.
  static absl::StatusOr<std::vector<EtcdConnection>> ToAll(
      const ClusterSpec& spec, const Security& security,
      const Credentials& credentials);

  std::unique_ptr<EtcdCall> Start(const EtcdRequest& request,
                                  absl::Duration timeout,
                                  grpc::CompletionQueue& queue, void* tag);
  // Blocks.
  absl::StatusOr<std::string> Call(const EtcdRequest& request,
                                   absl::Duration timeout);
  // The next call dials again, with no wait for earlier failures.
  void Reset() { channel_.reset(); }

  const Address& address() const { return address_; }
  bool has_tls() const { return tls_.has_value(); }

 private:
  Address address_;
  std::optional<Tls> tls_;
  // What etcd's certificate must be for, if not for its host.
  std::string certified_name_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace muster::cluster
