// `muster all-gather` and `muster all-reduce`: one call, from file to file.

#include <csignal>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/console.h"
#include "client/cli/files/joint_output.h"
#include "client/cli/files/progress_bar.h"
#include "client/cli/npy/npy.h"
#include "client/os/timeout.h"
#include "muster/group.h"

namespace muster::cli {
namespace {

using StartCall =
    absl::FunctionRef<Future<Tensor>(Group&, const TensorView&, Hint)>;

std::string WithRank(const std::string& path, const Group& group) {
  return absl::StrReplaceAll(path, {{"{rank}", absl::StrCat(group.rank())}});
}

// A replica with a bad flag or file still connects and takes its turn. That way
// the others learn the reason, and do not wait for it.
int RunCall(absl::string_view title, const FileFlags& flags, absl::Status usage,
            StartCall start) {
  ConnectOptions options = {.address = flags.address, .device = flags.device};
  if (!flags.timeout.empty()) {
    const absl::StatusOr<absl::Duration> timeout =
        client::ParseTimeout(flags.timeout, "--timeout");
    if (timeout.ok()) options.timeout = *timeout;
    usage.Update(timeout.status());
  }
  const absl::StatusOr<Hint> hint = ParseHint(flags.hint);
  if (!hint.ok()) usage.Update(BadFlag("--hint", hint.status()));
  // Said now, since connecting may take long.
  if (!usage.ok()) Say(usage.message());

  absl::StatusOr<Group> group = Group::Connect(options);
  if (!group.ok()) {
    const bool mistaken =
        !usage.ok() || absl::IsInvalidArgument(group.status());
    return Fail(group.status(), mistaken ? kBadUsage : kFailure);
  }
  const CallOptions turn = {.name = flags.name, .key = flags.key};
  if (!usage.ok()) {
    group->Refuse(usage, turn, CallSite()).IgnoreError();
    return kBadUsage;
  }

  const std::string output = WithRank(flags.output, *group);
  const absl::Status writable = client::CheckWritable(output);
  const absl::StatusOr<TensorView> input =
      writable.ok() ? client::ReadNpy(WithRank(flags.input, *group)) : writable;
  if (!input.ok()) {
    Say(input.status().message());
    group->Refuse(input.status(), turn, CallSite()).IgnoreError();
    return kFailure;
  }

  // No call ends before every replica has read its input, so writing over one
  // is safe.
  const Future<Tensor> call = start(*group, *input, *hint);
  AwaitWithProgress(call, title);
  const absl::StatusOr<Tensor> result = call.Get();
  if (!result.ok()) return Fail(result.status());
  // Past `ulimit -f`, a write then fails with an error that all can be told.
  std::signal(SIGXFSZ, SIG_IGN);
  // Only commands vote. A program in the group would not take part in more.
  const absl::Status written =
      WriteNpyJointly(*group, call.voters(), output, *result);
  return written.ok() ? 0 : Fail(written);
}

}  // namespace

int AllGather(const GatherFlags& flags) {
  return RunCall("all-gather", flags.file, absl::OkStatus(),
                 [&](Group& group, const TensorView& input, Hint hint) {
                   return group.AllGatherAsync(input,
                                               {.axis = flags.axis,
                                                .name = flags.file.name,
                                                .key = flags.file.key,
                                                .hint = hint,
                                                .padded = flags.padded,
                                                .strict = flags.strict,
                                                .vote = true},
                                               CallSite());
                 });
}

int AllReduce(const ReduceFlags& flags) {
  const absl::StatusOr<ReduceOp> op = ParseReduceOp(flags.op);
  return RunCall("all-reduce", flags.file,
                 op.ok() ? absl::OkStatus() : BadFlag("--op", op.status()),
                 [&](Group& group, const TensorView& input, Hint hint) {
                   return group.AllReduceAsync(input,
                                               {.op = *op,
                                                .name = flags.file.name,
                                                .key = flags.file.key,
                                                .hint = hint,
                                                .vote = true},
                                               CallSite());
                 });
}

}  // namespace muster::cli
