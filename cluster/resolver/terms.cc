#include "cluster/resolver/terms.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "cluster/resolver/census.h"
#include "collectives/base/errors.h"
#include "collectives/base/text.h"

namespace muster::cluster {
namespace {

// `say` gives each party's line. The given ranks of those that `is_odd` takes
// are at fault.
Conflict Explain(absl::string_view kind, absl::string_view rule,
                 Candidates parties, const ClusterSpec& spec,
                 absl::FunctionRef<std::string(const Candidate&)> say,
                 absl::FunctionRef<bool(const Candidate&)> is_odd) {
  constexpr size_t kMostLines = 8;
  std::stable_partition(parties.begin(), parties.end(), is_odd);
  std::vector<std::string> lines;
  std::vector<int> ranks;
  for (const Candidate& each : parties) {
    lines.push_back(
        absl::StrCat(Describe(each.member(), spec), ": ", say(each)));
    if (is_odd(each) && each.terms.rank &&
        std::ranges::count(ranks, *each.terms.rank) == 0)
      ranks.push_back(*each.terms.rank);
  }
  const std::string message = absl::StrCat(
      kind, " mismatch in ", DescribeJob(parties.front().replica->job), ": ",
      rule, ".\n  ", collectives::JoinFirstFew(lines, kMostLines, "\n  "));
  return {
      collectives::Fault(absl::StatusCode::kInvalidArgument, message, ranks),
      std::move(parties)};
}

std::string SayTerms(const Candidate& candidate) {
  const Terms& terms = candidate.terms;
  return absl::StrCat(
      terms.size > 0 ? absl::StrCat("size ", terms.size) : "no size",
      terms.min_size > 0 ? absl::StrCat(", min_size ", terms.min_size) : "",
      terms.rank ? absl::StrCat(", rank ", *terms.rank) : "");
}

}  // namespace

Terms JointTerms(const Candidates& candidates) {
  Terms joint;
  for (const Candidate& each : candidates) {
    joint.size = std::max(joint.size, each.terms.size);
    if (each.terms.min_size > 0 &&
        (joint.min_size == 0 || each.terms.min_size < joint.min_size))
      joint.min_size = each.terms.min_size;
  }
  return joint;
}

Conflict CompareSizes(const Candidates& candidates, const ClusterSpec& spec) {
  std::map<int, int> votes;
  for (const Candidate& each : candidates) {
    if (each.terms.size > 0) ++votes[each.terms.size];
  }
  if (votes.empty()) return {};
  const int size = std::ranges::max_element(votes, {}, [](const auto& vote) {
                     return vote.second;
                   })->first;
  const auto is_odd = [size](const Candidate& each) {
    return each.terms.size > 0
               ? each.terms.size != size
               : each.terms.rank >= size || each.terms.min_size > size;
  };
  if (std::ranges::none_of(candidates, is_odd)) return {};
  return Explain("Size",
                 votes.size() > 1 ? "the sizes must be equal"
                                  : "ranks and min_size must fit the size",
                 candidates, spec, SayTerms, is_odd);
}

Conflict CompareClaims(const Candidates& candidates, const ClusterSpec& spec) {
  std::map<int, const Candidate*> by_rank;
  std::map<absl::string_view, const Candidate*> by_name;
  const auto say = [](const Candidate& each) {
    return each.rank >= 0 ? "is a member" : "waits to join";
  };
  const auto both = [](const Candidate&) { return true; };
  for (const Candidate& each : candidates) {
    if (const std::optional<int> rank = each.terms.rank;
        rank && !by_rank.try_emplace(*rank, &each).second) {
      return Explain("Rank", absl::StrCat("rank ", *rank, " is claimed twice"),
                     {*by_rank[*rank], each}, spec, say, both);
    }
    if (const std::string& name = each.member().name;
        !name.empty() && !by_name.try_emplace(name, &each).second) {
      return Explain("Name",
                     absl::StrCat("the name \"", name, "\" is claimed twice"),
                     {*by_name[name], each}, spec, say, both);
    }
  }
  return {};
}

Candidates InOrderOfRank(Candidates candidates) {
  const auto rest = std::stable_partition(
      candidates.begin(), candidates.end(),
      [](const Candidate& each) { return each.terms.rank.has_value(); });
  std::ranges::sort(candidates.begin(), rest, {},
                    [](const Candidate& each) { return each.terms.rank; });
  Candidates ordered;
  auto given = candidates.begin();
  auto other = rest;
  while (ordered.size() < candidates.size()) {
    const bool is_due =
        given != rest && (other == candidates.end() ||
                          *given->terms.rank <= std::ssize(ordered));
    ordered.push_back(is_due ? *given++ : *other++);
  }
  return ordered;
}

}  // namespace muster::cluster
