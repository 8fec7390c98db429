// The subcommands of `muster`. Each takes its flags as they were typed, prints
// its own errors, and returns the process's exit status.

#ifndef MUSTER_CLIENT_CLI_COMMANDS_H_
#define MUSTER_CLIENT_CLI_COMMANDS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace muster::cli {

inline constexpr int kFailure = 1;
inline constexpr int kBadUsage = 2;

struct RunFlags {
  int workers = 1;
  std::string devices;
  std::string cluster;
  std::string task;
  std::string listen;
  bool insecure = false;
  bool keep_going = false;
  int max_restarts = 0;
  // Whether lines on stdout start with their rank, as those on stderr do.
  bool prefix = true;
  std::vector<std::string> command;
};

// It forks, so the process must not have started a thread.
int Run(const RunFlags& flags);

// What all-gather and all-reduce share.
struct FileFlags {
  std::string input;
  std::string output;
  std::string hint = "auto";
  std::string name;
  std::optional<int64_t> key;
  std::string timeout;
  std::string address;
  std::string device;
};

struct GatherFlags {
  FileFlags file;
  int axis = 0;
  bool padded = false;
  bool strict = false;
};

struct ReduceFlags {
  FileFlags file;
  std::string op = "sum";
};

int AllGather(const GatherFlags& flags);
int AllReduce(const ReduceFlags& flags);

struct BenchFlags {
  std::optional<int> workers;
  std::string devices;
  std::string collective = "all-reduce";
  std::string sizes = "8,64KiB,1MiB,16MiB,128MiB";
  std::string dtype = "float32";
  std::string op = "sum";
  std::string hint = "auto";
  std::string memory = "plain";
  std::optional<int> iterations;
  bool json = false;
};

// It may call Run.
int Bench(const BenchFlags& flags);

struct StatusFlags {
  std::string cluster;
  std::string address;
  bool json = false;
  bool watch = false;
};

int ShowStatus(const StatusFlags& flags);

}  // namespace muster::cli

#endif  // MUSTER_CLIENT_CLI_COMMANDS_H_
