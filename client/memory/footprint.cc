#include "client/memory/footprint.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <tuple>

#include "collectives/tensor/strided_copy.h"

namespace muster::client {
namespace {

// For one pair of views. Slices of one array take a handful.
constexpr int kMostSearchSteps = 1 << 22;

}  // namespace

// The stride of a dimension of one is never used, and libraries differ in it.
bool IsSameView(const TensorView& a, const TensorView& b) {
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
  if (a.num_elements() == 0) return a.status().ok() && b.status().ok();
  if (a.data() != b.data()) return false;
  for (size_t i = 0; i < a.shape().size(); ++i) {
    if (a.shape()[i] != 1 && a.strides()[i] != b.strides()[i]) return false;
  }
  return true;
}

bool AreSameViews(absl::Span<const TensorView> a, absl::Span<const Tensor> b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), IsSameView);
}

template <typename View>
Footprint::Footprint(absl::Span<const View> views) {
  extents_.reserve(views.size());
  for (size_t i = 0; i < views.size(); ++i) Add(views[i], static_cast<int>(i));
  const auto before = [](const Extent& a, const Extent& b) {
    return std::tie(a.begin, a.end, a.index) <
           std::tie(b.begin, b.end, b.index);
  };
  if (!std::is_sorted(extents_.begin(), extents_.end(), before))
    std::sort(extents_.begin(), extents_.end(), before);

  size_t kept = 0;
  size_t alike = 0;  // From here on, those kept have the range of the last.
  uintptr_t reach = 0;
  for (Extent extent : extents_) {
    if (extent.begin != extents_[alike].begin ||
        extent.end != extents_[alike].end) {
      alike = kept;
    }
    size_t same = alike;
    while (same < kept &&
           !IsSameView(views[extents_[same].index], views[extent.index])) {
      ++same;
    }
    if (same == kept) {
      extent.reach = reach = std::max(reach, extent.end);
      extents_[kept++] = extent;
      continue;
    }
    if (aliases_.empty()) {
      aliases_.resize(views.size());
      std::iota(aliases_.begin(), aliases_.end(), 0);
    }
    aliases_[extent.index] = extents_[same].index;
  }
  extents_.resize(kept);
}

template Footprint::Footprint(absl::Span<const TensorView> views);
template Footprint::Footprint(absl::Span<const Tensor> views);

void Footprint::Add(const TensorView& view, int index) {
  if (view.num_elements() == 0) return;
  if (view.contiguous()) {
    const auto first = reinterpret_cast<uintptr_t>(view.data());
    extents_.push_back({first, first + view.num_bytes(), 0, index});
    return;
  }
  absl::InlinedVector<Step, 4> axes;
  for (size_t i = 0; i < view.shape().size(); ++i) {
    if (view.shape()[i] == 1 || view.strides()[i] == 0) continue;
    axes.push_back({static_cast<uint64_t>(std::abs(view.strides()[i])),
                    static_cast<uint64_t>(view.shape()[i] - 1)});
  }
  std::sort(axes.begin(), axes.end(),
            [](const Step& a, const Step& b) { return a.stride < b.stride; });

  // The first step runs over an element's bytes. An axis that only carries a
  // step on, without a gap, lengthens it.
  const size_t first = steps_.size();
  steps_.push_back({1, static_cast<uint64_t>(SizeOf(view.dtype()) - 1)});
  for (const Step& axis : axes) {
    Step& inner = steps_.back();
    const uint64_t ratio = axis.stride / inner.stride;
    if (axis.stride % inner.stride == 0 && ratio <= inner.last + 1) {
      inner.last += ratio * axis.last;
    } else {
      steps_.push_back(axis);
    }
  }
  if (steps_.size() == first + 1) steps_.pop_back();
  const auto [low, high] = collectives::AddressRange(view);
  extents_.push_back({low, high, 0, index, static_cast<uint32_t>(first),
                      static_cast<uint32_t>(steps_.size() - first)});
}

uint64_t Footprint::PeriodOf(size_t part) const {
  const absl::Span<const Step> steps = StepsOf(extents_[part]);
  return steps.empty() ? 0 : steps.back().stride;
}

uint64_t Footprint::WidthIn(uint64_t period, const Extent& extent) const {
  uint64_t width = extent.end - extent.begin;
  for (const Step& step : StepsOf(extent)) {
    if (step.stride % period == 0) width -= step.stride * step.last;
  }
  return width;
}

std::optional<std::pair<int, int>> Footprint::FindCollision() const {
  for (size_t first = 0, next = 1; next <= extents_.size(); ++next) {
    if (next < extents_.size() &&
        extents_[next].begin < extents_[next - 1].reach) {
      continue;
    }
    if (next - first > 1) {
      if (const auto pair = FindCollision({&extents_[first], next - first}))
        return pair;
    }
    first = next;
  }
  return std::nullopt;
}

