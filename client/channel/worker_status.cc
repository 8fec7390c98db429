#include "client/channel/worker_status.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <future>
#include <map>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/channel/daemon_address.h"
#include "cluster/host/address_search.h"
#include "cluster/security/tls_probe.h"
#include "cluster/spec/stall_clock.h"

namespace muster::client {
namespace {

// Each with an IP address in place of its host's name.
std::vector<absl::StatusOr<DaemonAddress>> LocateDaemons(
    absl::Span<const std::string> texts, absl::Duration timeout) {
  const absl::Time deadline = cluster::MonotonicNow() + timeout;
  std::vector<absl::StatusOr<DaemonAddress>> addresses;
  std::map<size_t, cluster::AddressSearch> searches;
  for (const std::string& text : texts) {
    const auto& address = addresses.emplace_back(DaemonAddress::Parse(text));
    if (address.ok() && address->tcp) {
      searches.try_emplace(addresses.size() - 1, std::vector{*address->tcp});
    }
  }
  for (const auto& [index, search] : searches) {
    absl::StatusOr<DaemonAddress>& address = addresses[index];
    const auto found = search.Await(deadline - cluster::MonotonicNow());
    if (!found) {
      address = absl::UnavailableError(
          absl::StrCat("no address of ", address->tcp->host,
                       " was found within ", absl::FormatDuration(timeout),
                       "; the name server or the host is silent"));
    } else if (!found->ok()) {
      address = absl::UnavailableError(found->status().message());
    } else {
      address = DaemonAddress::Parse((*found)->ToString());
    }
  }
  return addresses;
}

}  // namespace

std::vector<absl::StatusOr<v1::WorkerStatus>> GetWorkerStatus(
    absl::Span<const std::string> addresses, absl::Duration timeout,
    const cluster::Credentials& credentials, const v1::StatusRequest& request) {
  struct Question {
    absl::StatusOr<DaemonAddress> address;
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncResponseReader<v1::WorkerStatus>> reader;
    v1::WorkerStatus answer;
    grpc::Status status;
  };
  grpc::CompletionQueue queue;
  std::vector<Question> questions(addresses.size());
  std::vector<absl::StatusOr<DaemonAddress>> located =
      LocateDaemons(addresses, timeout);
  for (size_t i = 0; i < addresses.size(); ++i) {
    Question& question = questions[i];
    absl::StatusOr<DaemonAddress>& address = question.address;
    address = std::move(located[i]);
    if (!address.ok()) {
      question.status = {static_cast<grpc::StatusCode>(address.status().code()),
                         std::string(address.status().message())};
      continue;
    }
    address->credentials = credentials;
    address->Authorize(question.context);
    question.context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
    question.reader =
        grpc::TemplatedGenericStub<v1::StatusRequest, v1::WorkerStatus>(
            address->Dial())
            .PrepareUnaryCall(&question.context, "/muster.v1.Worker/GetStatus",
                              request, &queue);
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
  std::map<size_t, std::future<absl::Status>> refusals;
  for (Question& question : questions) {
    if (question.status.ok()) {
      answers.emplace_back(std::move(question.answer));
      continue;
    }
    const absl::Status failure(
        static_cast<absl::StatusCode>(question.status.error_code()),
        question.status.error_message());
    if (question.address.ok() && absl::IsUnavailable(failure)) {
      // Only a probe over TCP is worth a thread.
      refusals[answers.size()] =
          std::async(cluster::MayBeTlsFault(failure) ? std::launch::async
                                                     : std::launch::deferred,
                     &DaemonAddress::FindRefusal, &*question.address, failure);
    }
    answers.emplace_back(failure);
  }
  for (auto& [index, future] : refusals) {
    if (absl::Status refusal = future.get(); !refusal.ok())
      answers[index] = std::move(refusal);
  }
  return answers;
}

}  // namespace muster::client
