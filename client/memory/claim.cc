#include "client/memory/claim.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "client/os/fork_guard.h"
#include "collectives/base/mutex.h"

namespace muster::client {

// The claims that are in effect. The first few are in a plain list, which costs
// a call nothing for each of its tensors. The others are in indices, each for
// one kind of claim and for tensors of about one length, and sorted by address.
// So a search looks only at the tensors that lie near its own.
//
// The columns of a matrix all lie near each other. Such narrow views are sorted
// by their phase too, which is their address modulo the length of a row.
class Claim::Registry {
 public:
  struct Conflict {
    const Claim* claim = nullptr;
    bool i_write = false;
    bool it_writes = false;
  };
  // Which claims a search is for.
  using Filter = absl::FunctionRef<bool(Order order, bool waiting)>;

  // Never destroyed. A forked child has none of its parent's calls, and may
  // have inherited the lock, so it starts another.
  static Registry& Get() {
    static std::atomic<Registry*> current = nullptr;
    const uint64_t generation = ForkGeneration();
    Registry* registry = current;
    while (registry == nullptr || registry->generation_ != generation) {
      auto fresh = std::make_unique<Registry>(generation);
      if (current.compare_exchange_strong(registry, fresh.get()))
        registry = fresh.release();
    }
    return *registry;
  }

  explicit Registry(uint64_t generation) : generation_(generation) {}

  bool is_inherited() const { return generation_ != ForkGeneration(); }
  Mutex& mutex() ABSL_LOCK_RETURNED(mutex_) { return mutex_; }

  void Add(const Claim& claim) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (listed_.size() < kMostListed) return listed_.push_back(&claim);
    for (const bool writes : {false, true}) {
      const Footprint& memory = MemoryOf(claim, writes);
      for (size_t part = 0; part < memory.parts(); ++part) {
        const Label label = LabelOf(claim, writes, part);
        indices_[label].insert(EntryOf(claim, label, part));
      }
    }
  }

