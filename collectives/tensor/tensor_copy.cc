#include "collectives/tensor/tensor_copy.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "collectives/base/status_macros.h"
#include "collectives/tensor/shape.h"
#include "collectives/tensor/strided_copy.h"

namespace muster::collectives {
namespace {

// A dimension of both tensors of a copy.
struct Extent {
  int64_t size = 1;
  int64_t from_stride = 0;
  int64_t to_stride = 0;
};

// Innermost first, and merged wherever both tensors allow it. The first is the
// bytes that follow each other in both.
std::vector<Extent> ExtentsOf(const TensorView& source, const Tensor& target) {
  std::vector<Extent> extents = {{SizeOf(source.dtype()), 1, 1}};
  for (size_t i = source.shape().size(); i-- > 0;) {
    const Extent next = {source.shape()[i], source.strides()[i],
                         target.strides()[i]};
    Extent& last = extents.back();
    if (next.size == 1) continue;
    if (next.from_stride == last.size * last.from_stride &&
        next.to_stride == last.size * last.to_stride) {
      last.size *= next.size;
    } else {
      extents.push_back(next);
    }
  }
  return extents;
}

absl::Status CopyEach(const Cuda& cuda, absl::Span<const Extent> extents,
                      GpuCopy copy, Gpu on) {
  if (extents.empty()) return cuda.Copy(copy, on);
  absl::Status status;
  for (int64_t i = 0; i < extents.back().size && status.ok(); ++i) {
    status = CopyEach(cuda, extents.first(extents.size() - 1), copy, on);
    copy.from += extents.back().from_stride;
    copy.to += extents.back().to_stride;
  }
  return status;
}

std::string NameOfPlace(int gpu) {
  return gpu == Cuda::kHost ? "the host" : absl::StrCat("GPU ", gpu);
}

}  // namespace

absl::StatusOr<Tensor> EmptyOnGpu(Shape shape, DType dtype, int64_t bytes,
                                  Gpu gpu) {
  const absl::StatusOr<const Cuda*> cuda = LoadCuda();
  if (!cuda.ok()) return cuda.status();
  if (bytes == 0) return Tensor(nullptr, dtype, std::move(shape)).On(gpu);
  MUSTER_ASSIGN_OR_RETURN(const Address base,
                          (*cuda)->Allocate(gpu.index, bytes));
  std::shared_ptr<const void> owner(PointerTo(base),
                                    [cuda = *cuda, gpu](const void* data) {
                                      cuda->Free(gpu.index, AddressOf(data));
                                    });
  return Tensor(PointerTo(base), dtype, std::move(shape), {}, std::move(owner))
      .On(gpu);
}

absl::Status CheckPlace(const Cuda& cuda, int gpu, const TensorView& view) {
  if (view.num_elements() == 0) return absl::OkStatus();
  const int claimed = view.gpu() ? view.gpu()->index : Cuda::kHost;
  const auto [first, end] = AddressRange(view);
  for (const Address address : {first, end - 1}) {
    MUSTER_ASSIGN_OR_RETURN(const int found, cuda.GpuOf(gpu, address));
    if (found == claimed || found == Cuda::kAnywhere) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "the tensor ", ToString(view.dtype(), view.shape()),
        " says that it is on ", NameOfPlace(claimed),
        address == first ? absl::StrCat(", but it is on ", NameOfPlace(found))
                         : ", but it reaches past its memory there"));
  }
  return absl::OkStatus();
}

absl::Status EnqueueCopy(const Cuda& cuda, const TensorView& source,
                         const Tensor& target, Gpu on) {
  if (source.num_elements() == 0) return absl::OkStatus();
  std::vector<Extent> extents = ExtentsOf(source, target);
  GpuCopy copy = {AddressOf(source.data()), AddressOf(target.data()),
                  extents.front().size};
  extents.erase(extents.begin());
  const auto rows_of = [&](const Extent& extent) {
    return std::min(extent.from_stride, extent.to_stride) >= copy.run
               ? extent.size
               : 0;
  };
  const auto longest = std::max_element(extents.begin(), extents.end(),
                                        [&](const Extent& a, const Extent& b) {
                                          return rows_of(a) < rows_of(b);
                                        });
  if (longest != extents.end() && rows_of(*longest) > 0) {
    copy.count = longest->size;
    copy.from_stride = longest->from_stride;
    copy.to_stride = longest->to_stride;
    extents.erase(longest);
  }
  return CopyEach(cuda, extents, copy, on);
}

absl::Status AwaitStream(const TensorView& view) {
  if (!view.gpu()) return absl::OkStatus();
  MUSTER_ASSIGN_OR_RETURN(const Cuda* cuda, LoadCuda());
  const absl::Status status = CheckPlace(*cuda, view.gpu()->index, view);
  return status.ok() ? cuda->Synchronize(*view.gpu()) : status;
}

absl::Status CopyNow(const TensorView& source, const Tensor& target) {
  const auto bytes = static_cast<size_t>(source.num_bytes());
  if (!source.gpu() && !target.gpu()) {
    target.contiguous() ? Pack(source, 0, {target.mutable_data(), bytes})
                        : Unpack({source.data(), bytes}, 0, target);
    return absl::OkStatus();
  }
  if (!source.gpu() && !source.contiguous()) {
    const absl::StatusOr<Tensor> packed = CloneNow(source);
    return packed.ok() ? CopyNow(*packed, target) : packed.status();
  }
  MUSTER_ASSIGN_OR_RETURN(const Cuda* cuda, LoadCuda());
  MUSTER_ASSIGN_OR_RETURN(
      const Gpu stream,
      cuda->CopyStream((target.gpu() ? target : source).gpu()->index));
  absl::Status status = EnqueueCopy(*cuda, source, target, stream);
  status.Update(cuda->Synchronize(stream));
  return status;
}

absl::StatusOr<Tensor> CloneNow(const TensorView& source,
                                std::optional<Gpu> gpu) {
  MUSTER_ASSIGN_OR_RETURN(Tensor copy,
                          Tensor::Empty(source.shape(), source.dtype(), gpu));
  MUSTER_RETURN_IF_ERROR(CopyNow(source, copy));
  return copy;
}

}  // namespace muster::collectives
