#include "cluster/file/job_table.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "collectives/base/status_macros.h"

namespace muster::cluster {
namespace {

using Kind = Node::Kind;

// In rank order.
constexpr absl::string_view kJobs[] = {"chief", "master", "worker", "ps",
                                       "evaluator"};
constexpr absl::string_view kTaskKeys[] = {"type", "index", "trial", "cloud"};
constexpr char kResolver[] = "resolver";

// Any task that the file lists, in the group or not.
struct Entry {
  Task task;
  Address address;
  Location where;
};

std::string Describe(const Entry& entry) {
  return absl::StrCat(
      entry.task.job == kResolver ? "the resolver" : entry.task.ToString(),
      " (", entry.address.ToString(), ")");
}

absl::Status SpaceAfterColon(const Node& pair) {
  return pair.where.Error("YAML reads ",
                          Quoted(absl::StrCat(pair.key, ": ", pair.text)),
                          " as a key and a value; remove the space: ",
                          Quoted(absl::StrCat(pair.key, ":", pair.text)));
}

bool IsHostAndPort(const Node& pair) {
  int number = 0;
  return absl::SimpleAtoi(pair.text, &number) &&
         !absl::SimpleAtoi(pair.key, &number);
}

absl::Status AddEntry(const Task& task, const Node& node,
                      std::vector<Entry>& entries) {
  if (node.kind == Kind::kMap && node.children.size() == 1 &&
      IsHostAndPort(node.children[0])) {
    return SpaceAfterColon(node.children[0]);
  }
  if (node.kind != Kind::kScalar) {
    return node.where.Error("expected host:port for ", task.ToString(),
                            " but found ", node.Describe());
  }
  const absl::StatusOr<Address> address = Address::Parse(node.text);
  if (!address.ok()) return node.where.Prefix(address.status());
  if (address->IsWildcard()) {
    return node.where.Error(
        "address ", Quoted(node.text),
        " is a wildcard, which peers cannot dial; name the host");
  }
  entries.push_back({task, *address, node.where});
  return absl::OkStatus();
}

// A job's addresses by index, from a list, an index map or a single address.
absl::StatusOr<std::map<int, const Node*>> IndexTasks(const Node& job) {
  std::map<int, const Node*> tasks;
  if (job.kind == Kind::kScalar) tasks[0] = &job;
  for (const Node& child : job.children) {
    auto index = static_cast<int>(tasks.size());
    if (job.kind == Kind::kMap &&
        (!absl::SimpleAtoi(child.key, &index) || index < 0)) {
      if (IsHostAndPort(child)) return SpaceAfterColon(child);
      return child.where.Error(Quoted(child.key), " is not a task index; give ",
                               job.key,
                               " a list of addresses, or number them from 0");
    }
    if (!tasks.emplace(index, &child).second) {
      return child.where.Error(job.key, ":", index,
                               " is listed twice; keep one of them");
    }
  }
  return tasks;
}

absl::Status AddJob(const Node& job, std::vector<Entry>& entries) {
  MUSTER_ASSIGN_OR_RETURN(const auto tasks, IndexTasks(job));
  Task task{.job = job.key};
  for (const auto& [index, node] : tasks) {
    // TensorFlow lists the jobs outside the group sparsely at times.
    if (index != task.index && task.InGroup()) {
      return job.where.Error(
          task.ToString(), " is missing; number the tasks from 0 without gaps");
    }
    task.index = index;
    MUSTER_RETURN_IF_ERROR(AddEntry(task, *node, entries));
    if (task.InGroup()) ++task.index;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Entry>> ReadEntries(const Node& root) {
  const Node* cluster = root.Find("cluster");
  if (cluster == nullptr) {
    return Location{root.where.origin}.Error(
        "has no \"cluster\" key; list the workers, as in cluster: {worker: "
        "[node-a:7070]}");
  }
  absl::Status status = cluster->CheckKeys("job", kJobs);
  // Taken for an absent key, it would leave a chief in a group of one.
  for (const Node& job : cluster->children) {
    if (job.key == "worker" && job.kind == Kind::kNull) {
      status.Update(job.where.Error(
          "job worker has no addresses; list them or remove it"));
    }
  }
  std::vector<Entry> entries;
  for (const absl::string_view name : kJobs) {
    if (const Node* job = cluster->Find(name))
      status.Update(AddJob(*job, entries));
  }
  if (!status.ok()) return status;

  const auto size =
      std::count_if(entries.begin(), entries.end(),
                    [](const Entry& entry) { return entry.task.InGroup(); });
  if (size < 1 || size > kMaxWorkers) {
    return cluster->where.Error("the cluster lists ", size,
                                " workers; list 1 to ", kMaxWorkers,
                                " under chief and worker");
  }
  if (size > 1 && entries[1].task.job != "worker") {
    return entries[1].where.Error(
        Describe(entries[0]), " and ", Describe(entries[1]),
        " would both be the chief; list one of them under worker");
  }
  if (const Node* resolver = root.Find(kResolver)) {
    MUSTER_RETURN_IF_ERROR(AddEntry({kResolver}, *resolver, entries));
  }
  return entries;
}

// Equal for addresses that are sure to reach the same listener.
std::pair<std::string, int> Listener(const Address& address) {
  const absl::string_view host =
      absl::StripPrefix(absl::StripSuffix(address.host, "."), "::ffff:");
  const bool is_localhost = host == "127.0.0.1" || host == "::1";
  return {is_localhost ? "localhost" : std::string(host), address.port};
}

absl::Status CheckAddresses(const std::vector<Entry>& entries) {
  std::map<std::pair<std::string, int>, const Entry*> owners;
  for (const Entry& entry : entries) {
    const auto [owner, added] = owners.emplace(Listener(entry.address), &entry);
    if (!added) {
      return entry.where.Error(
          Describe(*owner->second), " and ", Describe(entry),
          " have the same address; give each its own host or port");
    }
    const Entry& first = entries.front();
    const bool is_dialled = entry.task.InGroup() || entry.task.job == kResolver;
    if (is_dialled &&
        entry.address.IsLoopback() != first.address.IsLoopback()) {
      const Entry& local = first.address.IsLoopback() ? first : entry;
      const Entry& remote = first.address.IsLoopback() ? entry : first;
      return local.where.Error(
          Describe(local), " is on loopback, where ", Describe(remote),
          " cannot reach it; use addresses that every host can dial");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Task> ReadTask(const Node& node, const ClusterSpec& spec) {
  if (node.kind == Kind::kScalar) {
    absl::StatusOr<Task> task = Task::Parse(node.text);
    if (!task.ok()) return node.where.Prefix(task.status());
    return task;
  }
  const Node* type = node.Find("type");
  if (type == nullptr || type->kind != Kind::kScalar) {
    return node.where.Error(
        "the task needs a type, as in {type: worker, index: 0}");
  }
  Task task{.job = absl::AsciiStrToLower(type->text)};
  if (const Node* index = node.Find("index")) {
    if (!absl::SimpleAtoi(index->WholeNumber(), &task.index)) {
      return index->where.Error("the task's index must be a whole number, not ",
                                index->Describe());
    }
  } else if (spec.IndexOf({task.job, 1}).ok()) {
    return node.where.Error(
        "the task needs an index, since there are several workers");
  }
  return task;
}

absl::Status CheckTask(const Task& task, const ClusterSpec& spec,
                       const std::vector<Entry>& entries) {
  if (task.InGroup()) return spec.IndexOf(task).status();
  const Entry* last_of_job = nullptr;
  for (const Entry& entry : entries) {
    if (entry.task == task) return absl::OkStatus();
    if (entry.task.job == task.job) last_of_job = &entry;
  }
  if (last_of_job != nullptr || task.index < 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "task ", Quoted(task.ToString()),
        " is not in the cluster; indices start at 0",
        last_of_job ? absl::StrCat(" and end at ", last_of_job->task.index)
                    : ""));
  }
  // A job outside the group need not be listed.
  if (std::find(std::begin(kJobs), std::end(kJobs), task.job) ==
      std::end(kJobs)) {
    return absl::InvalidArgumentError(
        UnknownWord("task type", task.job, kJobs));
  }
  return absl::OkStatus();
}

// True also for a task that is faulty.
bool NamesTask(const Node& root) {
  const Node* task = root.Find("task");
  return task != nullptr &&
         (!task->CheckKeys("key", kTaskKeys).ok() ||
          task->Find("type") != nullptr || task->Find("index") != nullptr);
}

}  // namespace

bool HasJobTable(const Node& root) {
  const Node* cluster = root.Find("cluster");
  const bool has_jobs = cluster != nullptr && (cluster->kind != Kind::kMap ||
                                               !cluster->children.empty());
  return has_jobs || root.Find("sparseCluster") != nullptr ||
         root.Find(kResolver) != nullptr || NamesTask(root);
}

absl::StatusOr<ClusterSpec> ReadJobTable(const Node& root) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<Entry> entries, ReadEntries(root));
  MUSTER_RETURN_IF_ERROR(CheckAddresses(entries));

  ClusterSpec spec;
  for (const Entry& entry : entries) {
    if (entry.task.InGroup())
      spec.workers.push_back({entry.task, entry.address});
    if (entry.task.job == kResolver) spec.resolver = entry.address;
  }

  const Node* node = root.Find("task");
  if (!NamesTask(root)) return spec;
  if (node->kind != Kind::kScalar) {
    MUSTER_RETURN_IF_ERROR(node->CheckKeys("key", kTaskKeys));
  }
  MUSTER_ASSIGN_OR_RETURN(const Task task, ReadTask(*node, spec));
  if (const absl::Status status = CheckTask(task, spec, entries);
      !status.ok()) {
    return node->where.Prefix(status);
  }
  spec.task = task;
  return spec;
}

}  // namespace muster::cluster
