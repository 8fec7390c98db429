// The gRPC settings of both ends of a link. docs/architecture.md says what each
// is for.

#pragma once

#include <grpc/grpc.h>

#include <array>
#include <utility>

#include "server/transport/stream.h"

namespace muster::server {

inline constexpr std::array<std::pair<const char*, int>, 5> kTransportSettings =
    {{
        // GRPC_ARG_MINIMAL_STACK would switch this off, and gzip too.
        {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, kMaxMessageBytes},
        // A segment goes as one HTTP/2 frame, in one write.
        {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, (1 << 24) - 1},
        {GRPC_ARG_HTTP2_WRITE_BUFFER_SIZE, 4 << 20},
        // Pipelines do their own flow control, so HTTP/2's should never be what
        // stops a write. Only probing widens the connection's own window.
        {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 16 << 20},
        {GRPC_ARG_HTTP2_BDP_PROBE, 1},
    }};

}  // namespace muster::server
