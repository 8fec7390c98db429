// The size of the job that a process is in, as any launcher's variables show
// it, including those of launchers whose jobs muster cannot join. It keeps each
// process of such a job from quietly working in a group of its own. Pure
// functions.

#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "cluster/discovery/discovery.h"
#include "cluster/spec/environment.h"

namespace muster::cluster {

struct JobSize {
  // The job has at least this many processes.
  int processes = 1;
  // "PMI_SIZE says that this process is one of 8".
  std::string evidence;
};

// The largest job that any variable shows, if it has more than one process.
std::optional<JobSize> FindAnyJob(const Environment& environment);

// The same, but only a job that is larger than the innermost known launcher's,
// and is not that of a known launcher round it.
std::optional<JobSize> FindUnknownJob(const Environment& environment);

// FAILED_PRECONDITION if there is such a job, unless somebody has listed the
// workers, whose devices may be enough for it.
absl::Status CheckNoUnknownJob(const Environment& environment,
                               const Discovery& found);

}  // namespace muster::cluster
