#include "server/codec/store_codec.h"

#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "etcd/etcd.pb.h"
#include "muster/v1/resolver.pb.h"
#include "server/codec/resolver_codec.h"

namespace muster::server {

using cluster::StoreRequest;

StoreCodec::StoreCodec(const cluster::ClusterSpec& spec, const Contact& own,
                       uint64_t incarnation)
    : spec_(spec),
      office_key_(cluster::EtcdPrefixOf(spec) + "resolver"),
      views_prefix_(cluster::EtcdPrefixOf(spec) + "views/") {
  v1::Office office;
  office.set_incarnation(incarnation);
  server::Encode(own, *office.mutable_contact());
  own_office_ = office.SerializeAsString();
}

cluster::EtcdRequest StoreCodec::Encode(const StoreRequest& request) const {
  if (request.kind == StoreRequest::Kind::kRead ||
      request.kind == StoreRequest::Kind::kWrite)
    return {cluster::kEtcdTxn, EncodeTxn(request)};
  if (request.kind == StoreRequest::Kind::kGrant) {
    etcd::LeaseGrantRequest grant;
    grant.set_ttl(absl::ToInt64Seconds(cluster::kLeaseTime));
    return {cluster::kEtcdGrant, grant.SerializeAsString()};
  }
  etcd::LeaseRequest lease;
  lease.set_id(request.lease);
  return {request.kind == StoreRequest::Kind::kRenew ? cluster::kEtcdRenew
                                                     : cluster::kEtcdRevoke,
          lease.SerializeAsString()};
}

// Either branch ends by reading the office.
std::string StoreCodec::EncodeTxn(const StoreRequest& request) const {
  etcd::TxnRequest txn;
  if (request.kind == StoreRequest::Kind::kWrite) {
    etcd::TxnRequest::Compare& guard = *txn.add_compare();
    guard.set_target(etcd::TxnRequest::Compare::MOD);
    guard.set_key(office_key_);
    guard.set_mod_revision(request.revision);
    // Its new revision also stops any earlier write that is still on its way.
    etcd::TxnRequest::Put& office = *txn.add_success()->mutable_put();
    office.set_key(office_key_);
    office.set_value(own_office_);
    office.set_lease(request.lease);
    if (request.revision == 0) {
      etcd::Range& all = *txn.add_success()->mutable_range();
      all.set_key(views_prefix_);
      all.set_range_end(views_prefix_);
      ++all.mutable_range_end()->back();
    }
    txn.add_failure()->mutable_range()->set_key(office_key_);
  }
  for (const auto& [job, view] : request.views) {
    etcd::TxnRequest::Op& op = *txn.add_success();
    if (view) {
      op.mutable_put()->set_key(views_prefix_ + job);
      op.mutable_put()->set_value(EncodeView(*view));
    } else {
      op.mutable_delete_range()->set_key(views_prefix_ + job);
    }
  }
  txn.add_success()->mutable_range()->set_key(office_key_);
  return txn.SerializeAsString();
}

absl::StatusOr<cluster::StoreReply> StoreCodec::Decode(StoreRequest::Kind kind,
                                                       const std::string& bytes,
                                                       Contact& holder) const {
  const bool is_txn =
      kind == StoreRequest::Kind::kRead || kind == StoreRequest::Kind::kWrite;
  etcd::LeaseResponse lease;
  etcd::TxnResponse txn;
  if (!(is_txn ? txn.ParseFromString(bytes) : lease.ParseFromString(bytes)))
    return absl::DataLossError("a malformed reply");
  cluster::StoreReply reply = {
      .lease = lease.ttl() > 0 ? lease.id() : 0,
      .is_written = kind == StoreRequest::Kind::kWrite && txn.succeeded()};
  for (const etcd::TxnResponse::Op& op : txn.responses()) {
    for (const etcd::KeyValue& entry : op.range().kvs()) {
      if (entry.key() != office_key_) {
        // Without it, the workers' reports tell of the job, as without etcd.
        if (auto view = DecodeView(entry.value(), spec_))
          reply.views[view->job] = view;
        continue;
      }
      v1::Office office;
      std::optional<Contact> contact;
      if (office.ParseFromString(entry.value()) && office.has_contact()) {
        contact = server::Decode(office.contact(),
                                 static_cast<int>(spec_.workers.size()));
      }
      if (!contact) {
        return absl::DataLossError(absl::StrCat("the key ", office_key_,
                                                " names no worker; delete it"));
      }
      holder = *std::move(contact);
      reply.office = {holder.worker, office.incarnation(),
                      entry.create_revision(), entry.mod_revision()};
    }
  }
  return reply;
}

}  // namespace muster::server
