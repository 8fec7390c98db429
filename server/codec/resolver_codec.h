// What workers and the resolver tell each other, to and from the bytes of their
// muster.v1 messages. Decoding validates, and returns nothing on any fault.

#pragma once

#include <memory>
#include <optional>
#include <string>

#include "cluster/resolver/view.h"
#include "cluster/spec/spec.h"
#include "collectives/base/bytes.h"
#include "server/codec/wire_message.h"

namespace muster::server {

std::string EncodeView(const cluster::View& view);
std::shared_ptr<const cluster::View> DecodeView(
    const std::string& bytes, const cluster::ClusterSpec& spec);

WireMessage EncodeReport(const cluster::Report& report);
std::optional<cluster::Report> DecodeReport(const collectives::Bytes& wire,
                                            int worker,
                                            const cluster::ClusterSpec& spec);

WireMessage EncodeAnnouncement(const cluster::Announcement& news);
std::optional<cluster::Announcement> DecodeAnnouncement(
    const collectives::Bytes& wire, const cluster::ClusterSpec& spec);

}  // namespace muster::server
