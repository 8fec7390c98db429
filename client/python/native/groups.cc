// Groups, and the ways to get one.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "client/launch/host_daemon.h"
#include "client/os/timeout.h"
#include "client/python/native/bindings.h"
#include "client/python/native/call.h"
#include "client/python/native/status.h"
#include "client/python/native/tensors.h"
#include "cluster/spec/environment.h"
#include "muster/gradients.h"
#include "muster/local_cluster.h"

namespace muster::python {
namespace {

template <typename Make>
GroupHandle MakeGroup(Make make) {
  return {std::make_shared<Group>(ValueOf(WithoutGil(make)))};
}

GroupHandle Connect(const std::string& address, const std::string& device,
                    nb::handle timeout, bool shared_memory,
                    const std::string& token, const std::string& tls_dir,
                    const std::string& label, const std::string& job,
                    std::optional<int> size, std::optional<int> rank,
                    std::optional<int> min_size, const std::string& name) {
  const ConnectOptions options = {
      address,       device,   ValueOf(TimeoutFrom(timeout)),
      shared_memory, token,    tls_dir,
      label,         job,      size,
      rank,          min_size, name};
  return MakeGroup([&] { return Group::Connect(options); });
}

// The address and the device, for a job that `variables` describe.
std::pair<std::string, std::string> JoinDaemon(
    const std::map<std::string, std::string>& variables, bool is_extra,
    nb::handle timeout) {
  const absl::Duration patience =
      ValueOf(client::TimeoutOrDefault(ValueOf(TimeoutFrom(timeout))));
  const client::HostDaemon daemon = ValueOf(WithoutGil(
      [&] { return client::JoinGivenJob(variables, is_extra, patience); }));
  return {daemon.address, daemon.device};
}

// In seconds, if MUSTER_TIMEOUT is set.
std::optional<double> TimeoutOfEnvironment() {
  if (cluster::GetVariable("MUSTER_TIMEOUT").empty()) return std::nullopt;
  return absl::ToDoubleSeconds(ValueOf(client::DefaultTimeout()));
}

absl::StatusOr<Tree> GradientOf(Group& group, const std::string& collective,
                                const Arguments& arguments) {
  const CallOptions call = arguments.ForCall();
  const CallSite site = arguments.site;
  const Tree& upstream = arguments.input;
  const int axis = arguments.axis.value_or(0);
  if (!arguments.problem.ok())
    return group.Refuse(arguments.problem, call, site);
  if (collective == "all_gather")
    return AllGatherGradient(group, upstream, axis, arguments.splits, call,
                             site);
  if (collective == "all_to_all")
    return AllToAllGradient(group, upstream, axis, arguments.splits, call,
                            site);
  if (collective == "all_reduce")
    return AllReduceGradient(group, upstream, arguments.op, call, site);
  if (collective == "broadcast")
    return BroadcastGradient(group, upstream, arguments.root, call, site);
  return ReduceScatterGradient(group, upstream, axis, arguments.op, call, site);
}

// Calls `method` with the group and without the GIL.
template <typename Method>
auto Ask(const GroupHandle& handle, Method method) {
  const std::shared_ptr<Group> group = handle.Get();
  return WithoutGil([&] { return std::invoke(method, *group); });
}

void BindCalls(nb::class_<GroupHandle>& group) {
  group
      .def(
          "start",
          [](const GroupHandle& handle, const std::string& collective,
             nb::handle input, nb::handle out, const nb::dict& options,
             bool waits) {
            const std::shared_ptr<Group> own = handle.Get();
            const std::optional<int> rank = collective == "broadcast"
                                                ? std::optional(own->rank())
                                                : std::nullopt;
            return Call(*own, collective, Arguments(input, out, options, rank),
                        waits);
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("gradient",
           [](const GroupHandle& handle, const std::string& collective,
              nb::handle upstream, const nb::dict& options) {
             const Arguments arguments(upstream, nb::none(), options);
             return ToPython(ValueOf(Ask(handle, [&](Group& own) {
               return GradientOf(own, collective, arguments);
             })));
           })
      .def(
          "commit",
          [](const GroupHandle& handle, const nb::dict& options) {
            const Arguments arguments(nb::list(), nb::none(), options);
            return ValueOf(Ask(handle, [&](Group& own) -> absl::StatusOr<bool> {
              if (!arguments.problem.ok())
                return own.Refuse(arguments.problem, arguments.ForCall(),
                                  arguments.site);
              return own.Commit(arguments.vote, arguments.ForCall(),
                                arguments.site);
            }));
          })
      .def("empty", [](const GroupHandle& handle,
                       const std::vector<int64_t>& shape, int dtype) {
        return Array{ValueOf(Ask(handle, [&](Group& own) {
          return own.Empty({shape.begin(), shape.end()},
                           static_cast<DType>(dtype));
        }))};
      });
}

void BindMembership(nb::class_<GroupHandle>& group) {
  group
      .def_prop_ro(
          "rank",
          [](const GroupHandle& handle) { return handle.Get()->rank(); })
      .def_prop_ro(
          "size",
          [](const GroupHandle& handle) { return handle.Get()->size(); })
      .def_prop_ro(
          "epoch",
          [](const GroupHandle& handle) { return handle.Get()->epoch(); })
      .def_prop_ro(
          "members",
          [](const GroupHandle& handle) { return handle.Get()->members(); })
      .def_prop_ro(
          "job", [](const GroupHandle& handle) { return handle.Get()->job(); })
      .def_prop_ro(
          "committed",
          [](const GroupHandle& handle) { return handle.Get()->committed(); })
      .def_prop_ro(
          "device",
          [](const GroupHandle& handle) { return handle.Get()->device(); })
      .def_prop_ro("gpu",
                   [](const GroupHandle& handle) {
                     const std::optional<Gpu> gpu = handle.Get()->gpu();
                     return gpu ? std::optional(gpu->index) : std::nullopt;
                   })
      .def(
          "subgroup",
          [](const GroupHandle& handle, const std::vector<int>& ranks,
             const std::string& name, nb::handle timeout,
             const std::string& label, bool keep_order) {
            const SubgroupOptions options = {
                name, ValueOf(TimeoutFrom(timeout)), label, keep_order};
            return MakeGroup([&, parent = handle.Get(), site = CallersSite()] {
              return parent->Subgroup(ranks, options, site);
            });
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def(
          "split",
          [](const GroupHandle& handle, std::optional<int64_t> color,
             int64_t key, nb::handle timeout, const std::string& label) {
            const SubgroupOptions options = {
                .timeout = ValueOf(TimeoutFrom(timeout)), .label = label};
            return MakeGroup([&, parent = handle.Get(), site = CallersSite()] {
              return parent->Split(color, key, options, site);
            });
          },
          nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg())
      .def(
          "assemble",
          [](const GroupHandle& handle, int64_t key, int size,
             nb::handle timeout) {
            const std::optional<absl::Duration> patience =
                ValueOf(TimeoutFrom(timeout));
            return MakeGroup([&, parent = handle.Get(), site = CallersSite()] {
              return parent->Assemble(key, size, patience, site);
            });
          },
          nb::arg(), nb::arg(), nb::arg().none())
      .def(
          "reform",
          [](const GroupHandle& handle, std::optional<int> min_size,
             nb::handle timeout,
             const std::vector<std::variant<int, std::string>>& exclude) {
            ReformOptions options = {min_size, ValueOf(TimeoutFrom(timeout))};
            for (const auto& member : exclude) {
              std::visit(
                  [&](const auto& each) { options.exclude.emplace_back(each); },
                  member);
            }
            return ValueOf(
                Ask(handle, [&](Group& own) { return own.Reform(options); }));
          },
          nb::arg().none(), nb::arg().none(), nb::arg())
      .def("count_joiners",
           [](const GroupHandle& handle) {
             return ValueOf(Ask(handle, &Group::CountJoiners));
           })
      .def("abort",
           [](const GroupHandle& handle, const std::string& reason) {
             Release([&, own = handle.Get()] { own->Abort(reason); });
           })
      .def("close", [](const GroupHandle& handle) {
        if (handle.group != nullptr)
          Release([own = handle.group] { own->Close(); });
      });
}

}  // namespace

std::shared_ptr<Group> GroupHandle::Get() const {
  if (group == nullptr)
    Check(absl::FailedPreconditionError(
        "A replica's group lasts only as long as its run."));
  return group;
}

void BindGroups(nb::module_& module) {
  nb::class_<GroupHandle> group(module, "Group");
  BindCalls(group);
  BindMembership(group);
  module.def("connect", Connect, nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg());
  module.def("timeout_of_environment", TimeoutOfEnvironment);
  module.def("is_launched", client::IsLaunched);
  module.def("join_daemon", JoinDaemon, nb::arg(), nb::arg(), nb::arg().none());

  nb::class_<LocalCluster>(module, "LocalCluster")
      .def_static("start",
                  [](const std::vector<std::string>& devices) {
                    return ValueOf(WithoutGil([&] {
                      return LocalCluster::Start(
                          {.devices = {}, .named_devices = devices});
                    }));
                  })
      .def_prop_ro("size", &LocalCluster::size)
      .def("options_for", [](const LocalCluster& cluster, int rank) {
        const ConnectOptions options = cluster.OptionsFor(rank);
        return std::map<std::string, std::string>{{"address", options.address},
                                                  {"device", options.device},
                                                  {"token", options.token}};
      });
}

}  // namespace muster::python
