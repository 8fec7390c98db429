// The subcommands of `muster`. Each takes its flags as they were typed, prints
// its own errors, and returns the process's exit status.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cluster/discovery/discovery.h"

namespace muster::cli {

inline constexpr int kFailure = 1;
inline constexpr int kBadUsage = 2;

struct RunFlags {
  std::optional<int> workers;
  std::string devices;
  cluster::ClusterFlags cluster;
  std::string listen;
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

struct StatusFlags : cluster::ClusterFlags {
  std::string address;
  bool local = false;
  bool json = false;
  bool watch = false;
  bool stacks = false;
};

int ShowStatus(const StatusFlags& flags);

struct TraceFlags {
  StatusFlags daemons;
  // Empty for stdout.
  std::string output;
};

int Trace(const TraceFlags& flags);

struct ExplainFlags {
  std::string dir;
  bool json = false;
};

int Explain(const ExplainFlags& flags);

struct ResolveFlags : cluster::ClusterFlags {
  bool json = false;
};

int Resolve(const ResolveFlags& flags);

int Doctor(const cluster::ClusterFlags& flags);

// How long an authority lasts, and so any certificate at most.
inline constexpr int kAuthorityDays = 3650;

struct CertsFlags {
  std::string dir;
  std::vector<std::string> names;
  int days = 365;
};

int MakeCertificates(const CertsFlags& flags);

}  // namespace muster::cli
