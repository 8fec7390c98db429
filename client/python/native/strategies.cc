// Strategies, their variables and their input.
//
// The functions that Python passes in catch their own exceptions, and return
// what muster._errors.describe makes of them.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "client/python/native/arguments.h"
#include "client/python/native/bindings.h"
#include "client/python/native/status.h"
#include "client/python/native/tensors.h"
#include "muster/device_scope.h"
#include "muster/input.h"
#include "muster/strategy.h"
#include "muster/variable.h"

namespace muster::python {
namespace {

using Names = std::vector<std::string>;

// Closing it while another thread runs it only lets go of it.
struct StrategyHandle {
  std::shared_ptr<Strategy> Get() const {
    if (strategy == nullptr)
      Check(absl::FailedPreconditionError("The strategy has been closed."));
    return strategy;
  }

  std::shared_ptr<Strategy> strategy;
};

// Python keeps the scopes, outermost first, since it may leave them in any
// order.
template <typename Work>
auto InScopes(absl::Span<const std::string> scopes, Work work) {
  if (scopes.empty()) return work();
  const DeviceScope scope(scopes.front());
  return InScopes(scopes.subspan(1), work);
}

StrategyHandle CreateStrategy(const std::string& arrangement,
                              const Names& devices, const std::string& address,
                              nb::handle timeout) {
  const StrategyOptions options = {ValueOf(ParseArrangement(arrangement)),
                                   devices, address,
                                   ValueOf(TimeoutFrom(timeout))};
  return {std::make_shared<Strategy>(
      ValueOf(WithoutGil([&] { return Strategy::Create(options); })))};
}

// function(local_rank, group)
void RunReplicas(const StrategyHandle& handle, nb::handle function,
                 nb::handle on_signal) {
  const auto on_replica = [function](ReplicaContext& replica) {
    absl::Status status;
    WithGil([&] {
      const nb::object group =
          nb::cast(GroupHandle{{std::shared_ptr<void>(), &replica.group()}});
      const absl::Cleanup take_back = [&] {
        nb::cast<GroupHandle&>(group).group = nullptr;
      };
      status = StatusFrom(function(replica.local_rank(), group));
    });
    return status;
  };
  Check(WithoutGil(
      [&, strategy = handle.Get(), site = CallersSite()] {
        return strategy->Run(on_replica, site);
      },
      on_signal));
}

// merge(each local replica's slot)
void MergeCall(nb::handle merge, nb::handle slot) {
  ReplicaContext* const replica = ReplicaContext::Current();
  if (replica == nullptr)
    Check(absl::FailedPreconditionError(
        "merge_call needs replica context, on the replica's own thread."));
  const auto merge_slots = [merge](const PerReplica<nb::handle>& slots) {
    absl::Status status;
    WithGil([&] {
      status = StatusFrom(
          merge(std::vector(slots.local().begin(), slots.local().end())));
    });
    return status;
  };
  Check(WithoutGil([&, site = CallersSite()] {
    return replica->MergeCall(merge_slots, slot, site);
  }));
}

// The result, and the sizes of a gather.
nb::tuple Combine(const StrategyHandle& handle, bool gathers,
                  const nb::list& values, nb::handle out,
                  const nb::dict& options) {
  const Arguments first(
      values.size() == 0 ? nb::object(values) : nb::object(values[0]), out,
      options);
  const PerReplica<Tree> inputs(
      static_cast<int>(values.size()), [&](int local) {
        return local > 0 && first.problem.ok() ? TreeFrom(values[local])
                                               : first.input;
      });
  std::vector<int64_t> sizes;
  const Tree result = ValueOf(WithoutGil([&, strategy = handle.Get()] {
    return gathers
               ? strategy->Gather(inputs, first.ForGather(&sizes), first.site)
               : strategy->Reduce(inputs, first.ForReduce(), first.site);
  }));
  return nb::make_tuple(ToPython(result), sizes);
}

nb::dict DescribeStrategy(const StrategyHandle& handle) {
  const std::shared_ptr<Strategy> strategy = handle.Get();
  const ClusterResolver& resolver = strategy->cluster_resolver();
  const InputContext& input = strategy->input_context();
  nb::dict facts;
  facts["local_ranks"] = strategy->local_ranks();
  facts["local_devices"] = strategy->local_devices();
  facts["resolver"] = nb::make_tuple(
      resolver.spec, resolver.task_type, resolver.task_index, resolver.master,
      resolver.num_accelerators, resolver.is_chief);
  facts["input"] = nb::make_tuple(input.pipeline_id, input.num_pipelines,
                                  input.num_replicas);
  return facts;
}

void BindVariables(nb::module_& module) {
  const auto update =
      [](absl::Status (Variable::*method)(const TensorView&, CallSite)) {
        return [method](Variable& variable, const Array& value) {
          Check(WithoutGil([&, site = CallersSite()] {
            return (variable.*method)(value.view, site);
          }));
        };
      };
  nb::class_<Variable>(module, "Variable")
      .def_static(
          "create",
          [](const StrategyHandle& handle, const Array& initial,
             const std::string& name, int synchronization, int aggregation,
             std::optional<bool> trainable) {
            const VariableOptions options = {
                name, static_cast<Synchronization>(synchronization),
                static_cast<Aggregation>(aggregation), trainable};
            return ValueOf(WithoutGil([&, strategy = handle.Get(),
                                       site = CallersSite()] {
              return Variable::Create(*strategy, initial.view, options, site);
            }));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
          nb::arg().none())
      .def_prop_ro("name", &Variable::name)
      .def_prop_ro("trainable", &Variable::trainable)
      .def_prop_ro("devices", &Variable::devices)
      .def_prop_ro("dtype",
                   [](const Variable& variable) {
                     return std::string(NameOf(variable.dtype()));
                   })
      .def_prop_ro("shape",
                   [](const Variable& variable) {
                     return std::vector(variable.shape().begin(),
                                        variable.shape().end());
                   })
      .def("read",
           [](const Variable& variable, const Names& scopes) {
             return Array{ValueOf(WithoutGil([&, site = CallersSite()] {
                            return InScopes(
                                scopes, [&] { return variable.Read(site); });
                          })),
                          /*writable=*/false};
           })
      .def("save",
           [](const Variable& variable) {
             return Array{ValueOf(WithoutGil([&, site = CallersSite()] {
                            return variable.Save(site);
                          })),
                          /*writable=*/false};
           })
      .def("assign", update(&Variable::Assign))
      .def("assign_add", update(&Variable::AssignAdd))
      .def("assign_sub", update(&Variable::AssignSub));
}

// fetch(index) gives a list of tensors, None at the end, or a tuple for an
// error.
Dataset DatasetFrom(nb::handle fetch) {
  return [fetch, kept = Keep(fetch)](int64_t index) {
    absl::StatusOr<std::optional<Batch>> batch = std::nullopt;
    WithGil([&] {
      const nb::object fetched = fetch(index);
      if (nb::isinstance<nb::tuple>(fetched)) {
        batch = StatusFrom(fetched);
      } else if (!fetched.is_none()) {
        batch = Batch();
        for (const nb::handle tensor : fetched)
          (*batch)->push_back(nb::cast<const Array&>(tensor).view);
      }
    });
    return batch;
  };
}

// Each local replica's list of tensors, or None at the end.
nb::object NextBatches(Iterator& iterator) {
  const std::optional<PerReplica<Batch>> batches = ValueOf(
      WithoutGil([&, site = CallersSite()] { return iterator.Next(site); }));
  if (!batches) return nb::none();
  std::vector<std::vector<Array>> lists;
  for (const Batch& batch : batches->local()) {
    std::vector<Array>& list = lists.emplace_back();
    for (const TensorView& tensor : batch)
      list.push_back({tensor, /*writable=*/false});
  }
  return nb::cast(lists);
}

}  // namespace

void BindStrategies(nb::module_& module) {
  nb::class_<StrategyHandle>(module, "Strategy")
      .def_static("create", CreateStrategy, nb::arg(), nb::arg(), nb::arg(),
                  nb::arg().none())
      .def("describe", DescribeStrategy)
      .def("run", RunReplicas)
      .def("combine", Combine, nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg())
      .def("canonical_device",
           [](const StrategyHandle& handle, const std::string& device,
              const Names& scopes) {
             return ValueOf(InScopes(scopes, [&] {
               return handle.Get()->CanonicalDevice(device);
             }));
           })
      .def("close", [](StrategyHandle& handle) {
        std::shared_ptr<Strategy> strategy = std::move(handle.strategy);
        Release([&] { strategy.reset(); });
      });
  module.def("merge_call", MergeCall);
  module.def("per_replica_batch_size", [](int replicas, int64_t global_size) {
    return ValueOf(InputContext{.num_replicas = replicas}.PerReplicaBatchSize(
        global_size));
  });
  BindVariables(module);
  nb::class_<Iterator>(module, "Iterator")
      .def_static(
          "create",
          [](const StrategyHandle& handle, nb::handle fetch, bool sharded) {
            return (sharded ? Iterator::Sharded : Iterator::PerPipeline)(
                *handle.Get(), DatasetFrom(fetch));
          })
      .def("next", NextBatches);
}

}  // namespace muster::python
