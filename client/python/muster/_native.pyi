from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import numpy.typing as npt

# A Tensor, a list or a dict of trees, or (values, indices, dense_shape). A whole
# tree may be (tree, Details). A result is a Tensor, or a list of the leaves.
_Tree: TypeAlias = Any
_Timeout: TypeAlias = float | timedelta | None
_Options: TypeAlias = dict[str, object]
_Failure: TypeAlias = tuple[str, str, list[int]]

VERSION: str
DTYPES: dict[str, int]

class Tensor:
    @staticmethod
    def from_numpy(array: npt.NDArray[Any], dtype: int, is_own: bool, /) -> Tensor: ...
    @staticmethod
    def from_address(
        owner: object,
        address: int,
        dtype: int,
        shape: Sequence[int],
        strides: Sequence[int],
        gpu: int | None,
        stream: int,
        is_own: bool,
        /,
    ) -> Tensor: ...
    @staticmethod
    def from_dlpack(capsule: object, is_own: bool, /) -> Tensor: ...
    @staticmethod
    def refusing(reason: str, /) -> Tensor: ...
    @property
    def dtype(self) -> int: ...
    @property
    def on_gpu(self) -> bool: ...
    def copy(self) -> Tensor: ...
    def to_host(self) -> Tensor: ...
    def to_numpy(self) -> npt.NDArray[Any]: ...
    def to_dlpack(self) -> Any: ...

def overlap(a: Tensor, b: Tensor, /) -> bool: ...
def check_outputs(outputs: list[Tensor], /) -> None: ...

class Tensors: ...

class Details:
    def __init__(
        self,
        labels: str,
        paths: Sequence[str],
        constant_paths: Sequence[str],
        flexible: Sequence[tuple[int, int, int, int]],
        note: str,
        is_list: bool,
        /,
    ) -> None: ...

def from_plain_numpy(x: object, /) -> Tensor | Tensors | None: ...

class TorchReader:
    def __init__(self, torch: object, /) -> None: ...
    def read_list(self, x: object, /) -> Tensors | None: ...

class Call:
    sizes: list[int]
    source: int
    def wait(self, seconds: float | None, /) -> bool: ...
    def cancel(self) -> None: ...
    def notify(self, token: int, /) -> None: ...
    def check(self) -> None: ...
    def result(self) -> _Tree: ...

class Group:
    rank: int
    size: int
    epoch: int
    committed: int
    device: str
    gpu: int | None
    def start(
        self,
        collective: str,
        x: _Tree,
        out: _Tree | None,
        options: _Options,
        waits: bool,
        /,
    ) -> Call: ...
    def gradient(
        self, collective: str, upstream: _Tree, options: _Options, /
    ) -> _Tree: ...
    def commit(self, options: _Options, /) -> bool: ...
    def empty(self, shape: Sequence[int], dtype: int, /) -> Tensor: ...
    def subgroup(
        self, ranks: Sequence[int], name: str, timeout: _Timeout, /
    ) -> Group: ...
    def assemble(self, key: int, size: int, timeout: _Timeout, /) -> Group: ...
    def reform(self, min_size: int | None, timeout: _Timeout, /) -> int: ...
    def count_joiners(self) -> int: ...
    def abort(self, reason: str, /) -> None: ...
    def close(self) -> None: ...

class LocalCluster:
    size: int
    @staticmethod
    def start(devices: Sequence[str], /) -> LocalCluster: ...
    def options_for(self, rank: int, /) -> dict[str, str]: ...

class Strategy:
    @staticmethod
    def create(
        arrangement: str, devices: Sequence[str], address: str, timeout: _Timeout, /
    ) -> Strategy: ...
    def describe(self) -> dict[str, Any]: ...
    def run(
        self,
        function: Callable[[int, Group], _Failure | None],
        on_signal: Callable[[], None],
        /,
    ) -> None: ...
    def combine(
        self,
        gathers: bool,
        values: list[_Tree],
        out: _Tree | None,
        options: _Options,
        /,
    ) -> tuple[_Tree, list[int]]: ...
    def canonical_device(self, device: str, scopes: Sequence[str], /) -> str: ...
    def close(self) -> None: ...

class Variable:
    name: str
    trainable: bool
    devices: list[str]
    dtype: str
    shape: list[int]
    @staticmethod
    def create(
        strategy: Strategy,
        initial: Tensor,
        name: str,
        synchronization: int,
        aggregation: int,
        trainable: bool | None,
        /,
    ) -> Variable: ...
    def read(self, scopes: Sequence[str], /) -> Tensor: ...
    def save(self) -> Tensor: ...
    def assign(self, value: Tensor, /) -> None: ...
    def assign_add(self, value: Tensor, /) -> None: ...
    def assign_sub(self, value: Tensor, /) -> None: ...

class Iterator:
    @staticmethod
    def create(
        strategy: Strategy,
        fetch: Callable[[int], list[Tensor] | _Failure | None],
        sharded: bool,
        /,
    ) -> Iterator: ...
    def next(self) -> list[list[Tensor]] | None: ...

def connect(
    address: str,
    device: str,
    timeout: _Timeout,
    shared_memory: bool,
    token: str,
    tls_dir: str,
    /,
) -> Group: ...
def join_daemon(
    variables: dict[str, str], is_extra: bool, timeout: _Timeout, /
) -> tuple[str, str]: ...
def address_of_interface(names: str, /) -> str: ...
def next_done() -> int: ...
def merge_call(
    merge: Callable[[list[Any]], _Failure | None], slot: object, /
) -> None: ...
def per_replica_batch_size(replicas: int, global_size: int, /) -> int: ...
