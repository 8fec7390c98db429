#include "cluster/host/process_state.h"

#include <filesystem>
#include <string>
#include <system_error>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "cluster/host/small_file.h"

namespace muster::cluster {

ProcessState StateOfProcess(pid_t pid) {
  const std::string stat =
      ReadSmallFile(absl::StrCat("/proc/", pid, "/stat"), "process's state")
          .value_or("");
  // "PID (NAME) STATE PARENT ...", where the name may hold anything.
  const std::vector<std::string> fields =
      absl::StrSplit(stat.substr(stat.rfind(')') + 1), ' ', absl::SkipEmpty());
  pid_t parent = 0;
  if (fields.size() < 2 || !absl::SimpleAtoi(fields[1], &parent)) return {};
  return {.parent = parent, .stopped = fields[0] == "T"};
}

std::vector<int> NumbersIn(const char* folder) {
  std::vector<int> numbers;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end;
       entry != end; entry.increment(error)) {
    if (int number = 0;
        absl::SimpleAtoi(entry->path().filename().string(), &number)) {
      numbers.push_back(number);
    }
  }
  return numbers;
}

}  // namespace muster::cluster