// The ranges of a matrix's columns all overlap, and to try each pair would take
// quadratic time. Their addresses modulo the length of a row do not overlap. So
// where each extent folds into one range within such a period, only those whose
// folded ranges overlap are tried.
std::optional<std::pair<int, int>> Footprint::FindCollision(
    absl::Span<const Extent> cluster) const {
  struct Range {
    uint64_t begin = 0;
    uint64_t end = 0;
    const Extent* extent = nullptr;
  };
  uint64_t period = 0;
  for (const Extent& extent : cluster) {
    if (extent.steps > 0)
      period = std::gcd(period, StepsOf(extent).back().stride);
  }
  std::vector<Range> ranges;
  ranges.reserve(cluster.size());
  for (const Extent& extent : cluster) {
    if (period == 0) break;
    const uint64_t phase = (extent.begin - cluster.front().begin) % period;
    const uint64_t width = WidthIn(period, extent);
    if (phase + width > period) break;
    ranges.push_back({phase, phase + width, &extent});
  }
  if (ranges.size() == cluster.size()) {
    std::sort(ranges.begin(), ranges.end(),
              [](const Range& a, const Range& b) { return a.begin < b.begin; });
  } else {
    ranges.clear();
    for (const Extent& extent : cluster)
      ranges.push_back({extent.begin, extent.end, &extent});
  }
  for (auto a = ranges.begin(); a != ranges.end(); ++a) {
    for (auto b = a + 1; b != ranges.end() && b->begin < a->end; ++b) {
      if (Meet(*a->extent, *this, *b->extent))
        return std::minmax(a->extent->index, b->extent->index);
    }
  }
  return std::nullopt;
}

bool Footprint::Meets(const Footprint& other) const {
  if (extents_.size() > other.extents_.size()) return other.Meets(*this);
  if (empty() || extents_.back().reach <= other.extents_.front().begin ||
      other.extents_.back().reach <= extents_.front().begin) {
    return false;
  }
  auto first = other.extents_.begin();
  const auto last = other.extents_.end();
  for (const Extent& mine : extents_) {
    first = std::partition_point(first, last, [&](const Extent& theirs) {
      return theirs.reach <= mine.begin;
    });
    for (auto theirs = first; theirs != last && theirs->begin < mine.end;
         ++theirs) {
      if (Meet(mine, other, *theirs)) return true;
    }
  }
  return false;
}

bool Footprint::Meet(const Extent& mine, const Footprint& other,
                     const Extent& theirs) const {
  if (mine.end <= theirs.begin || theirs.end <= mine.begin) return false;
  if (mine.steps == 0 && theirs.steps == 0) return true;
  const absl::Span<const Step> my_steps = StepsOf(mine);
  const absl::Span<const Step> their_steps = other.StepsOf(theirs);

  // The common case: different columns of one matrix.
  if (mine.steps > 0 && theirs.steps > 0 &&
      my_steps.back().stride == their_steps.back().stride) {
    const uint64_t row = my_steps.back().stride;
    const uint64_t ahead = theirs.begin >= mine.begin
                               ? (theirs.begin - mine.begin) % row
                               : row - (mine.begin - theirs.begin) % row;
    if (ahead >= mine.end - mine.begin - row * my_steps.back().last &&
        row - ahead >=
            theirs.end - theirs.begin - row * their_steps.back().last) {
      return false;
    }
  }

  // Count up from the first byte of one, and down from the last of the other.
  // They meet if the steps of both add up to the distance between those two.
  absl::InlinedVector<Step, 8> steps(my_steps.begin(), my_steps.end());
  steps.insert(steps.end(), their_steps.begin(), their_steps.end());
  for (const Extent* extent : {&mine, &theirs}) {
    if (extent->steps == 0)
      steps.push_back({1, extent->end - extent->begin - 1});
  }
  std::sort(steps.begin(), steps.end(),
            [](const Step& a, const Step& b) { return a.stride > b.stride; });
  int budget = kMostSearchSteps;
  return AddUpTo(steps, theirs.end - 1 - mine.begin, budget);
}

// It tries the multiples of the longest step, from the largest down. Few need
// trying, however long the views are. Where a shorter step covers a common
// multiple of the two strides, the longest could cover that instead, unless it
// would pass its last. So if there is a solution, there is one in which the
// longest is near its last, or each of the others covers less than that.
bool Footprint::AddUpTo(absl::Span<const Step> steps, uint64_t sum,
                        int& budget) {
  if (steps.empty()) return sum == 0;
  const Step& longest = steps.front();
  uint64_t most = 0;
  uint64_t most_without_trade = 0;
  uint64_t near = 0;
  for (const Step& step : steps.subspan(1)) {
    const uint64_t common = std::gcd(longest.stride, step.stride);
    most += step.stride * step.last;
    most_without_trade +=
        step.stride * std::min(step.last, longest.stride / common - 1);
    near = std::max(near, step.stride / common);
  }
  for (uint64_t times = std::min(longest.last, sum / longest.stride);;
       --times) {
    const uint64_t rest = sum - times * longest.stride;
    if (rest > (times + near > longest.last ? most : most_without_trade))
      return false;
    if (--budget < 0 || AddUpTo(steps.subspan(1), rest, budget)) return true;
    if (times == 0) return false;
  }
}

}  // namespace muster::client
