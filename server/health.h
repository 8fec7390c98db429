// gRPC's standard health service. Thread-safe.
//
// The library's own uses the callback API, whose threads poll the sockets too:
// they would read the event loop's frames and hand them over, at the cost of a
// thread switch each. Reflection cannot describe that service either.

#ifndef MUSTER_SERVER_HEALTH_H_
#define MUSTER_SERVER_HEALTH_H_

#include <condition_variable>
#include <mutex>

#include "grpc/health/v1/health.grpc.pb.h"

namespace muster::server {

class HealthService final : public grpc::health::v1::Health::Service {
 public:
  using Request = grpc::health::v1::HealthCheckRequest;
  using Response = grpc::health::v1::HealthCheckResponse;

  grpc::Status Check(grpc::ServerContext* context, const Request* request,
                     Response* response) override;
  grpc::Status Watch(grpc::ServerContext* context, const Request* request,
                     grpc::ServerWriter<Response>* writer) override;

  void StopServing();

 private:
  Response Answer(const Request& request);

  std::mutex mutex_;
  std::condition_variable stopped_;
  bool serving_ = true;  // Guarded by mutex_.
};

}  // namespace muster::server

#endif  // MUSTER_SERVER_HEALTH_H_
