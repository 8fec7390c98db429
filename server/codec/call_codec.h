// Descriptors and errors, to and from their muster.v1 messages. What is decoded
// has not been validated.

#pragma once

#include "absl/status/status.h"
#include "collectives/agreement/descriptor.h"
#include "muster/v1/call.pb.h"

namespace muster::server {

void Encode(const collectives::Specs& specs,
            google::protobuf::RepeatedPtrField<v1::TensorSpec>& messages);

void Encode(const collectives::Descriptor& descriptor, v1::Descriptor& message);
collectives::Descriptor Decode(const v1::Descriptor& message);

void Encode(const absl::Status& error, v1::Error& message);
// Never OK.
absl::Status Decode(const v1::Error& message);

}  // namespace muster::server
