#include "cluster/host/ancestor.h"

#include <unistd.h>

#include <algorithm>
#include <iterator>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "cluster/host/process_state.h"
#include "cluster/host/small_file.h"

namespace muster::cluster {

std::string Ancestor::ValueOf(absl::string_view flag) const {
  const auto found = std::find(command.begin(), command.end(), flag);
  return std::distance(found, command.end()) < 2 ? "" : *std::next(found);
}

Ancestor FindAncestor(absl::string_view program) {
  for (pid_t pid = getppid(); pid > 0; pid = StateOfProcess(pid).parent) {
    const std::string words =
        ReadSmallFile(absl::StrCat("/proc/", pid, "/cmdline"), "command line")
            .value_or("");
    Ancestor ancestor = {pid, absl::StrSplit(words, '\0')};
    for (const std::string& word : ancestor.command) {
      if (absl::EndsWith(word, program)) return ancestor;
    }
  }
  return {};
}

}  // namespace muster::cluster
