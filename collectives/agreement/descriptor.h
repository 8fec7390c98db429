// What a replica says it is doing in one call. A plain value that comes from a
// client or a peer: trust none of it before Validate.

#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/base/site.h"
#include "collectives/tensor/shape.h"
#include "muster/collective.h"
#include "muster/dtype.h"
#include "muster/hint.h"

namespace muster::collectives {

// Stands for every rank, or every worker. As a Recv's root, it is any rank.
inline constexpr int kAll = -1;

// What moves a call's tensors. The values are those of muster.v1.Engine. The
// delegate is the replicas' own library, and the daemons only check its calls.
enum class EngineKind : uint8_t { kNone, kCpu, kNccl, kDelegate };

// As status, traces and metrics show it.
absl::string_view NameOf(EngineKind engine);

// What a collective makes of a descriptor. It ignores the other fields.
struct Traits {
  absl::string_view name;
  // Combines the inputs by `op`.
  bool reduces = false;
  // Joins the inputs along `axis`, on which they may differ in length.
  bool joins = false;
  // Cuts the inputs along `axis` by `splits`, into a part for each rank.
  bool cuts = false;
  // Only the root's input is read, or only the root gets a result.
  bool from_root = false;
  bool to_root = false;
  // Concerns the replica and the root alone, and matches by `tag`.
  bool point_to_point = false;
  // Compares the inputs by their `digests`, and takes none of their bytes.
  bool compares = false;
  // Reduces for each rank only the inputs up to its own.
  bool scans = false;

  bool has_axis() const { return joins || cuts; }
  bool has_root() const { return from_root || to_root || point_to_point; }
};

const Traits& TraitsOf(Collective collective);

using Specs = absl::InlinedVector<TensorSpec, 1>;

// An input whose dtype or shape gives way to those of the other replicas.
// muster.v1.FlexibleInput has the rules.
struct FlexibleInput {
  enum class Kind : uint8_t { kNumbers, kEmpty, kPlaceholder };

  int input = 0;
  Kind kind = Kind::kNumbers;
  int64_t least = 0;
  int64_t most = 0;

  bool operator==(const FlexibleInput&) const = default;
};

struct Descriptor {
  Collective collective = Collective::kUnspecified;
  Specs inputs;
  // The outputs that the replica brought, or none if it takes what comes.
  Specs outputs;
  int axis = 0;
  ReduceOp op = ReduceOp::kSum;
  Hint hint = Hint::kAuto;
  bool padded = false;
  bool strict = false;
  bool vote = false;
  std::string name;
  // The replica's own reason why the call cannot go ahead.
  absl::Status refusal;
  int root = 0;
  int64_t tag = 0;
  // Empty for even parts; else by rank, for all tensors or for one after
  // another.
  std::vector<int64_t> splits;
  std::optional<DType> compression;
  // Whatever else must be equal on all replicas, such as a map's keys.
  std::string structure;
  // The inputs have no bytes: they only describe what the replica expects.
  bool shape_only = false;
  // For each sparse tensor, the rows of its dense shape. These tensors come
  // last in `inputs`, each as its indices and then its values.
  std::vector<int64_t> dense_rows;
  // Whether the replica can supply a sparse tensor in dense form.
  bool can_densify = false;
  // Whether the tensors are on the replica's GPU. Replicas may differ in this.
  bool on_gpu = false;
  // Where the inputs lie in the replica's nest, if it has said.
  std::vector<std::string> paths;
  std::vector<FlexibleInput> flexible;
  // From a root or a sender to the replicas that have placeholders.
  std::string note;
  // Where a root's or a sender's nest has leaves that are no tensors.
  std::vector<std::string> constant_paths;
  // Without paths: whether the inputs are a list, even if there is only one.
  bool is_list = false;
  // Whether the delegate moves the tensors, and if so, whether the replica
  // launches the call without waiting for the roll call.
  bool check_only = false;
  bool launched_early = false;
  // Of an all-to-all: the length that it expects from each rank, if it says.
  std::vector<int64_t> receive_splits;
  Site site;
  // Whether the replica wants all to make the call at one site.
  bool same_site = false;
  std::vector<uint64_t> digests;  // By input.
  // Of a gather: whether `axis` is a new one.
  bool stack = false;
  // Of a scan: whether a rank's own input is left out.
  bool exclusive = false;

  size_t num_dense() const { return inputs.size() - 2 * dense_rows.size(); }
  const Traits& traits() const { return TraitsOf(collective); }
  bool operator==(const Descriptor&) const = default;
};

// Every replica's descriptor, by rank. Equal neighbours may share one.
using Table = std::vector<std::shared_ptr<const Descriptor>>;

// The refusal, or else the first fault that the descriptor has on its own:
// INVALID_ARGUMENT, UNIMPLEMENTED or RESOURCE_EXHAUSTED.
absl::Status Validate(const Descriptor& descriptor);
// The same, and then the faults that it has for this rank of a group of `size`.
absl::Status Validate(const Descriptor& descriptor, int rank, int size);
// Only whether its root is a rank that it can name.
absl::Status ValidateRoot(const Descriptor& descriptor, int rank, int size);

// A small descriptor that takes the turn of `descriptor` and fails the call.
Descriptor Refusing(const Descriptor& descriptor, const absl::Status& reason);

// These take what has passed Validate.
int64_t BytesOf(absl::Span<const TensorSpec> specs);
// Counted in the result, which differs for a gather that stacks.
int AxisOf(const Descriptor& descriptor, const TensorSpec& input);
// The bytes that the replica brings to the call.
int64_t InputBytesOf(const Descriptor& descriptor);
// The lengths of one input's parts, by rank.
std::vector<int64_t> SplitsOf(const Descriptor& descriptor, size_t input,
                              int size);

bool HasPlaceholder(const Descriptor& descriptor);

// The input's path, safe to print, or else `otherwise` and its position.
std::string NameOfInput(const Descriptor& descriptor, size_t input,
                        absl::string_view otherwise);
// `text`, after the input's path if it has one.
std::string AtInput(const Descriptor& descriptor, size_t input,
                    absl::string_view text);

// Roughly the memory that the descriptor occupies.
int64_t FootprintOf(const Descriptor& descriptor);

// Tells a group's calls apart within an epoch. Calls with an explicit key match
// first in, first out per key; the others match by their number, from 1.
struct Instance {
  std::optional<int64_t> key;
  int64_t number = 0;  // 0 with a key, and for a Send or a Recv.

  auto operator<=>(const Instance&) const = default;
};

// `all_gather #41 "logits" (axis 0)`, or `all_reduce with key 7`.
std::string Title(const Descriptor& descriptor, const Instance& instance);
// The same, and then " at train.py:26".
std::string TitleAndSite(const Descriptor& descriptor,
                         const Instance& instance);

}  // namespace muster::collectives
