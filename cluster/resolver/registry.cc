#include "cluster/resolver/registry.h"

#include <algorithm>
#include <cstddef>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "cluster/spec/diagnostic.h"
#include "cluster/spec/spec.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"

namespace muster::cluster {
namespace {

constexpr size_t kMostListed = 8;

template <typename... Parts>
absl::Status Misfit(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

}  // namespace

absl::Status Registry::Add(Enrollment enrollment,
                           const std::string& first_host) {
  if (enrollment.cluster != own_.cluster) {
    return Misfit("A daemon of job ", Quoted(enrollment.cluster),
                  " cannot join another job, ", Quoted(own_.cluster), ".");
  }
  if (enrollment.size != own_.size) {
    return Misfit("The job has ", own_.size, " processes, not ",
                  enrollment.size, ".");
  }
  // The others know this host by the name that they dialled.
  if (enrollment.first_rank == own_.first_rank ||
      enrollment.address.IsLoopback()) {
    enrollment.address.host = own_.address.host;
  }
  if (complete()) {
    const auto known = hosts_.find(enrollment.first_rank);
    if (known != hosts_.end() && known->second == enrollment) {
      return absl::OkStatus();
    }
    return Misfit("The job has all its workers, and none is at ",
                  enrollment.address.ToString(), " with rank ",
                  enrollment.first_rank, ".");
  }
  MUSTER_RETURN_IF_ERROR(CheckFits(enrollment));
  enrolled_ += enrollment.local_size;
  hosts_[enrollment.first_rank] = enrollment;
  if (!first_host.empty() && !Address{first_host}.IsLoopback()) {
    first_hosts_[enrollment.first_rank] = first_host;
  }
  return absl::OkStatus();
}

absl::Status Registry::CheckFits(const Enrollment& enrollment) const {
  const int first = enrollment.first_rank;
  if (enrollment.local_size < 1 ||
      enrollment.local_size > kMaxDevicesPerWorker || first < 0 ||
      first > own_.size - enrollment.local_size ||
      (first == own_.first_rank && enrollment != own_)) {
    return Misfit("No other host can have ", enrollment.local_size,
                  " processes from rank ", first, " on, in a job of ",
                  own_.size, ".");
  }
  for (const auto& [rank, other] : hosts_) {
    if (rank == first ||
        (consecutive_ && rank < first + enrollment.local_size &&
         first < rank + other.local_size)) {
      return Misfit("The daemon at ", other.address.ToString(), " has rank ",
                    std::max(rank, first), " already.");
    }
    if (other.address == enrollment.address) {
      return Misfit("The hosts of ranks ", rank, " and ", first,
                    " both appear to be at ", other.address.ToString(), ".");
    }
  }
  // Room is kept for the first worker, which may not be the first to come.
  const bool reserves = first != own_.first_rank && !hosts_.contains(0);
  if (enrolled_ + enrollment.local_size + (reserves ? own_.local_size : 0) >
      own_.size) {
    return Misfit("The hosts have more than the job's ", own_.size,
                  " processes between them.");
  }
  if (hosts_.size() == kMaxWorkers) {
    return Misfit("A cluster has at most ", kMaxWorkers, " workers.");
  }
  return absl::OkStatus();
}

void Registry::Remove(int first_rank) {
  const auto found = hosts_.find(first_rank);
  if (complete() || found == hosts_.end()) return;
  enrolled_ -= found->second.local_size;
  hosts_.erase(found);
  first_hosts_.erase(first_rank);
}

std::vector<Address> Registry::addresses() const {
  std::vector<Address> addresses;
  addresses.reserve(hosts_.size());
  for (const auto& [rank, host] : hosts_) addresses.push_back(host.address);
  // A host that calls itself localhost is listed as the others call it.
  for (Address& address : addresses) {
    if (address.IsLoopback() && !first_hosts_.empty()) {
      address.host = first_hosts_.begin()->second;
    }
  }
  return addresses;
}

int Registry::IndexOf(int first_rank) const {
  return static_cast<int>(
      std::distance(hosts_.begin(), hosts_.find(first_rank)));
}

std::string Registry::DescribeMissing() const {
  std::vector<std::string> present;
  std::vector<std::string> gaps;
  int next = 0;
  const auto skip_to = [&](int rank) {
    if (rank == next + 1) gaps.push_back(absl::StrCat(next));
    if (rank > next + 1) gaps.push_back(absl::StrCat(next, "-", rank - 1));
  };
  for (const auto& [rank, host] : hosts_) {
    present.push_back(absl::StrCat(rank, " (", host.address.ToString(), ")"));
    skip_to(rank);
    next = rank + host.local_size;
  }
  skip_to(own_.size);
  const int missing = own_.size - enrolled_;
  if (consecutive_) {
    return absl::StrCat("no daemon has enrolled for ",
                        missing == 1 ? "rank " : "ranks ",
                        collectives::JoinFirstFew(gaps, kMostListed));
  }
  return absl::StrCat("no daemon has enrolled for ", missing, " of the ",
                      own_.size, " processes; one has on the host of rank ",
                      collectives::JoinFirstFew(present, kMostListed));
}

}  // namespace muster::cluster
