"""muster and its peers behind one interface. Each is imported only where it runs."""

import functools
import importlib
import json
import os
from collections.abc import Callable
from typing import Any
from unittest import mock


class Library:
    """Tensors are made from NumPy arrays and read as such, outside the timed calls."""

    rank: int
    size: int
    version: str

    def tensor(self, array: Any, memory: str = "plain") -> Any:
        return array.copy()

    def refill(self, tensor: Any, array: Any) -> Any:
        tensor[...] = array
        return tensor

    def sum(self, tensor: Any) -> Any:
        """In place, where the library can."""
        raise NotImplementedError

    def new_sums(self, tensors: list[Any]) -> list[Any]:
        raise NotImplementedError

    def gather(self, tensor: Any, axis: int) -> Any:
        raise NotImplementedError

    def trainer(self, network: Any, optimizer: Any) -> Callable[[Any, Any], None]:
        """What makes one step of a global batch, given the loss of some outputs."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class Muster(Library):
    def __init__(self, subgroups: int = 0) -> None:
        import muster

        self._group = muster.connect()
        ranks = range(self._group.size)
        self._idle = [self._group.subgroup(ranks, str(n)) for n in range(subgroups)]
        self.rank, self.size = self._group.rank, self._group.size
        self.version = f"muster {muster.__version__}"

    def tensor(self, array: Any, memory: str = "plain") -> Any:
        if memory == "plain":
            return array.copy()
        if memory == "torch":
            return importlib.import_module("torch").from_numpy(array.copy())
        return self.refill(self._group.empty(array.shape, array.dtype), array)

    def sum(self, tensor: Any) -> Any:
        return self._group.all_reduce(tensor, out=tensor)

    def new_sums(self, tensors: list[Any]) -> list[Any]:
        return self._group.all_reduce(tensors)

    def gather(self, tensor: Any, axis: int) -> Any:
        return self._group.all_gather(tensor, axis)

    def trainer(self, network: Any, optimizer: Any) -> Callable[[Any, Any], None]:
        """It is a job of its own, with a daemon on this host."""
        import muster.torch

        name = f"bench {self._group.broadcast(os.getpid())} {len(network[0].bias)}"
        with mock.patch.dict(os.environ, MUSTER_ADDRESS="", MUSTER_DEVICE=""):
            elastic = muster.torch.Elastic(
                network, optimizer, job=name, size=self.size, rank=self.rank
            )
        steps = elastic.steps(2**62)

        def step(batch: Any, loss_of: Any) -> None:
            next(steps)
            loss_of(elastic.module(elastic.share(batch))).backward()
            elastic.commit()

        return step


class Torch(Library):
    def __init__(self, backend: str) -> None:
        import torch

        if backend == "muster":
            import muster.torch  # noqa: F401
        self._torch, self._dist = torch, torch.distributed
        self._dist.init_process_group(backend)
        self.rank, self.size = self._dist.get_rank(), self._dist.get_world_size()
        self.version = f"PyTorch {torch.__version__}"

    def tensor(self, array: Any, memory: str = "plain") -> Any:
        return self._torch.from_numpy(array.copy())

    def refill(self, tensor: Any, array: Any) -> Any:
        tensor.numpy()[...] = array
        return tensor

    def sum(self, tensor: Any) -> Any:
        self._dist.all_reduce(tensor)
        return tensor

    def gather(self, tensor: Any, axis: int) -> Any:
        """The usual way: gather the lengths, pad to the longest, gather, and trim."""
        own = self._torch.tensor([tensor.shape[axis]])
        lengths = [int(length) for length in self._gather_equal(own)]
        shape = list(tensor.shape)
        shape[axis] = max(lengths)
        padded = tensor.new_empty(shape)
        padded.narrow(axis, 0, tensor.shape[axis]).copy_(tensor)
        parts = zip(self._gather_equal(padded), lengths, strict=True)
        return self._torch.cat([part.narrow(axis, 0, n) for part, n in parts], axis)

    def trainer(self, network: Any, optimizer: Any) -> Callable[[Any, Any], None]:
        model = self._torch.nn.parallel.DistributedDataParallel(network)

        def step(batch: Any, loss_of: Any) -> None:
            loss_of(model(batch.chunk(self.size)[self.rank])).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    def _gather_equal(self, tensor: Any) -> list[Any]:
        parts = [self._torch.empty_like(tensor) for _ in range(self.size)]
        self._dist.all_gather(parts, tensor)
        return parts

    def close(self) -> None:
        self._dist.destroy_process_group()


class DeepSpeed(Torch):
    """Its all-reduce for inference, through shared memory. It checks nothing."""

    def __init__(self) -> None:
        super().__init__("gloo")
        import deepspeed
        from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

        ShareMemCommBuilder().load().initialize(self.size, self.rank)
        self._sum = self._torch.ops.deepspeed.inference_all_reduce_
        self.version = f"DeepSpeed {deepspeed.__version__}"

    def sum(self, tensor: Any) -> Any:
        self._sum(tensor)
        return tensor


class Mpi(Library):
    def __init__(self) -> None:
        from mpi4py import MPI

        self._world, self._in_place = MPI.COMM_WORLD, MPI.IN_PLACE
        self.rank, self.size = self._world.rank, self._world.size
        self.version = MPI.Get_library_version().partition(",")[0]

    def sum(self, tensor: Any) -> Any:
        self._world.Allreduce(self._in_place, tensor)
        return tensor


class TensorFlow(Library):
    """Its calls are traced functions, which is its fast way. None works in place."""

    def __init__(self) -> None:
        import tensorflow as tf

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        self.rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
        self.size = strategy.num_replicas_in_sync
        self.version = f"TensorFlow {tf.__version__}"
        own = tf.distribute.get_replica_context
        place = tf.identity  # It gives an argument a device, without a copy.
        self._constant = tf.constant
        self._sum = tf.function(
            lambda x: strategy.run(lambda: own().all_reduce("sum", place(x)))
        )
        self._gather = tf.function(
            lambda x, axis: strategy.run(lambda: own().all_gather(place(x), axis))
        )

    def tensor(self, array: Any, memory: str = "plain") -> Any:
        return self._constant(array)

    def refill(self, tensor: Any, array: Any) -> Any:
        return self._constant(array)

    def sum(self, tensor: Any) -> Any:
        return self._sum(tensor)

    def gather(self, tensor: Any, axis: int) -> Any:
        return self._gather(tensor, axis)


LIBRARIES: dict[str, Callable[[], Library]] = {
    "muster": Muster,
    "muster with subgroups": functools.partial(Muster, subgroups=4096),
    "muster.torch": functools.partial(Torch, "muster"),
    "Gloo": functools.partial(Torch, "gloo"),
    "Gloo with DETAIL": functools.partial(Torch, "gloo"),
    "DeepSpeed": DeepSpeed,
    "MPI, shared memory": Mpi,
    "MPI, TCP": Mpi,
    "TensorFlow": TensorFlow,
}
