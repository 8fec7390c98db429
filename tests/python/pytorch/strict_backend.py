"""A double of an accelerator's backend, for tensors on the CPU. It is named "strict".

As with NCCL, a call returns at once and a wait does not block. Kernels run later, in
order, on a thread that stands for a stream. They pair up by their order alone, and
ranks that disagree get garbage. An abort on any rank ends every rank's kernels with
garbage. A send holds up its stream until it is received, unless it is in a batch.

It logs launches, releases and aborts, of all ranks in one order, to a file.
"""

import collections
import contextlib
import json
import os
import pickle
import queue
import threading
import time

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

GARBAGE = -777.0
DELEGATE = {"MUSTER_TORCH_DELEGATE": "cpu:strict"}

_log = None
_rank = None
_wire = None
_made = []
_may_run = threading.Event()
_may_run.set()
# A test may replace these.
before_launch = lambda: None  # noqa: E731
after_release = lambda _output: None  # noqa: E731
kernel_error = None


def register(job, has_own_wire=False):
    """Tensors travel through the group's store, unless it `has_own_wire`."""
    global _log, _rank, _wire
    _log, _rank = f"{job.folder}/strict.log", job.rank
    _wire = job.store if has_own_wire else None
    # Under the second name, muster treats it as it does NCCL's.
    for name in ("strict", "nccl-strict"):
        dist.Backend.register_backend(name, Strict, extended_api=True, devices=["cpu"])


def init(job, **options):
    """Registers it, and makes the world."""
    register(job)
    job.init(**options)


def note(event, *details):
    with open(_log, "a") as log:
        log.write(json.dumps([_rank, event, time.monotonic(), *details]) + "\n")


def events(event=None, rank=None):
    """Each as [rank, event, time, details...]."""
    with open(_log) as log:
        entries = [json.loads(line) for line in log]
    return [x for x in entries if event in (None, x[1]) and rank in (None, x[0])]


def launches(rank):
    return [name for *_, name in events("launch", rank)]


def await_event(event, rank=None, count=1):
    deadline = time.monotonic() + 60
    while not os.path.exists(_log) or len(events(event, rank)) < count:
        assert time.monotonic() < deadline, f"no {event} on rank {rank}"
        time.sleep(0.005)


def hold():
    """This rank's kernels do not start until `resume`."""
    _may_run.clear()


def resume():
    _may_run.set()


def read(tensor):
    """As a copy to the host: it waits for the streams, and knows of no error."""
    for backend in _made:
        backend._stream.join()
    return tensor.tolist()


def backends():
    return _made


class _AbortedError(Exception):
    pass


class _Work(dist.Work):
    def __init__(self, number, outputs):
        super().__init__()
        self.number, self.outputs = number, outputs
        self.has_ended = False
        self.error = None
        self.outcome = torch.futures.Future()

    def _release(self):
        if not self.has_ended:
            note("release", self.number)
        for output in self.outputs:
            after_release(output)
        if self.error:
            raise self.error

    def wait(self, timeout=None):
        self._release()
        return True

    def is_completed(self):
        return self.has_ended

    def get_future_result(self):
        return self.outcome

    def get_future(self):
        self._release()
        future = torch.futures.Future()
        future.set_result(self.outputs)
        return future


