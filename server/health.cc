#include "server/health.h"

#include <chrono>
#include <string>

namespace muster::server {

HealthService::Response HealthService::Answer(const Request& request) {
  const std::string& name = request.service();
  const bool known = name.empty() || name == "muster.v1.Worker" ||
                     name == "muster.v1.Peer" || name == "muster.v1.Resolver";
  const std::lock_guard lock(mutex_);
  Response response;
  response.set_status(!known     ? Response::SERVICE_UNKNOWN
                      : serving_ ? Response::SERVING
                                 : Response::NOT_SERVING);
  return response;
}

grpc::Status HealthService::Check(grpc::ServerContext* /*context*/,
                                  const Request* request, Response* response) {
  *response = Answer(*request);
  if (response->status() == Response::SERVICE_UNKNOWN) {
    return {grpc::StatusCode::NOT_FOUND, "musterd has no such service."};
  }
  return grpc::Status::OK;
}

grpc::Status HealthService::Watch(grpc::ServerContext* context,
                                  const Request* request,
                                  grpc::ServerWriter<Response>* writer) {
  // A synchronous call can only poll for its cancellation.
  constexpr std::chrono::milliseconds kPeriod(200);
  const Response first = Answer(*request);
  writer->Write(first);
  for (bool serving = true; serving && !context->IsCancelled();) {
    std::unique_lock lock(mutex_);
    serving = !stopped_.wait_for(lock, kPeriod, [this] { return !serving_; });
  }
  if (const Response last = Answer(*request); last.status() != first.status()) {
    writer->Write(last);
  }
  return grpc::Status::OK;
}

void HealthService::StopServing() {
  const std::lock_guard lock(mutex_);
  serving_ = false;
  stopped_.notify_all();
}

}  // namespace muster::server