  void Remove(const Claim& claim) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (std::erase(listed_, &claim) > 0) return;
    for (const bool writes : {false, true}) {
      const Footprint& memory = MemoryOf(claim, writes);
      for (size_t part = 0; part < memory.parts(); ++part) {
        const auto index = indices_.find(LabelOf(claim, writes, part));
        index->second.erase(EntryOf(claim, index->first, part));
        if (index->second.empty()) indices_.erase(index);
      }
    }
  }

  std::optional<Conflict> FindConflict(const Claim& claim, Filter counts) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (const auto& [i_write, it_writes] :
         {std::pair(true, true), {true, false}, {false, true}}) {
      const Footprint& memory = MemoryOf(claim, i_write);
      if (memory.empty()) continue;
      if (const Claim* other = Find(memory, it_writes, counts))
        return Conflict{other, i_write, it_writes};
    }
    return std::nullopt;
  }

  bool MustWait(const Claim& claim) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto is_under_way = [&](Order order, bool waiting) {
      return order == claim.order_ && !waiting;
    };
    return FindConflict(claim, is_under_way).has_value();
  }

 private:
  static constexpr size_t kMostListed = 8;
  // A view is narrow if this many like it could interleave.
  static constexpr uint64_t kLeastColumns = 16;

  struct Label {
    Order order = nullptr;
    bool waiting = false;
    bool writes = false;
    // One less than a power of two.
    uintptr_t longest = 0;
    // Both are 0 unless the views are narrow.
    uint64_t period = 0;
    uint64_t widest = 0;

    // Narrow views that begin close together count as beginning at one address.
    uintptr_t Round(uintptr_t address) const {
      return period == 0 ? address : address & ~longest;
    }
    auto operator<=>(const Label&) const = default;
  };
  struct Entry {
    uintptr_t begin = 0;
    uint64_t phase = 0;
    const Claim* claim = nullptr;
    size_t part = 0;

    auto operator<=>(const Entry&) const = default;
  };
  using Index = std::set<Entry>;

  static const Footprint& MemoryOf(const Claim& claim, bool writes) {
    return writes ? claim.writes_ : claim.reads_;
  }

  static Label LabelOf(const Claim& claim, bool writes, size_t part) {
    const Footprint& memory = MemoryOf(claim, writes);
    const uintptr_t length = memory.end(part) - memory.begin(part);
    Label label = {claim.order_, claim.waiting_, writes,
                   UINTPTR_MAX >> std::countl_zero(length)};
    const uint64_t period = memory.PeriodOf(part);
    if (period != 0 && memory.WidthIn(period, part) <= period / kLeastColumns) {
      label.period = period;
      label.widest = std::bit_ceil(memory.WidthIn(period, part));
    }
    return label;
  }

  static Entry EntryOf(const Claim& claim, const Label& label, size_t part) {
    const uintptr_t begin = MemoryOf(claim, label.writes).begin(part);
    return {label.Round(begin), label.period == 0 ? 0 : begin % label.period,
            &claim, part};
  }

  // A claim that writes, or that reads, a byte of `memory`.
  const Claim* Find(const Footprint& memory, bool writes, Filter counts) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (const Claim* other : listed_) {
      if (counts(other->order_, other->waiting_) &&
          MemoryOf(*other, writes).Meets(memory)) {
        return other;
      }
    }
    for (const auto& [label, index] : indices_) {
      if (label.writes != writes || !counts(label.order, label.waiting))
        continue;
      for (size_t part = 0; part < memory.parts(); ++part) {
        if (const Claim* other = FindOn(label, index, memory, part))
          return other;
      }
    }
    return nullptr;
  }

  static const Claim* FindOn(const Label& label, const Index& index,
                             const Footprint& memory, size_t part) {
    const uintptr_t begin = memory.begin(part);
    // Only this many phases, from `first` on and around, can meet the part.
    const uint64_t period = std::max<uint64_t>(label.period, 1);
    const uint64_t first = (begin % period + period - label.widest) % period;
    const uint64_t phases =
        label.period == 0 ? 1 : label.widest + memory.WidthIn(period, part);

    auto next = index.lower_bound(
        {label.Round(begin - std::min(label.longest, begin))});
    while (next != index.end() && next->begin < memory.end(part)) {
      if ((next->phase + period - first) % period >= phases) {
        next = index.lower_bound(next->phase < first ? Entry{next->begin, first}
                                                     : Entry{next->begin + 1});
      } else if (memory.Meets(part, MemoryOf(*next->claim, label.writes),
                              next->part)) {
        return next->claim;
      } else {
        ++next;
      }
    }
    return nullptr;
  }

  const uint64_t generation_;
  Mutex mutex_;
  std::vector<const Claim*> listed_ ABSL_GUARDED_BY(mutex_);
  std::map<Label, Index> indices_ ABSL_GUARDED_BY(mutex_);
};

absl::Status Claim::Make(Footprint reads, Footprint writes, Order order,
                         bool behind, absl::string_view collective) {
  if (reads.empty() && writes.empty()) return absl::OkStatus();
  reads_ = std::move(reads);
  writes_ = std::move(writes);
  order_ = order;
  collective_ = collective;

  Registry& registry = Registry::Get();
  const MutexLock lock(registry.mutex());
  const auto is_foreign = [order](Order other, bool /*waiting*/) {
    return order == nullptr || other != order;
  };
  if (const auto conflict = registry.FindConflict(*this, is_foreign)) {
    return absl::InvalidArgumentError(absl::StrCat(
        conflict->i_write ? "its output" : "its input",
        " shares memory with the ", conflict->it_writes ? "output" : "input",
        " of an unfinished ", conflict->claim->collective_,
        " in this process; wait for that call first, or use another buffer"));
  }
  waiting_ = order != nullptr && (behind || registry.MustWait(*this));
  registry.Add(*this);
  registry_ = &registry;
  return absl::OkStatus();
}

bool Claim::TryProceed() {
  if (!waiting_) return true;
  const MutexLock lock(registry_->mutex());
  if (registry_->MustWait(*this)) return false;
  registry_->Remove(*this);
  waiting_ = false;
  registry_->Add(*this);
  return true;
}

void Claim::Release() {
  if (registry_ == nullptr || registry_->is_inherited()) return;
  {
    const MutexLock lock(registry_->mutex());
    registry_->Remove(*this);
  }
  registry_ = nullptr;
  waiting_ = false;
}

}  // namespace muster::client
