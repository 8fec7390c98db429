#include "client/python/native/torch_tensors.h"

#include <nanobind/ndarray.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "client/python/native/tensors.h"
#include "collectives/tensor/strided_copy.h"

namespace muster::python {
namespace {

// The start of DLPackExchangeAPI, which every version 1.x lays out alike.
struct ExchangeTable {
  uint32_t major_version;
  uint32_t minor_version;
  const void* older_table;
  const void* allocate;
  const void* to_managed;
  const void* from_managed;
  // May be null. It fails by returning -1 with a Python error set.
  int (*describe)(void* object, nb::dlpack::dltensor* description);
};

class TorchReader {
 public:
  explicit TorchReader(nb::handle torch)
      : tensor_class_(torch.attr("Tensor")),
        parameter_class_(torch.attr("nn").attr("Parameter")),
        int8_(torch.attr("int8")),
        uint8_(torch.attr("uint8")),
        capsule_(nb::getattr(tensor_class_, "__dlpack_c_exchange_api__",
                             nb::none())) {
    if (PyCapsule_IsValid(capsule_.ptr(), kCapsuleName) == 0) return;
    const auto* table = static_cast<const ExchangeTable*>(
        PyCapsule_GetPointer(capsule_.ptr(), kCapsuleName));
    if (table->major_version == 1) describe_ = table->describe;
  }

  // Arrays for a list or a tuple of ordinary tensors, and otherwise None.
  nb::object ReadList(nb::handle object) const {
    if (describe_ == nullptr) return nb::none();
    const nb::tuple items(object);
    // A tensor may be given another storage before the call ends.
    nb::list storages;
    const std::shared_ptr<const void> owner = Keep(storages);
    const auto tensors = std::make_shared<std::vector<Tensor>>();
    tensors->reserve(items.size());
    try {
      for (const nb::handle item : items) {
        std::optional<Tensor> tensor = Read(item, storages, owner);
        if (!tensor) return nb::none();
        tensors->push_back(*std::move(tensor));
      }
    } catch (const nb::python_error& error) {
      // A sparse tensor has no storage, for one.
      if (error.matches(PyExc_Exception)) return nb::none();
      throw;
    }
    return nb::cast(Arrays{tensors});
  }

 private:
  static constexpr const char* kCapsuleName = "dlpack_exchange_api";

  std::optional<Tensor> Read(nb::handle item, nb::list& storages,
                             const std::shared_ptr<const void>& owner) const {
    if (!item.type().is(tensor_class_) && !item.type().is(parameter_class_))
      return std::nullopt;
    const nb::object storage = item.attr(untyped_storage_)();
    const auto begin = nb::cast<uintptr_t>(storage.attr(data_ptr_)());
    const auto end = begin + nb::cast<uintptr_t>(storage.attr(nbytes_)());

    nb::dlpack::dltensor described;
    if (describe_(item.ptr(), &described) != 0) throw nb::python_error();
    const std::optional<DType> dtype = DTypeOf(described.dtype);
    if (!dtype || !IsOnHost(described.device.device_type)) return std::nullopt;
    // It borrows these two only until PyTorch is called again.
    Strides strides(described.strides, described.strides + described.ndim);
    for (int64_t& stride : strides) stride *= SizeOf(*dtype);
    Tensor tensor(
        static_cast<std::byte*>(described.data) + described.byte_offset, *dtype,
        Shape(described.shape, described.shape + described.ndim),
        std::move(strides), owner);
    if (!tensor.status().ok() || !IsAsDescribed(item, *dtype))
      return std::nullopt;
    if (tensor.num_elements() > 0) {
      const auto [first, last] = collectives::AddressRange(tensor);
      if (first < begin || last > end) return std::nullopt;
    }
    storages.append(storage);
    return tensor;
  }

  // DLPack has no word for two of PyTorch's flags, and is told that its
  // narrower integers are bytes.
  bool IsAsDescribed(nb::handle item, DType dtype) const {
    if (nb::cast<bool>(item.attr(is_neg_)())) return false;
    if (dtype == DType::kComplex64 || dtype == DType::kComplex128)
      return !nb::cast<bool>(item.attr(is_conj_)());
    if (dtype == DType::kInt8) return item.attr(dtype_).is(int8_);
    if (dtype == DType::kUInt8) return item.attr(dtype_).is(uint8_);
    return true;
  }

  static nb::str Interned(const char* name) {
    return nb::steal<nb::str>(PyUnicode_InternFromString(name));
  }

  const nb::object tensor_class_;
  const nb::object parameter_class_;
  const nb::object int8_;
  const nb::object uint8_;
  const nb::object capsule_;
  decltype(ExchangeTable::describe) describe_ = nullptr;

  const nb::str untyped_storage_ = Interned("untyped_storage");
  const nb::str data_ptr_ = Interned("data_ptr");
  const nb::str nbytes_ = Interned("nbytes");
  const nb::str dtype_ = Interned("dtype");
  const nb::str is_neg_ = Interned("is_neg");
  const nb::str is_conj_ = Interned("is_conj");
};

}  // namespace

void BindTorchTensors(nb::module_& module) {
  nb::class_<TorchReader>(module, "TorchReader")
      .def(nb::init<nb::handle>())
      .def("read_list", &TorchReader::ReadList);
}

}  // namespace muster::python
