#include "server/transport/auth_interceptor.h"

#include <grpc/grpc.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/server_interceptor.h>

#include <algorithm>
#include <utility>

namespace muster::server {
namespace {

using grpc::experimental::InterceptionHookPoints;
using grpc::experimental::ServerInterceptorFactoryInterface;
using grpc::experimental::ServerRpcInfo;
using AdmitCall = std::function<WatchOrRefusal(grpc::ServerContextBase&)>;

class AuthInterceptor final : public grpc::experimental::Interceptor {
 public:
  AuthInterceptor(const AdmitCall& admit, grpc::ServerContextBase& call)
      : admit_(admit), call_(call) {}

  void Intercept(grpc::experimental::InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(
            InterceptionHookPoints::POST_RECV_INITIAL_METADATA)) {
      OnStart();
    }
    if (batch->QueryInterceptionHookPoint(
            InterceptionHookPoints::POST_RECV_MESSAGE) &&
        watch_ != nullptr) {
      watch_->OnMessage();
    }
    batch->Proceed();
  }

 private:
  void OnStart() {
    WatchOrRefusal admission = admit_(call_);
    if (admission.ok()) {
      watch_ = *std::move(admission);
      return;
    }
    // Unlike TryCancel, this tells the caller why.
    grpc_call_cancel_with_status(
        call_.c_call(), GRPC_STATUS_UNAUTHENTICATED,
        std::string(admission.status().message()).c_str(),
        /*reserved=*/nullptr);
  }

  const AdmitCall& admit_;
  grpc::ServerContextBase& call_;
  std::unique_ptr<ReceiveLimit::Watch> watch_;
};

class AuthInterceptorFactory final : public ServerInterceptorFactoryInterface {
 public:
  AuthInterceptorFactory(std::vector<std::string> exempt, AdmitCall admit)
      : exempt_(std::move(exempt)), admit_(std::move(admit)) {}

  AuthInterceptor* CreateServerInterceptor(ServerRpcInfo* call) override {
    const bool is_exempt =
        call->method() != nullptr &&
        std::count(exempt_.begin(), exempt_.end(), call->method()) > 0;
    return is_exempt ? nullptr
                     : new AuthInterceptor(admit_, *call->server_context());
  }

 private:
  const std::vector<std::string> exempt_;
  const AdmitCall admit_;
};

}  // namespace

void AddAuthInterceptor(grpc::ServerBuilder& builder,
                        std::vector<std::string> exempt, AdmitCall admit) {
  std::vector<std::unique_ptr<ServerInterceptorFactoryInterface>> factories;
  factories.push_back(std::make_unique<AuthInterceptorFactory>(
      std::move(exempt), std::move(admit)));
  builder.experimental().SetInterceptorCreators(std::move(factories));
}

}  // namespace muster::server
