"""Arrays of any library as the SDK's tensors, and results as the same kind.

No library is imported here but NumPy. One whose array turns up has been already.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from muster._native import DTYPES, Tensor, Tensors, TorchReader

# Makes a result into what the caller passed.
Kind: TypeAlias = Callable[[Tensor], Any]

# The dtypes that NumPy has only from the package ml_dtypes, by their codes.
_ADDED_TO_NUMPY = {
    code: name for name, code in DTYPES.items() if name.startswith(("bfloat", "float8"))
}
_CUDA_DEVICES = (2, 13)  # As DLPack numbers them.
_DEFAULT_STREAM = 1
_DLPACK_VERSION = (1, 0)
# The attributes in which libraries keep what an array's numbers mean.
_UNITS = ("unit", "units")
_LABELS = ("axes", "categories", "column_names", "columns", "coords", "names")


class Operand:
    """It stands for the value that `read` gives."""

    def read(self) -> Any:
        raise NotImplementedError


@functools.cache
def code_of(dtype: Any) -> int:
    """Of a dtype of NumPy or PyTorch, or anything that np.dtype takes."""
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES and not is_torch(dtype):
        name = np.dtype(dtype).name
    if name not in DTYPES:
        raise TypeError(f"muster has no dtype for {dtype}")
    return DTYPES[name]


def is_torch(thing: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, (torch.Tensor, torch.dtype))


def is_torch_tensor(thing: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.Tensor)


def ml_dtypes_for(name: str) -> Any:
    try:
        return importlib.import_module("ml_dtypes")
    except ImportError:
        raise TypeError(f"NumPy needs the package ml_dtypes for {name}") from None


def to_numpy(tensor: Tensor) -> npt.NDArray[Any]:
    name = _ADDED_TO_NUMPY.get(tensor.dtype)
    if name is None:
        return tensor.to_numpy()
    array: npt.NDArray[Any] = tensor.to_numpy().view(getattr(ml_dtypes_for(name), name))
    return array


def to_torch(tensor: Tensor) -> Any:
    return sys.modules["torch"].from_dlpack(tensor.to_dlpack())


def to_any(tensor: Tensor) -> Any:
    """A NumPy array, or on a GPU, what any library's from_dlpack takes."""
    return tensor.to_dlpack() if tensor.on_gpu else to_numpy(tensor)


def to_numpy_scalar(tensor: Tensor) -> Any:
    return to_numpy(tensor)[()]


def to_python(tensor: Tensor) -> Any:
    return to_numpy(tensor).tolist()


def _from_numpy(array: npt.NDArray[Any], is_own: bool = True) -> Tensor:
    dtype = array.dtype
    if not dtype.isnative:
        return _from_numpy(array.astype(dtype.newbyteorder("=")), is_own=False)
    return Tensor.from_numpy(array, code_of(dtype), is_own)


def _unwrapped(tensor: Any) -> Any:
    """A subclass that takes over dispatch need have no memory of its own."""
    plain = sys.modules["torch"].Tensor
    if type(tensor).__torch_dispatch__ is plain.__torch_dispatch__:
        return tensor
    if hasattr(tensor, "trigger_wait"):  # The result of a functional collective.
        return _unwrapped(tensor.trigger_wait())
    raise TypeError(f"a {type(tensor).__name__} is no plain tensor; pass its local one")


def _check_storage(tensor: Any, storage: Any) -> None:
    """A storage can shrink under its tensors, as FSDP's do."""
    count = reach = tensor.numel()
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        reach = 1 + sum([(size - 1) * step for size, step in steps])
    end = (tensor.storage_offset() + reach) * tensor.element_size()
    if end > storage.nbytes() and count > 0:
        raise ValueError("the tensor's storage has been freed, or is too small for it")


def _check_units(array: Any) -> None:
    if any(getattr(array, name, None) is not None for name in _UNITS):
        raise TypeError(
            f"a {type(array).__name__} would lose its units; convert it to the same "
            "unit on every replica, and pass its magnitude"
        )


def _check_meaning(array: Any) -> None:
    """Refuses an array that is more than its numbers."""
    _check_units(array)
    kind = type(array)
    library = kind.__module__.partition(".")[0]
    if library in ("pandas", "xarray") or any(hasattr(kind, name) for name in _LABELS):
        raise TypeError(
            f"a {kind.__name__} would lose its labels; align them on every replica, "
            "and pass to_numpy()"
        )
    if not isinstance(array, np.ndarray):
        return
    if hasattr(array, "mask"):
        raise TypeError("a masked array would lose its mask; fill it first")
    if kind.__array_ufunc__ is not np.ndarray.__array_ufunc__:
        raise TypeError(
            f"a {kind.__name__} has arithmetic of its own, which would be lost; "
            "pass np.asarray() of it if only its numbers matter"
        )


