// gRPC's standard health service. A daemon is healthy until it shuts down,
// unless it has no descriptor left for a new connection. Thread-safe.
//
// The library's own uses the callback API, whose threads poll the sockets too:
// they would read the event loop's frames and hand them over, at the cost of a
// thread switch each. Reflection cannot describe that service either.

#pragma once

#include "collectives/base/mutex.h"
#include "grpc/health/v1/health.grpc.pb.h"

namespace muster::server {

// Both methods are served as streams, as auth_interceptor.h asks.
class HealthService final : public grpc::health::v1::Health::StreamedService {
 public:
  using Request = grpc::health::v1::HealthCheckRequest;
  using Response = grpc::health::v1::HealthCheckResponse;

  grpc::Status StreamedCheck(
      grpc::ServerContext* context,
      grpc::ServerUnaryStreamer<Request, Response>* stream) override;
  grpc::Status StreamedWatch(
      grpc::ServerContext* context,
      grpc::ServerSplitStreamer<Request, Response>* stream) override;

  void StopServing();

 private:
  Response Answer(const Request& request);

  Mutex mutex_;
  CondVar stopped_;
  bool serving_ ABSL_GUARDED_BY(mutex_) = true;
};

}  // namespace muster::server
