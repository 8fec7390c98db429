// Frames, to and from the bytes of muster.v1.Frame. Tensors are not copied.

#pragma once

#include <optional>

#include "collectives/base/bytes.h"
#include "collectives/engine/frame.h"
#include "server/codec/wire_message.h"

namespace muster::server {

WireMessage EncodeFrame(const collectives::Frame& frame);

// Returns nothing for bytes that are no frame. Whether a frame makes sense in
// its epoch is for the epoch to say.
std::optional<collectives::Frame> DecodeFrame(const collectives::Bytes& wire);

}  // namespace muster::server
