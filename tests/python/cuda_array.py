"""The least that a library of CUDA arrays does: float32 vectors, and DLPack."""

import ctypes
from ctypes import byref, c_char_p, c_int32, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np

_CUDA_DEVICE = 2
_FLOAT32 = 2 | 32 << 8 | 1 << 16  # The kind, the bits and the lanes.
_INFER_DIRECTION = 4


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("dtype", c_int32),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
        ("context", c_void_p),
        ("deleter", c_void_p),
    )


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_open_capsule = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_NAME = b"dltensor"


class Vector:
    """Every `step`-th element from the `first` on, of memory that `owner` keeps."""

    def __init__(self, address, gpu, length, first=0, step=1, owner=None):
        self.address, self.gpu, self.owner = address, gpu, owner
        self.length, self.first, self.step = length, first, step
        self._exported = []

    def __setitem__(self, *_):
        raise NotImplementedError  # It only shows that the array is mutable.

    def __dlpack_device__(self):
        return _CUDA_DEVICE, self.gpu

    def __dlpack__(self, stream):
        assert stream == 1
        shape, strides = (c_int64 * 1)(self.length), (c_int64 * 1)(self.step)
        head = self.address, _CUDA_DEVICE, self.gpu, 1, _FLOAT32
        self._exported.append(_ManagedTensor(*head, shape, strides, 4 * self.first))
        return _new_capsule(ctypes.addressof(self._exported[-1]), _NAME, None)


def from_dlpack(producer):
    capsule = producer.__dlpack__()
    tensor = _ManagedTensor.from_address(_open_capsule(capsule, _NAME))
    assert (tensor.device_type, tensor.ndim) == (_CUDA_DEVICE, 1)
    assert tensor.dtype == _FLOAT32
    address = tensor.data + tensor.byte_offset
    return Vector(address, tensor.device_id, tensor.shape[0], owner=capsule)


class Runtime:
    def __init__(self, path, gpu):
        self._cuda, self._gpu = ctypes.CDLL(path), gpu
        assert self._cuda.cudaSetDevice(gpu) == 0

    def _copy(self, target, source, length):
        """On the default stream."""
        arguments = c_void_p(target), c_void_p(source), c_size_t(4 * length)
        assert self._cuda.cudaMemcpyAsync(*arguments, _INFER_DIRECTION, None) == 0

    def upload(self, values):
        """It returns before the copy has run."""
        values, address = np.array(values, np.float32), c_void_p()
        assert self._cuda.cudaMalloc(byref(address), c_size_t(values.nbytes)) == 0
        self._copy(address.value, values.ctypes.data, len(values))
        return Vector(address.value, self._gpu, len(values), owner=values)

    def download(self, vector):
        values = np.empty(vector.length, np.float32)
        self._copy(values.ctypes.data, vector.address, vector.length)
        assert self._cuda.cudaStreamSynchronize(None) == 0
        return values.tolist()

    def free(self, vector):
        assert self._cuda.cudaFree(c_void_p(vector.address)) == 0
