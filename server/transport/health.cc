#include "server/transport/health.h"

#include <sys/eventfd.h>

#include <optional>
#include <string>
#include <utility>

#include "proto/shm/unique_fd.h"

namespace muster::server {
namespace {

grpc::Status NoHealthRequest() {
  return {grpc::StatusCode::INVALID_ARGUMENT,
          "The call has no valid HealthCheckRequest."};
}

}  // namespace

HealthService::Response HealthService::Answer(const Request& request) {
  const std::string& name = request.service();
  const bool known = name.empty() || name == "muster.v1.Worker" ||
                     name == "muster.v1.Peer" || name == "muster.v1.Resolver";
  const MutexLock lock(mutex_);
  const bool healthy =
      serving_ && proto::UniqueFd(eventfd(0, EFD_CLOEXEC)).valid();
  Response response;
  response.set_status(!known    ? Response::SERVICE_UNKNOWN
                      : healthy ? Response::SERVING
                                : Response::NOT_SERVING);
  return response;
}

grpc::Status HealthService::StreamedCheck(
    grpc::ServerContext* /*context*/,
    grpc::ServerUnaryStreamer<Request, Response>* stream) {
  Request request;
  if (!stream->Read(&request)) return NoHealthRequest();
  const Response response = Answer(request);
  if (response.status() == Response::SERVICE_UNKNOWN) {
    return {grpc::StatusCode::NOT_FOUND, "musterd has no such service."};
  }
  stream->Write(response);
  return grpc::Status::OK;
}

grpc::Status HealthService::StreamedWatch(
    grpc::ServerContext* context,
    grpc::ServerSplitStreamer<Request, Response>* stream) {
  // A synchronous call can only poll for its cancellation.
  constexpr absl::Duration kPeriod = absl::Milliseconds(200);
  Request request;
  if (!stream->Read(&request)) return NoHealthRequest();
  std::optional<Response::ServingStatus> told;
  for (bool serving = true;;) {
    const Response response = Answer(request);
    if (std::exchange(told, response.status()) != response.status()) {
      stream->Write(response);
    }
    if (!serving || context->IsCancelled()) return grpc::Status::OK;
    const MutexLock lock(mutex_);
    if (serving_) stopped_.Wait(mutex_, kPeriod);
    serving = serving_;
  }
}

void HealthService::StopServing() {
  const MutexLock lock(mutex_);
  serving_ = false;
  stopped_.NotifyAll();
}

}  // namespace muster::server
