// An election's requests and replies, to and from etcd's messages.

#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "cluster/etcd/etcd_connection.h"
#include "cluster/resolver/store.h"
#include "cluster/spec/spec.h"
#include "server/codec/contacts.h"

namespace muster::server {

class StoreCodec {
 public:
  // For the worker of `own`. `spec` must outlive it.
  StoreCodec(const cluster::ClusterSpec& spec, const Contact& own,
             uint64_t incarnation);

  cluster::EtcdRequest Encode(const cluster::StoreRequest& request) const;
  // `holder` gets the contact of whoever has the office.
  absl::StatusOr<cluster::StoreReply> Decode(cluster::StoreRequest::Kind kind,
                                             const std::string& bytes,
                                             Contact& holder) const;

 private:
  std::string EncodeTxn(const cluster::StoreRequest& request) const;

  const cluster::ClusterSpec& spec_;
  const std::string office_key_;
  const std::string views_prefix_;
  std::string own_office_;
};

}  // namespace muster::server
