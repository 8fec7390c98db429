// Descriptors, stacks and errors, to and from their muster.v1 messages. What is
// decoded has not been validated.

#pragma once

#include "absl/status/status.h"
#include "collectives/agreement/descriptor.h"
#include "collectives/base/stack.h"
#include "muster/v1/call.pb.h"
#include "muster/v1/status.pb.h"

namespace muster::server {

void Encode(const collectives::Specs& specs,
            google::protobuf::RepeatedPtrField<v1::TensorSpec>& messages);

void Encode(const collectives::Descriptor& descriptor, v1::Descriptor& message);
collectives::Descriptor Decode(const v1::Descriptor& message);

void Encode(const collectives::Stack& stack, v1::Stack& message);
// It is safe to print, and within the limit on frames.
collectives::Stack Decode(const v1::Stack& message);

void Encode(const absl::Status& error, v1::Error& message);
// Never OK.
absl::Status Decode(const v1::Error& message);

}  // namespace muster::server
