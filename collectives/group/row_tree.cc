#include "collectives/group/row_tree.h"

#include <algorithm>
#include <utility>

#include "collectives/base/limits.h"
#include "collectives/base/status_macros.h"

namespace muster::collectives {
namespace {

// A frame is closed once it has this much, which leaves room for any
// descriptor.
constexpr int64_t kRelayBytes = int64_t{4} << 20;

// The workers from `begin` up to `end`.
struct Subtree {
  int begin = 0;
  int end = 0;
};

std::vector<Subtree> ChildrenOf(const Subtree& tree, int fan_out) {
  const int below = tree.end - tree.begin - 1;
  const int count = std::min(below, fan_out);
  std::vector<Subtree> children(count);
  for (int i = 0; i < count; ++i) {
    children[i] = {tree.begin + 1 + below * i / count,
                   tree.begin + 1 + below * (i + 1) / count};
  }
  return children;
}

int64_t ReplicasIn(const JoinedRows& rows) {
  int64_t replicas = 0;
  for (const JoinedRows::Run& run : rows.runs) replicas += run.replicas;
  return replicas;
}

// Where every rank's is another, to look at all would take quadratic time.
int KindFor(const std::shared_ptr<const Descriptor>& descriptor, Table& kinds) {
  constexpr int kMostLooks = 16;
  const auto count = static_cast<int>(kinds.size());
  for (int kind = count - 1; kind >= std::max(count - kMostLooks, 0); --kind) {
    if (kinds[kind] == descriptor || *kinds[kind] == *descriptor) return kind;
  }
  kinds.push_back(descriptor);
  return count;
}

void AddRun(const std::shared_ptr<const Descriptor>& descriptor, int replicas,
            JoinedRows& rows) {
  const int kind = KindFor(descriptor, rows.kinds);
  if (rows.runs.empty() || rows.runs.back().kind != kind)
    rows.runs.push_back({kind, 0});
  rows.runs.back().replicas += replicas;
}

JoinedRows Join(absl::Span<const JoinedRows* const> parts) {
  JoinedRows whole = {.instance = parts.front()->instance};
  int64_t bytes = 0;
  bool has_inputs = true;
  for (const JoinedRows* part : parts) {
    for (const JoinedRows::Run& run : part->runs)
      AddRun(part->kinds[run.kind], run.replicas, whole);
    has_inputs &= part->inputs.has_value();
    if (has_inputs) bytes += part->inputs->size();
  }
  if (!has_inputs) return whole;
  Buffer inputs = Buffer::Allocate(bytes);
  std::byte* at = inputs.data;
  for (const JoinedRows* part : parts) {
    part->inputs->CopyTo(at);
    at += part->inputs->size();
  }
  whole.inputs = std::move(inputs).Seal();
  return whole;
}

// Pieces that each fit a frame. The first has all the inputs.
std::vector<JoinedRows> CutUp(const JoinedRows& rows) {
  if (rows.footprint() <= kRelayBytes) return {rows};
  JoinedRows blank = {.instance = rows.instance, .latest = rows.latest};
  if (rows.inputs) blank.inputs.emplace();
  std::vector<JoinedRows> pieces = {blank};
  pieces.front().inputs = rows.inputs;
  int64_t bytes = 0;
  for (const JoinedRows::Run& run : rows.runs) {
    if (bytes > kRelayBytes) {
      pieces.push_back(blank);
      bytes = 0;
    }
    AddRun(rows.kinds[run.kind], run.replicas, pieces.back());
    bytes += FootprintOf(*rows.kinds[run.kind]);
  }
  return pieces;
}

}  // namespace

RowTree::RowTree(const GroupView& view, Outbox& outbox)
    : view_(view), outbox_(outbox) {
  Subtree own = {0, view.num_workers()};
  while (own.begin != view.self) {
    parent_ = {own.begin, view.size()};
    const std::vector<Subtree> children = ChildrenOf(own, view.fan_out);
    own = *std::ranges::upper_bound(children, view.self, {}, &Subtree::end);
  }
  parts_.push_back({view.self, view.local().size()});
  for (const Subtree& child : ChildrenOf(own, view.fan_out))
    parts_.push_back({child.begin, CountReplicas(child.begin, child.end)});
}

int RowTree::CountReplicas(int begin, int end) const {
  int replicas = 0;
  for (int worker = begin; worker < end; ++worker)
    replicas += view_.workers[worker].size();
  return replicas;
}

void RowTree::Add(const Row& row) {
  JoinedRows own = {.instance = row.instance,
                    .inputs = row.inputs,
                    .latest = view_.RankOfLocal(row.latest)};
  for (const auto& descriptor : row.descriptors) AddRun(descriptor, 1, own);
  Enqueue(0, std::move(own));
}

absl::Status RowTree::Receive(int worker, Relay relay) {
  const auto child = std::ranges::find(parts_, worker, &Source::worker);
  const bool is_parent = parent_ && parent_->worker == worker;
  if (!is_parent && child == parts_.end())
    return view_.BlameBadFrame(worker, "rows that are not for this relay");
  Source& source = is_parent ? *parent_ : *child;
  for (JoinedRows& piece : relay.calls) {
    MUSTER_ASSIGN_OR_RETURN(std::optional<JoinedRows> rows,
                            Collect(source, std::move(piece)));
    if (!rows) continue;
    if (is_parent) {
      OnTable(*std::move(rows));
      continue;
    }
    // As for the rows of a small group.
    if (source.waiting_bytes > 4 * kMaxBytesInFlight * source.replicas)
      return view_.BlameBadFrame(worker,
                                 "more rows than it may have in flight");
    if (rows->inputs) rows->inputs = rows->inputs->Copy();
    Enqueue(static_cast<int>(child - parts_.begin()), *std::move(rows));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<JoinedRows>> RowTree::Collect(
    Source& source, JoinedRows piece) const {
  const std::optional<JoinedRows> earlier =
      std::exchange(source.unfinished, std::nullopt);
  const int64_t replicas =
      ReplicasIn(piece) + (earlier ? ReplicasIn(*earlier) : 0);
  if (replicas > source.replicas || piece.latest >= view_.size() ||
      (earlier && earlier->instance != piece.instance)) {
    return view_.BlameBadFrame(source.worker, "rows of the wrong replicas");
  }
  if (earlier) {
    piece = Join({&*earlier, &piece});
    piece.latest = earlier->latest;
  }
  if (replicas == source.replicas) return piece;
  source.unfinished = std::move(piece);
  return std::nullopt;
}

void RowTree::Enqueue(int place, JoinedRows rows) {
  const auto entry =
      queues_.try_emplace(rows.instance.key, parts_.size()).first;
  std::vector<std::deque<JoinedRows>>& queues = entry->second;
  const int latest = rows.latest;
  parts_[place].waiting_bytes += rows.footprint();
  queues[place].push_back(std::move(rows));
  const auto is_empty = [](const auto& queue) { return queue.empty(); };
  if (std::ranges::any_of(queues, is_empty)) return;

  std::vector<const JoinedRows*> fronts;
  fronts.reserve(queues.size());
  for (const auto& queue : queues) fronts.push_back(&queue.front());
  JoinedRows joined = Join(fronts);
  joined.latest = latest;
  for (size_t part = 0; part < queues.size(); ++part) {
    parts_[part].waiting_bytes -= queues[part].front().footprint();
    queues[part].pop_front();
  }
  if (entry->first && std::ranges::all_of(queues, is_empty))
    queues_.erase(entry);
  parent_ ? going_up_.push_back(std::move(joined)) : OnTable(std::move(joined));
}

void RowTree::OnTable(JoinedRows table) {
  if (parts_.size() > 1) going_down_.push_back(table);
  tables_.push_back(std::move(table));
}

std::optional<JoinedRows> RowTree::TakeTable() {
  if (tables_.empty()) return std::nullopt;
  JoinedRows table = std::move(tables_.front());
  tables_.pop_front();
  return table;
}

bool RowTree::Flush() {
  if (going_up_.empty() && going_down_.empty()) return false;
  if (parent_) Send(std::exchange(going_up_, {}), {&*parent_, 1});
  Send(std::exchange(going_down_, {}), absl::MakeSpan(parts_).subspan(1));
  return true;
}

void RowTree::Send(const std::vector<JoinedRows>& calls,
                   absl::Span<const Source> receivers) {
  std::vector<Relay> frames;
  int64_t bytes = kRelayBytes;
  for (const JoinedRows& rows : calls) {
    for (JoinedRows& piece : CutUp(rows)) {
      if (bytes >= kRelayBytes) {
        frames.emplace_back();
        bytes = 0;
      }
      bytes += piece.footprint();
      frames.back().calls.push_back(std::move(piece));
    }
  }
  for (const Source& receiver : receivers) {
    for (const Relay& frame : frames)
      outbox_.SendInGroup(view_, receiver.worker, frame);
  }
}

absl::Status RowTree::Split(
    const JoinedRows& table,
    absl::FunctionRef<absl::Status(int, Row)> sink) const {
  std::vector<int64_t> sizes;  // Of each kind's input.
  sizes.reserve(table.kinds.size());
  for (const auto& kind : table.kinds)
    sizes.push_back(table.inputs && Validate(*kind).ok() ? InputBytesOf(*kind)
                                                         : 0);

  auto run = table.runs.begin();
  int taken = 0;  // Of that run.
  int64_t offset = 0;
  for (int worker = 0; worker < view_.num_workers(); ++worker) {
    Row row = {.instance = table.instance,
               .latest = view_.IsOn(worker, table.latest)
                             ? view_.LocalOf(table.latest)
                             : -1};
    int64_t bytes = 0;
    for (int local = 0; local < view_.workers[worker].size(); ++local) {
      row.descriptors.push_back(table.kinds[run->kind]);
      bytes += sizes[run->kind];
      if (++taken < run->replicas) continue;
      ++run;
      taken = 0;
    }
    if (table.inputs && bytes > table.inputs->size() - offset)
      return view_.BlameBadFrame(worker, "a row with too few bytes of input");
    if (table.inputs) row.inputs = table.inputs->Slice(offset, bytes);
    offset += bytes;
    if (worker != view_.self)
      MUSTER_RETURN_IF_ERROR(sink(worker, std::move(row)));
  }
  return absl::OkStatus();
}

}  // namespace muster::collectives
