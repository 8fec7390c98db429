"""A replica that knows nothing of muster but its .proto files."""

import concurrent.futures
import itertools
import queue

import grpc
import numpy as np
from stubs import calls, worker, worker_grpc

# Seconds. Only a failing test waits this long.
PATIENCE = 30


class CallError(Exception):
    """Its argument is a muster.v1.Error."""


def together(sessions, act):
    """Runs act(session, rank) for all sessions at once, and returns the results."""
    with concurrent.futures.ThreadPoolExecutor(len(sessions)) as threads:
        return list(threads.map(act, sessions, itertools.count()))


def describe(collective, array, **fields):
    spec = calls.TensorSpec(dtype=array.dtype.name.upper(), shape=array.shape)
    return calls.Descriptor(collective=collective, inputs=[spec], **fields)


def empty_output(outcome):
    (spec,) = outcome.outputs
    return np.empty(tuple(spec.shape), calls.DType.Name(spec.dtype).lower())


def _runs(regions):
    for region in regions:
        for index in range(region.count):
            start = region.offset + index * region.stride
            yield slice(start, start + region.run)


class Session:
    """One stream, on which calls run one at a time."""

    def __init__(self, channel):
        self._requests = queue.SimpleQueue()
        self._stream = worker_grpc.WorkerStub(channel).Session(
            iter(self._requests.get, None), timeout=PATIENCE
        )
        self._ids = itertools.count(1000)
        # The kinds of the replies so far.
        self.seen = set()

    def send(self, **fields):
        self._requests.put(worker.Request(**fields))

    def receive(self):
        reply = next(self._stream)
        self.seen.add(reply.WhichOneof("kind"))
        return reply

    def attach(self):
        self.send(attach={})
        joined = self.receive().joined
        if joined.HasField("error"):
            raise CallError(joined.error)
        return joined

    def call(self, collective, array, **fields):
        """Leaves the input for the daemon to pull, and returns the output."""
        self.send(
            call={"id": next(self._ids), "call": describe(collective, array, **fields)}
        )
        source = array.tobytes()
        while not (reply := self.receive()).HasField("done"):
            if reply.HasField("planned"):
                output = empty_output(reply.planned.outcome)
                target = memoryview(output).cast("B")
            elif reply.HasField("pull"):
                self.send(
                    input={},
                    data=b"".join(source[run] for run in _runs(reply.pull.regions)),
                )
            elif reply.HasField("output"):
                data = memoryview(reply.data)
                for run in _runs(reply.output.regions):
                    size = run.stop - run.start
                    target[run], data = data[:size], data[size:]
        if reply.done.HasField("error"):
            raise CallError(reply.done.error)
        return output

    def close(self):
        """Closes this side, and returns what ending() does."""
        self._requests.put(None)
        return self.ending()

    def ending(self):
        """Waits for the stream's end, and returns its code and text."""
        try:
            for _ in self._stream:
                pass
        except grpc.RpcError as error:
            return error.code(), error.details()
        return grpc.StatusCode.OK, ""

    def cancel(self):
        self._stream.cancel()
        self._requests.put(None)
