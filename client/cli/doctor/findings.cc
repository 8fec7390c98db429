#include "client/cli/doctor/findings.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/console.h"
#include "collectives/base/text.h"

namespace muster::cli {

void Findings::Pass(absl::string_view topic, absl::string_view text) {
  Show("ok", topic, text, "");
}

void Findings::Warn(absl::string_view topic, absl::string_view text,
                    absl::string_view mend) {
  if (Show("warn", topic, text, mend)) ++warnings_;
}

void Findings::Fail(absl::string_view topic, absl::string_view text,
                    absl::string_view mend) {
  if (Show("FAIL", topic, text, mend)) ++failures_;
}

int Findings::Finish() {
  const absl::Status printed = Print(
      absl::StrCat(failures_, failures_ == 1 ? " failure, " : " failures, ",
                   warnings_, warnings_ == 1 ? " warning.\n" : " warnings.\n"));
  if (!printed.ok()) return cli::Fail(printed);
  return failures_ == 0 ? 0 : kFailure;
}

bool Findings::Show(const char* verdict, absl::string_view topic,
                    absl::string_view text, absl::string_view mend) {
  constexpr size_t kMostBytes = 2048;
  std::string lines = absl::StrFormat("%-5s %-9s %s\n", verdict, topic,
                                      collectives::Printable(text, kMostBytes));
  if (!mend.empty()) {
    absl::StrAppendFormat(&lines, "%16s%s\n", "",
                          collectives::Printable(mend, kMostBytes));
  }
  if (!shown_.insert(lines).second) return false;
  // Finish meets the same error.
  Print(lines).IgnoreError();
  return true;
}

}  // namespace muster::cli
