#include "cluster/discovery/kubernetes.h"

#include <cstddef>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "cluster/discovery/variable_reader.h"
#include "cluster/host/small_file.h"
#include "cluster/spec/diagnostic.h"

namespace muster::cluster {
namespace {

// A name of the form "STEM-INDEX".
struct IndexedName {
  std::string stem;
  int index = 0;
};

std::optional<IndexedName> SplitIndex(const std::string& name) {
  const size_t dash = name.rfind('-');
  IndexedName split = {name.substr(0, dash)};
  if (dash == name.npos ||
      !absl::SimpleAtoi(name.substr(dash + 1), &split.index) ||
      name != absl::StrCat(split.stem, "-", split.index)) {
    return std::nullopt;
  }
  return split;
}

// The pods that are the workers.
struct Pods {
  // What they are called together.
  std::string set;
  // Their host names, in rank order, and this one's place.
  std::vector<std::string> names;
  int self = 0;
  std::string subdomain;
};

std::string OwnPodName(const Environment& environment) {
  const std::string name = environment.Has("HOSTNAME")
                               ? environment.Get("HOSTNAME")
                               : environment.host_name();
  return name.substr(0, name.find('.'));
}

// Kubernetes writes "POD.SUBDOMAIN.NAMESPACE.svc.DOMAIN" into the hosts file of
// a pod that has a subdomain, unless it is on the host's network.
std::string SubdomainOf(const Environment& environment, absl::string_view hosts,
                        const std::string& otherwise) {
  if (environment.Has("MUSTER_SERVICE")) {
    return environment.Get("MUSTER_SERVICE");
  }
  const std::string pod = OwnPodName(environment);
  for (const absl::string_view word :
       absl::StrSplit(hosts, absl::ByAnyChar(" \t\n"))) {
    const std::vector<std::string> labels = absl::StrSplit(word, '.');
    if (labels.size() > 3 && labels[0] == pod && labels[3] == "svc") {
      return labels[1];
    }
  }
  return otherwise;
}

IndexedName ReadIndexedPod(VariableReader& reader, const std::string& pod) {
  const std::string wanted = reader.environment().Get("JOB_COMPLETION_INDEX");
  const auto fits = [&](const std::optional<IndexedName>& split) {
    return split && (wanted.empty() || wanted == absl::StrCat(split->index));
  };
  const std::optional<IndexedName> split = SplitIndex(pod);
  if (fits(split)) return *split;
  // The name of a Job's pod is its host name and a random word.
  constexpr size_t kRandomLetters = 5;
  if (const size_t dash = pod.rfind('-');
      !wanted.empty() && dash != pod.npos &&
      pod.size() - dash - 1 == kRandomLetters) {
    const std::optional<IndexedName> shorter = SplitIndex(pod.substr(0, dash));
    if (fits(shorter)) return *shorter;
  }
  constexpr char kAdvice[] =
      "; with hostNetwork, set HOSTNAME to the pod's metadata.name";
  reader.Require(split.has_value(), "the host name ", Quoted(pod),
                 " does not end in an index, as those of a StatefulSet or an "
                 "Indexed Job do",
                 kAdvice);
  reader.Require(false,
                 "JOB_COMPLETION_INDEX is not the index in the host name ",
                 Quoted(pod), kAdvice);
  return {};
}

// A StatefulSet's or an Indexed Job's pods are SET-j. A JobSet has several such
// Jobs, SET-JOB-i, in the subdomain SET.
Pods ReadIndexedPods(VariableReader& reader, absl::string_view hosts) {
  const Environment& environment = reader.environment();
  reader.Require(environment.Has("MUSTER_WORKERS"),
                 "Kubernetes does not tell a pod how many there are; set "
                 "MUSTER_WORKERS to the Job's completions");
  const int size = reader.Number("MUSTER_WORKERS", 1, kMaxWorkers);
  const int jobs = reader.NumberOr("MUSTER_JOBS", 1, kMaxWorkers / size, 1);
  const std::string name = OwnPodName(environment);
  const IndexedName pod = ReadIndexedPod(reader, name);
  reader.Require(pod.index < size, "the pod ", Quoted(name),
                 " is no worker, since MUSTER_WORKERS is ", size);

  Pods pods = {.set = pod.stem,
               .self = pod.index,
               .subdomain = SubdomainOf(environment, hosts, pod.stem)};
  const std::optional<IndexedName> job = SplitIndex(pod.stem);
  std::vector<std::string> job_names = {pod.stem};
  if (jobs > 1) {
    reader.Require(job && job->index < jobs, "the pod ", Quoted(name),
                   " is in none of the ", jobs,
                   " Jobs that MUSTER_JOBS counts, whose pods a JobSet names "
                   "SET-JOB-i-j");
    reader.Require(pods.subdomain != pod.stem,
                   "the pod's hosts file names no subdomain; set "
                   "MUSTER_SERVICE to the JobSet's name");
    if (!job || !reader.status().ok()) return {};
    pods.set = job->stem;
    pods.self += job->index * size;
    job_names.clear();
    for (int index = 0; index < jobs; ++index) {
      job_names.push_back(absl::StrCat(job->stem, "-", index));
    }
  }
  const bool has_other_jobs = environment.Has("JOB_COMPLETION_INDEX") && job &&
                              job->index > 0 &&
                              job->stem.starts_with(pods.subdomain + "-");
  reader.Require(
      size > 1 || !has_other_jobs || environment.Has("MUSTER_JOBS"), "the pod ",
      Quoted(name),
      " would be alone, though its JobSet has other Jobs; set MUSTER_JOBS to "
      "their replicas, or to 1 for a cluster in each Job");
  for (const std::string& job_name : job_names) {
    for (int index = 0; index < size; ++index) {
      pods.names.push_back(absl::StrCat(job_name, "-", index));
    }
  }
  return pods;
}

// The leader of a LeaderWorkerSet's group g is SET-g, and the others are
// SET-g-1 onwards.
Pods ReadLeaderAndWorkers(VariableReader& reader, absl::string_view hosts) {
  const Environment& environment = reader.environment();
  const int size = reader.Number("LWS_GROUP_SIZE", 1, kMaxWorkers);
  reader.Require(
      reader.NumberOr("MUSTER_WORKERS", 1, kMaxWorkers, size) == size,
      "MUSTER_WORKERS differs from LWS_GROUP_SIZE, which is ", size,
      "; leave it unset");
  const std::string name = OwnPodName(environment);
  const IndexedName pod = SplitIndex(name).value_or(IndexedName{});
  std::pair<std::string, std::string> leader = absl::StrSplit(
      environment.Get("LWS_LEADER_ADDRESS"), absl::MaxSplits('.', 1));
  auto& [leader_name, domain] = leader;
  if (leader_name.empty()) {
    const bool leads = environment.Has("LWS_WORKER_INDEX")
                           ? environment.Get("LWS_WORKER_INDEX") == "0"
                           : pod.index == 0 || !SplitIndex(pod.stem);
    leader_name = leads ? name : pod.stem;
  }
  const std::optional<IndexedName> group = SplitIndex(leader_name);
  reader.Require(
      group && (environment.Has("LWS_WORKER_INDEX") || name == leader_name ||
                (pod.stem == leader_name && pod.index > 0 && pod.index < size)),
      "the host name ", Quoted(name), " is not that of one of a ",
      "LeaderWorkerSet's ", size,
      " pods; with hostNetwork, set HOSTNAME to the pod's metadata.name");
  if (!group) return {};

  Pods pods = {.set = leader_name,
               .names = {leader_name},
               .self = reader.NumberOr("LWS_WORKER_INDEX", 0, size - 1,
                                       name == leader_name ? 0 : pod.index),
               .subdomain = domain.empty()
                                ? SubdomainOf(environment, hosts, group->stem)
                                : SubdomainOf(environment, "", domain)};
  for (int index = 1; index < size; ++index) {
    pods.names.push_back(absl::StrCat(leader_name, "-", index));
  }
  return pods;
}

bool IsLeaderWorkerSet(const Environment& environment) {
  return environment.Has("LWS_GROUP_SIZE") &&
         environment.Get("LWS_GROUP_SIZE") != "1";
}

}  // namespace

bool IsKubernetes(const Environment& environment) {
  return IsLeaderWorkerSet(environment) ||
         (environment.Has("KUBERNETES_SERVICE_HOST") &&
          (environment.Has("MUSTER_WORKERS") ||
           environment.Has("JOB_COMPLETION_INDEX")));
}

absl::StatusOr<Discovery> ReadKubernetes(const Environment& environment) {
  return ReadPod(environment,
                 ReadSmallFile("/etc/hosts", "hosts file").value_or(""));
}

absl::StatusOr<Discovery> ReadPod(const Environment& environment,
                                  absl::string_view hosts) {
  VariableReader reader(environment);
  const Pods pods = IsLeaderWorkerSet(environment)
                        ? ReadLeaderAndWorkers(reader, hosts)
                        : ReadIndexedPods(reader, hosts);
  const int port =
      reader.NumberOr("MUSTER_PORT", 1, Address::kMaxPort, kDefaultPort);
  const char* origin =
      environment.Has("MUSTER_SERVICE") ? "MUSTER_SERVICE" : "HOSTNAME";
  Discovery found{.spec = {.name = ClusterNameFor("kubernetes", pods.set),
                           .task = Task{"worker", pods.self}}};
  for (int index = 0; index < std::ssize(pods.names) && reader.status().ok();
       ++index) {
    found.spec.workers.push_back(
        {{"worker", index},
         reader.HostAt(origin,
                       absl::StrCat(pods.names[index], ".", pods.subdomain),
                       port)});
  }
  return reader.Finish(std::move(found));
}

}  // namespace muster::cluster