def _check_layout(tensor: Any) -> None:
    if tensor.is_nested:
        raise TypeError(
            f"a nested tensor (layout {tensor.layout}) has no one shape; pass its "
            "values(), or the list from unbind()"
        )
    if tensor.layout is not sys.modules["torch"].strided:
        raise TypeError(
            f"the layout {tensor.layout} is not supported; pass to_dense(), or to "
            "all_reduce, to_sparse_coo()"
        )


def _from_torch(tensor: Any) -> Tensor:
    _check_layout(tensor)
    if type(tensor) is not sys.modules["torch"].Tensor:
        _check_units(tensor)
        tensor = _unwrapped(tensor)
    # These two flags change what the memory means.
    is_own = not (tensor.is_conj() or tensor.is_neg())
    if not is_own:
        tensor = tensor.resolve_conj().resolve_neg()
    gpu, stream = None, 0
    if tensor.is_cuda:
        gpu = tensor.device.index
        stream = sys.modules["torch"].cuda.current_stream(gpu).cuda_stream
    elif not tensor.is_cpu:
        raise TypeError(f"the tensor is on {tensor.device}, not on the CPU or CUDA")
    # The storage, as the tensor may be given another before the call ends.
    storage = tensor.untyped_storage()
    _check_storage(tensor, storage)
    return Tensor.from_address(
        storage,
        tensor.data_ptr(),
        code_of(tensor.dtype),
        tensor.shape,
        tensor.stride(),
        gpu,
        stream,
        is_own,
    )


@functools.cache
def _torch_reader() -> TorchReader:
    return TorchReader(sys.modules["torch"])


def from_plain_torch(x: Any) -> Tensors | None:
    """Of a list or a tuple of ordinary tensors on the host, all at once."""
    if type(x) in (list, tuple) and x and is_torch(x[0]):
        return _torch_reader().read_list(x)
    return None


def numpy_items(results: list[Any]) -> list[Any]:
    """Those of Tensors are arrays already, unless NumPy may not hold them."""
    return [to_numpy(item) if type(item) is Tensor else item for item in results]


def torch_items(results: list[Any]) -> list[Any]:
    wrap = sys.modules["torch"].from_numpy
    return [to_torch(item) if type(item) is Tensor else wrap(item) for item in results]


def _kind_of_producer(array: Any) -> Kind:
    root = type(array).__module__.partition(".")[0]
    if root == "tensorflow":
        from_capsule = importlib.import_module(root).experimental.dlpack.from_dlpack
        return lambda tensor: from_capsule(tensor.to_dlpack().__dlpack__())
    has_namespace = hasattr(array, "__array_namespace__")
    library = array.__array_namespace__() if has_namespace else sys.modules.get(root)
    from_dlpack = getattr(library, "from_dlpack", None)
    if from_dlpack is None:
        return to_any
    return lambda tensor: from_dlpack(tensor.to_dlpack())


def _from_producer(array: Any) -> Tensor:
    on_gpu = array.__dlpack_device__()[0] in _CUDA_DEVICES
    stream = {"stream": _DEFAULT_STREAM} if on_gpu else {}
    try:
        # Only a capsule with a version says whether its memory is read-only.
        capsule = array.__dlpack__(max_version=_DLPACK_VERSION, **stream)
    except TypeError:  # How a producer from before that version answers.
        capsule = array.__dlpack__(**stream)
    # The arrays of JAX and TensorFlow must never change.
    return Tensor.from_dlpack(
        capsule, hasattr(array, "__setitem__") and not hasattr(array, "at")
    )


def from_array(x: Any) -> tuple[Tensor, Kind]:
    """Shares the memory of `x` wherever that holds its values as they are."""
    if type(x) is np.ndarray:
        return _from_numpy(x), to_numpy
    if is_torch_tensor(x):
        return _from_torch(x), to_torch
    if isinstance(x, np.generic):
        return _from_numpy(np.asarray(x), is_own=False), to_numpy_scalar
    _check_meaning(x)
    if isinstance(x, np.ndarray):
        return _from_numpy(x), to_numpy
    if hasattr(x, "__dlpack__"):
        return _from_producer(x), _kind_of_producer(x)
    if hasattr(x, "__array__"):
        return _from_numpy(np.asarray(x), is_own=False), to_numpy
    raise TypeError(f"a {type(x).__name__} is no tensor, number or nest of them")
