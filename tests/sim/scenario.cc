#include "tests/sim/scenario.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace muster::sim {

bool Fault::Cuts(int from, int to) const {
  if (from == to) return false;
  switch (kind) {
    case Kind::kIsolate:
      return from == host || to == host;
    case Kind::kSplit:
      return (from <= host) != (to <= host);
    case Kind::kMute:
      return from == host;
    case Kind::kDeafen:
      return to == host;
    case Kind::kCutPair:
      return std::minmax(from, to) == std::minmax(host, other);
    default:
      return false;
  }
}

int Scenario::replicas() const {
  return std::accumulate(devices.begin(), devices.end(), 0);
}

std::string Scenario::NameOf(int job) const {
  return named_jobs > 0 ? absl::StrCat("job-", job) : "";
}

cluster::Terms Scenario::TermsOf(int job, int worker, int device) const {
  if (named_jobs == 0) return {};
  cluster::Terms terms = {.size = replicas(),
                          .min_size = start_small ? min_size : 0};
  if (!any_order) return terms;
  std::vector<int> ranks(replicas());
  std::iota(ranks.begin(), ranks.end(), 0);
  Random(Mix(seed, job)).Shuffle(ranks);
  terms.rank =
      ranks[std::accumulate(devices.begin(), devices.begin() + worker, device)];
  return terms;
}

cluster::ClusterSpec Scenario::Spec() const {
  cluster::ClusterSpec spec;
  for (int worker = 0; worker < workers(); ++worker) {
    spec.workers.push_back(
        {{"worker", worker}, {absl::StrCat("h", worker), 1}});
  }
  const cluster::Address last = {absl::StrCat("h", workers()), 1};
  if (etcd) {
    spec.etcd = {{last}};
  } else if (resolver_alone) {
    spec.resolver = last;
  }
  spec.heartbeat_timeout = kHeartbeatTimeout;
  spec.tuning = tuning;
  return spec;
}

std::string Scenario::ToString() const {
  std::string text = absl::StrCat(
      "devices ", absl::StrJoin(devices, ","),
      etcd ? "; etcd on h" : "; resolver on h", resolver_host(),
      "; segments of ", tuning.segment_bytes, " B; inline to ",
      tuning.inline_bytes, " B; fan-out ", tuning.fan_out, "; ", steps,
      " steps; min_size ", min_size, lazy_links ? "; lazy links" : "",
      subgroups ? "; subgroups" : "", rings ? "; rings" : "",
      delegates ? "; delegates" : "", fragile ? "; fragile" : "", "; ",
      named_jobs, " named jobs", any_order ? "; any order" : "",
      start_small ? "; start small" : "", evictions ? "; evictions" : "");
  for (const Fault& fault : faults) {
    absl::StrAppend(&text, "\n  ", sim::ToString(fault));
  }
  return text;
}

std::string ToString(const Fault& fault) {
  static constexpr std::array<const char*, Fault::kKinds + 1> kNames = {
      "crash replica", "freeze replica", "abort on", "crash daemon",
      "stop daemon",   "freeze daemon",  "reset",    "isolate",
      "split after",   "mute",           "deafen",   "cut",
      "stall"};
  std::string text =
      absl::StrCat(kNames[static_cast<int>(fault.kind)], " h", fault.host);
  if (fault.hits_replica()) {
    absl::StrAppend(&text, ".", fault.device, " of job ", fault.job);
  } else if (fault.hits_pair()) {
    absl::StrAppend(&text, " from h", fault.other);
  }
  if (fault.orderly) text += " in good order";
  if (fault.delay > absl::ZeroDuration())
    absl::StrAppend(&text, " ", absl::FormatDuration(fault.delay), " late");
  return absl::StrCat(text, " at message ", fault.at_message, " for ",
                      absl::FormatDuration(fault.lasts));
}

Scenario RandomScenario(uint64_t seed, int workers) {
  Random random(Mix(seed, workers));
  Scenario scenario;
  scenario.seed = seed;
  const int most_devices = workers <= 16 ? random.Pick({1, 2, 3}) : 1;
  for (int worker = 0; worker < workers; ++worker) {
    scenario.devices.push_back(1 + random.Below(most_devices));
  }
  scenario.resolver_alone = random.OneIn(2);
  // A ring takes two hops per worker, and calls must end within a second.
  const bool large = workers > 8;
  scenario.tuning = {large ? 1024 : random.Pick({16, 16, 40, 256, 1 << 20}),
                     random.Pick({0, 256, 256 << 10})};
  scenario.latency =
      absl::Microseconds(large ? 50 : random.Pick({2, 50, 200, 1000}));
  scenario.stagger = absl::Milliseconds(random.Pick({0, 5, 700}));
  scenario.steps = large ? 2 : 1 + random.Below(5);
  scenario.min_size = random.Pick({0, 1, 1, scenario.replicas() / 2 + 1});
  scenario.most_length = large ? 8 * workers : random.Pick({8, 64});
  scenario.pause = absl::Milliseconds(random.Pick({0, 1, 300}));
  scenario.lag = absl::Milliseconds(random.Pick({0, 2, 60}));
  // Four workers then make a tree of three levels.
  if (!large) scenario.tuning.fan_out = random.Pick({2, 8});
  scenario.lazy_links = random.OneIn(2);
  scenario.replicas_fold = !random.OneIn(4);
  return scenario;
}

Fault MakeFault(const Scenario& scenario, Fault::Kind kind,
                Fault::Length length, int64_t at_message, Random& random) {
  Fault fault{.kind = kind, .at_message = at_message};
  if (fault.hits_replica()) {
    fault.host = random.Below(scenario.workers());
    fault.device = random.Below(scenario.devices[fault.host]);
    if (scenario.jobs() > 1) fault.job = random.Below(scenario.jobs());
  } else {
    fault.host = random.Below(scenario.hosts());
    fault.other = scenario.hosts() > 1 ? random.Below(scenario.hosts() - 1) : 0;
    if (fault.other == fault.host) fault.other = scenario.hosts() - 1;
  }
  if (kind == Fault::Kind::kSplit)
    fault.host = std::min(fault.host, fault.other);
  if (kind == Fault::Kind::kAbort || kind == Fault::Kind::kReset) {
    fault.lasts = absl::ZeroDuration();
  } else if (length == Fault::Length::kShort) {
    fault.lasts = random.UpTo(random.OneIn(2) ? kBrief : kBrief / 100);
  } else if (length == Fault::Length::kLong) {
    // Some end just as a heartbeat or a call times out.
    fault.lasts = kBrief + random.UpTo(random.OneIn(2) ? kBrief : kCallTimeout);
  } else if (fault.freezes()) {
    fault.lasts = kJoinTimeout + random.UpTo(kCallTimeout);
  }
  return fault;
}

}  // namespace muster::sim
