// What workers and the resolver tell each other, to and from the bytes of their
// muster.v1 messages. Decoding validates, and returns nothing on any fault.

#pragma once

#include <memory>
#include <optional>
#include <variant>

#include "cluster/resolver/view.h"
#include "cluster/spec/spec.h"
#include "collectives/base/bytes.h"
#include "server/codec/wire_message.h"

namespace muster::server {

WireMessage EncodeReport(const cluster::Report& report);
std::optional<cluster::Report> DecodeReport(const collectives::Bytes& wire,
                                            int worker,
                                            const cluster::ClusterSpec& spec);

using Announcement =
    std::variant<std::shared_ptr<const cluster::View>, cluster::JoinStatus>;

WireMessage EncodeView(const cluster::View& view);
WireMessage EncodeJoinStatus(const cluster::JoinStatus& join_status);
std::optional<Announcement> DecodeAnnouncement(
    const collectives::Bytes& wire, const cluster::ClusterSpec& spec);

}  // namespace muster::server
