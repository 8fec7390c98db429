#include "client/cli/doctor/doctor_etcd.h"

#include <algorithm>
#include <future>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cluster/etcd/etcd_connection.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"
#include "etcd/etcd.pb.h"

namespace muster::cli {
namespace {

// A member answers only while most of them are in touch with it.
std::vector<absl::Status> ReadFromEach(
    std::vector<cluster::EtcdConnection>& members, const std::string& key) {
  etcd::TxnRequest read;
  read.add_success()->mutable_range()->set_key(key);
  const cluster::EtcdRequest request = {cluster::kEtcdTxn,
                                        read.SerializeAsString()};
  std::vector<std::future<absl::Status>> calls;
  calls.reserve(members.size());
  for (cluster::EtcdConnection& member : members) {
    calls.push_back(std::async(std::launch::async, [&member, &request] {
      return member.Call(request, absl::Seconds(3)).status();
    }));
  }
  std::vector<absl::Status> answers;
  answers.reserve(calls.size());
  for (std::future<absl::Status>& call : calls) answers.push_back(call.get());
  return answers;
}

}  // namespace

void CheckEtcd(const cluster::ClusterSpec& spec,
               const cluster::Environment& environment,
               const cluster::Credentials& credentials, Findings& findings) {
  // The credentials have come from it.
  const cluster::Security security =
      *cluster::ChooseSecurity(environment, spec.security);
  auto members = cluster::EtcdConnection::ToAll(spec, security, credentials);
  if (!members.ok()) {
    return findings.Fail("etcd", members.status().message(),
                         "Until then, no daemon starts.");
  }
  const std::vector<absl::Status> answers =
      ReadFromEach(*members, cluster::EtcdPrefixOf(spec));
  const bool is_usable = std::ranges::any_of(answers, &absl::Status::ok);
  for (size_t i = 0; i < answers.size(); ++i) {
    const cluster::EtcdConnection& member = (*members)[i];
    const std::string title = absl::StrCat(
        member.address().ToString(), member.has_tls() ? ", over TLS," : "");
    if (answers[i].ok()) {
      findings.Pass("etcd", title + " answers");
      continue;
    }
    (findings.*(is_usable ? &Findings::Warn : &Findings::Fail))(
        "etcd",
        absl::StrCat(title, " does not answer: ",
                     collectives::Printable(answers[i].message(),
                                            collectives::kMaxReasonBytes)),
        absl::StrCat(
            "Check that most of etcd's members run, and that this one serves "
            "clients there ",
            !member.has_tls()               ? "without TLS."
            : security.etcd_tls_dir.empty() ? "with a certificate from `muster "
                                              "certs`, or set etcd_tls_dir."
                                            : "with a certificate for that "
                                              "host, signed by ca.crt."));
  }
}

}  // namespace muster::cli
