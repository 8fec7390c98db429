#include "client/api/attach_request.h"

#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "cluster/discovery/launchers.h"
#include "cluster/resolver/view.h"
#include "collectives/base/errors.h"
#include "collectives/base/limits.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"

namespace muster::client {
namespace {

// A launch of one process may well be a shell, whose programs are strangers.
// And under `muster run`, a launcher's variables are about that command.
void DescribeLaunch(const cluster::Environment& environment,
                    v1::Attach& attach) {
  const std::optional<cluster::Launch> launch =
      cluster::FindLaunch(environment);
  if (!launch || launch->size == 1 || environment.Has("MUSTER_DAEMON_PID"))
    return;
  v1::Attach::Launch& out = *attach.mutable_launch();
  // Launchers on two hosts may well choose one id.
  out.set_id(collectives::Printable(
      launch->on_one_host()
          ? absl::StrCat(launch->id, "@", environment.host_name())
          : launch->id,
      cluster::kMaxJobNameBytes - 8));
  out.set_size(launch->size);
  out.set_rank(launch->rank);
  out.set_on_one_host(launch->on_one_host());
  // A process that names a device may name several.
  out.set_one_replica_each(attach.device().empty());
}

}  // namespace

absl::StatusOr<v1::Attach> MakeAttach(const ConnectOptions& options,
                                      const cluster::Environment& environment) {
  const std::string job =
      options.job.empty() ? environment.Get("MUSTER_JOB") : options.job;
  MUSTER_RETURN_IF_ERROR(cluster::ValidateName("job", job));
  MUSTER_RETURN_IF_ERROR(cluster::ValidateName("member", options.name));
  if (options.size == 0 || options.min_size == 0)
    return collectives::Invalid("A job's size and min_size must be positive.");
  const cluster::Terms terms = {options.size.value_or(0),
                                options.min_size.value_or(0), options.rank};
  MUSTER_RETURN_IF_ERROR(cluster::Validate(terms));

  v1::Attach attach;
  attach.set_device(collectives::Printable(
      options.device.empty() ? environment.Get("MUSTER_DEVICE")
                             : options.device,
      collectives::kMaxNameBytes));
  attach.set_label(
      collectives::Printable(options.label, collectives::kMaxNameBytes));
  attach.set_job(job);
  attach.set_name(options.name);
  attach.set_size(terms.size);
  attach.set_min_size(terms.min_size);
  if (terms.rank) attach.set_rank(*terms.rank);
  DescribeLaunch(environment, attach);
  return attach;
}

}  // namespace muster::client
