// Messages whose tensor bytes are never copied into or out of protobuf.
//
// Every message that carries tensors has them as its top-level field
// `bytes data = 15`. On the wire that is just a tag, a length and the bytes, so
// they can follow the rest of the message from wherever they lie, and be used
// wherever they land. The other side sees an ordinary message.

#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "collectives/base/bytes.h"

namespace google::protobuf {
class MessageLite;
}  // namespace google::protobuf

namespace muster::server {

// The message is `head` followed by `data`.
struct WireMessage {
  int64_t size() const {
    return static_cast<int64_t>(head.size()) + data.size();
  }

  std::string head;
  collectives::Bytes data;
};

// `message` leaves its own data field empty.
WireMessage Serialize(const google::protobuf::MessageLite& message,
                      collectives::Bytes data = {});

// Parses all but the data field into `message`, and returns the data. Returns
// nothing if the bytes are malformed, or the rest exceeds `most_head_bytes`.
std::optional<collectives::Bytes> Parse(const collectives::Bytes& wire,
                                        int64_t most_head_bytes,
                                        google::protobuf::MessageLite& message);

}  // namespace muster::server
