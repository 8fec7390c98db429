#include "collectives/tensor/layout.h"

#include <algorithm>
#include <utility>

#include "collectives/tensor/strided_copy.h"

namespace muster::collectives {

bool Region::FitsIn(int64_t limit) const {
  if (offset < 0 || run <= 0 || count <= 0 || run > limit - offset) {
    return false;
  }
  return count == 1 ||
         (stride >= run && count - 1 <= (limit - offset - run) / stride);
}

void Layout::Append(Region region) {
  if (region.size() == 0) return;
  size_ += region.size();
  if (region.count == 1 || region.stride == region.run) {
    region = {.offset = region.offset, .run = region.size()};
    if (!regions_.empty()) {
      Region& last = regions_.back();
      if (last.count == 1 && last.offset + last.run == region.offset) {
        last.run += region.run;
        return;
      }
    }
  }
  regions_.push_back(region);
}

Layout Layout::Slice(int64_t begin, int64_t end) const {
  Layout slice;
  for (const Region& region : regions_) {
    if (end <= 0) break;
    // At most three turns: the rest of a run, whole runs, the start of a run.
    const int64_t stop = std::min(end, region.size());
    for (int64_t at = std::max<int64_t>(begin, 0); at < stop;) {
      const int64_t skipped = at % region.run;
      const int64_t run = std::min(region.run - skipped, stop - at);
      const int64_t count = run == region.run ? (stop - at) / run : 1;
      slice.Append({region.offset + at / region.run * region.stride + skipped,
                    run, count, region.stride});
      at += run * count;
    }
    begin -= region.size();
    end -= region.size();
  }
  return slice;
}

void Layout::Collect(const std::byte* space, std::byte* stream) const {
  for (const Region& region : regions_) {
    CopyRuns(space + region.offset, region.stride, stream, region.run,
             region.run, region.count);
    stream += region.size();
  }
}

void Layout::Spread(const Bytes& stream, std::byte* space) const {
  if (contiguous() && stream.data() == space + regions_.front().offset) return;
  ByteReader reader(stream);
  for (const Region& region : regions_) {
    for (int64_t done = 0; done < region.count;) {
      std::byte* target = space + region.offset + done * region.stride;
      const int64_t whole =
          std::min(region.count - done, reader.contiguous() / region.run);
      if (whole == 0) {
        reader.Read(target, region.run);
        ++done;
      } else {
        CopyRuns(reader.Take(whole * region.run).data(), region.run, target,
                 region.stride, region.run, whole);
        done += whole;
      }
    }
  }
}

Bytes Layout::Extract(const Bytes& space) const {
  if (contiguous()) return space.Slice(regions_.front().offset, size_);
  Buffer stream = Buffer::Allocate(size_);
  Collect(space.data(), stream.data);
  return std::move(stream).Seal();
}

}  // namespace muster::collectives
