// Numbers that are easy to confuse, as types of their own.
//
// Within one group, a plain `rank` counts that group's members, a `worker` its
// workers, and a `local` those of its members that are on this worker.

#pragma once

namespace muster::collectives {

// A worker's place in the cluster, by which links know it.
enum class WorkerId : int {};
// A replica's rank in the group that it has connected to.
enum class WorldRank : int {};

constexpr int ToInt(WorkerId id) { return static_cast<int>(id); }
constexpr int ToInt(WorldRank rank) { return static_cast<int>(rank); }

}  // namespace muster::collectives
