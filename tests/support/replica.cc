#include "tests/support/replica.h"

#include <csignal>
#include <optional>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "gtest/gtest.h"

namespace muster::test {

Replica::Replica(const ConnectOptions& options,
                 std::vector<std::string> environment)
    : Process({MUSTER_TEST_REPLICA, options.address, options.device},
              std::move(environment)) {
  Tell("connect", options.shared_memory ? 1 : 0,
       options.timeout.value_or(absl::ZeroDuration()));
}

Replica::~Replica() {
  if (reaped()) return;
  CloseInput();
  // The leak checker stops the threads of a process that exits, and waits for
  // ever if a SIGCONT gets in between.
  EXPECT_EQ(End(IsFrozen(pid()) ? SIGCONT : 0), "exit 0");
}

void Replica::Tell(absl::string_view command, int64_t number,
                   absl::Duration timeout) {
  WriteLine(absl::StrCat(command, " ", number, " ",
                         absl::ToInt64Milliseconds(timeout)));
}

absl::StatusOr<int64_t> Replica::Answer() {
  const std::optional<std::string> line = ReadLine();
  if (!line) return absl::UnknownError("The replica gave no answer.");
  std::vector<std::string> fields = absl::StrSplit(*line, '\t');
  for (std::string& field : fields) absl::CUnescape(field, &field);
  const auto code = static_cast<absl::StatusCode>(std::stoi(fields.at(0)));
  if (code == absl::StatusCode::kOk) return std::stoll(fields.at(1));
  absl::Status status(code, fields.at(1));
  for (size_t i = 2; i < fields.size(); i += 2) {
    status.SetPayload(fields[i], absl::Cord(fields.at(i + 1)));
  }
  return status;
}

void Replica::Kill() { EXPECT_EQ(End(SIGKILL), "signal 9"); }

}  // namespace muster::test
