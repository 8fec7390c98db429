#include "client/worker_status.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <memory>
#include <utility>

#include "absl/time/clock.h"
#include "client/daemon_address.h"

namespace muster::client {

std::vector<absl::StatusOr<v1::WorkerStatus>> GetWorkerStatus(
    absl::Span<const std::string> addresses, absl::Duration timeout) {
  struct Question {
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncResponseReader<v1::WorkerStatus>> reader;
    v1::WorkerStatus answer;
    grpc::Status status;
  };
  grpc::CompletionQueue queue;
  std::vector<Question> questions(addresses.size());
  for (size_t i = 0; i < addresses.size(); ++i) {
    Question& question = questions[i];
    const absl::StatusOr<DaemonAddress> address =
        DaemonAddress::Parse(addresses[i]);
    if (!address.ok()) {
      question.status = {grpc::StatusCode::INVALID_ARGUMENT,
                         std::string(address.status().message())};
      continue;
    }
    question.context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
    question.reader =
        grpc::TemplatedGenericStub<v1::StatusRequest, v1::WorkerStatus>(
            address->Dial())
            .PrepareUnaryCall(&question.context, "/muster.v1.Worker/GetStatus",
                              {}, &queue);
    question.reader->StartCall();
    question.reader->Finish(&question.answer, &question.status, &question);
  }
  queue.Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (queue.Next(&tag, &ok)) {
  }

  std::vector<absl::StatusOr<v1::WorkerStatus>> answers;
  answers.reserve(questions.size());
  for (Question& question : questions) {
    if (question.status.ok()) {
      answers.emplace_back(std::move(question.answer));
    } else {
      answers.emplace_back(absl::Status(
          static_cast<absl::StatusCode>(question.status.error_code()),
          question.status.error_message()));
    }
  }
  return answers;
}

}  // namespace muster::client