class Strict(dist.ProcessGroup):
    supports_coalescing = True
    supports_splitting = False

    def __init__(self, options, given_options):
        super().__init__(options.group_rank, options.group_size)
        self.given_options = given_options
        self.environment = dict(os.environ)
        self._error = ErrorType.SUCCESS
        self._me, self._size = options.group_rank, options.group_size
        self._store = options.store
        if _wire is not None:  # As NCCL's id does, its name comes through the store.
            if self._me == 0:
                options.store.set("id", os.urandom(8).hex())
            self._store = dist.PrefixStore(options.store.get("id").decode(), _wire)
        self._counts = collections.Counter()
        self._batch = None
        self._is_aborted = False
        self._stream = queue.Queue()
        _made.append(self)
        threading.Thread(target=self._run, daemon=True).start()

    def allreduce(self, tensors, opts):
        def kernel(key):
            yield self._put(f"{key}/{self._me}", tensors[0])
            terms = [self._get(f"{key}/{r}", tensors[0]) for r in range(self._size)]
            yield tensors[0].data.copy_(sum(terms))

        return self._launch("allreduce", tensors, kernel(self._next("all")))

    def broadcast(self, tensors, opts):
        def kernel(key, root):
            yield self._me == root and self._put(f"{key}/{root}", tensors[0])
            yield tensors[0].data.copy_(self._get(f"{key}/{root}", tensors[0]))

        return self._launch(
            "broadcast", tensors, kernel(self._next("all"), opts.rootRank)
        )

    def allgather(self, outputs, inputs, opts):
        def kernel(key):
            yield self._put(f"{key}/{self._me}", inputs[0])
            for rank, part in enumerate(outputs[0]):
                part.data.copy_(self._get(f"{key}/{rank}", part))

        return self._launch("allgather", outputs[0], kernel(self._next("all")))

    def send(self, tensors, to, tag):
        def kernel(key):
            yield self._put(key, tensors[0])
            yield self._await(f"{key}/taken")

        return self._launch("send", [], kernel(self._next(f"{self._me}>{to}", "send")))

    def recv(self, tensors, source, tag):
        def kernel(key):
            yield self._store.set(f"{key}/taken", "")
            yield tensors[0].data.copy_(self._get(key, tensors[0]))

        return self._launch("recv", tensors, kernel(self._next(f"{source}>{self._me}")))

    def _start_coalescing(self, device):
        assert self._batch is None
        self._batch = []

    def _end_coalescing(self, device):
        batch, self._batch = self._batch, None
        outputs = [x for tensors, _ in batch for x in tensors]
        return self._enqueue("batch", outputs, [kernel for _, kernel in batch])

    def get_error(self):
        return self._error

    def set_timeout(self, timeout):
        pass

    def abort(self):
        note("abort")
        self._is_aborted = True
        self._store.set("aborted", "")

    def shutdown(self):
        self._stream.join()
        note("shutdown")

    def _next(self, sequence, side=""):
        self._counts[sequence, side] += 1
        return f"{sequence}/{self._counts[sequence, side]}"

    def _launch(self, name, outputs, kernel):
        assert not self._is_aborted, "a launch after an abort"
        assert all(x.is_contiguous() for x in outputs)
        if self._batch is not None:
            return self._batch.append((outputs, kernel))
        return self._enqueue(name, outputs, [kernel])

    def _enqueue(self, name, outputs, kernels):
        before_launch()
        self._counts["launches"] += 1
        work = _Work(self._counts["launches"], outputs)
        note("launch", work.number, name)
        self._stream.put((work, kernels))
        return work

    def _run(self):
        while True:
            work, kernels = self._stream.get()
            try:
                while not _may_run.wait(0.005):
                    self._check_abort()
                if kernel_error:
                    raise kernel_error
                for kernel in kernels:  # None of a batch waits before all have begun.
                    next(kernel)
                for kernel in kernels:
                    list(kernel)
            except Exception as error:
                if not isinstance(error, _AbortedError):
                    work.error, self._error = error, ErrorType.COMM_ERROR
                for output in work.outputs:
                    output.data.fill_(GARBAGE)
            work.has_ended = True
            work.outcome.set_result(2 if work.error else 0)
            del work, kernels
            self._stream.task_done()

    def _check_abort(self):
        is_aborted = self._is_aborted
        with contextlib.suppress(RuntimeError):  # The store has gone.
            is_aborted = is_aborted or self._store.check(["aborted"])
        if is_aborted:
            raise _AbortedError

    def _put(self, key, tensor):
        self._store.set(key, pickle.dumps(tensor.detach().numpy()))

    def _await(self, key):
        while not self._store.check([key]):
            self._check_abort()
            time.sleep(0.002)

    def _get(self, key, like):
        self._await(key)
        found = torch.from_numpy(pickle.loads(self._store.get(key)))
        is_alike = (found.shape, found.dtype) == (like.shape, like.dtype)
        return found if is_alike else torch.full_like(like, GARBAGE)
