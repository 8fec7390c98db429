"""Replicas for tests: on threads of this process, or in processes of their own."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import muster
import numpy as np
import pytest

PATIENCE = 120
ROOT = Path(__file__).parents[2]
MUSTER = str(Path(sys.executable).with_name("muster"))


class Replicas(contextlib.ExitStack):
    def __init__(self, devices):
        super().__init__()
        self.cluster = self.enter_context(muster.LocalCluster(devices))
        self.threads = self.enter_context(ThreadPoolExecutor(self.cluster.size))
        options = map(self.cluster.options_for, range(self.cluster.size))
        self.groups = list(
            self.threads.map(lambda each: muster.connect(**each), options)
        )
        for group in self.groups:
            self.enter_context(group)

    def each(self, function):
        """What function(group) returns on each rank. It may be a decorator."""
        return list(self.threads.map(function, self.groups))


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype.name == "bfloat16":
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)


@contextlib.contextmanager
def fails(kind, ranks, text):
    with pytest.raises(kind, match=text) as raised:
        yield
    assert raised.value.ranks == ranks


@contextlib.contextmanager
def started(*command, **options):
    """A process that leads a session, all of which ends with the block."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, start_new_session=True, **pipes, **options
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(15)
                process.kill()


def output_of(*command, status=0, **options):
    with started(*command, **options) as process:
        output, errors = process.communicate(timeout=3 * PATIENCE)
    assert process.returncode == status, output + errors
    return output


def script(text):
    return sys.executable, "-uc", "import muster, numpy as np\n" + textwrap.dedent(text)
