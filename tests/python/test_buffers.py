"""No buffer is written twice at once, within a call or between calls.

Most tests make all of one rank's calls before any of the next, so that those are
sure to be in flight together.
"""

import contextlib
import fcntl
import os
import signal
import subprocess
import threading

import muster
import numpy as np
import pytest
from muster import _native
from replicas import PATIENCE, Replicas, assert_same, output_of, script

# The first rides in the roll call, and the second takes several segments.
SIZES = [6, 400_000]


@pytest.fixture
def pair():
    """A group of two that the test may break."""
    with Replicas([1, 1]) as replicas:
        yield replicas


def random_view(random, memory):
    dtype = np.dtype(random.choice(["i1", "i2", "f8"]))
    shape = random.integers(0, 6, random.integers(0, 4))
    strides = random.integers(-40, 41, len(shape))
    offset = int(random.integers(500, 560))
    return np.ndarray(shape, dtype, memory, offset, tuple(strides))


def test_the_native_overlap_is_exact():
    random, memory = np.random.default_rng(0), bytearray(1100)
    answers = []
    for _ in range(20_000):
        a, b = random_view(random, memory), random_view(random, memory)
        answers.append(_native.overlap(*map(_native.from_plain_numpy, (a, b))))
        assert answers[-1] == np.shares_memory(a, b)
    assert 2000 < sum(answers) < 18_000


def test_the_native_check_of_outputs():
    def check(*arrays):
        _native.check_outputs([_native.from_plain_numpy(x) for x in arrays])

    a = np.zeros((300, 3000))
    check()
    check(a[:0], a[:0], *a.T)
    for arrays in ((a, a), (a[5], a[:, 7]), (*a.T, a[7, 9:10])):
        with pytest.raises(muster.Mismatch, match="share memory"):
            check(*arrays)
    with pytest.raises(muster.Mismatch, match="make its elements overlap"):
        check(np.broadcast_to(a[0], (2, 3000)))


def test_a_forked_child_writes_to_its_own_copy_of_shared_memory():
    program = """
        import os
        group = muster.connect()
        x = group.empty(300_000, np.float64)
        x[:] = np.arange(300_000)
        if os.fork() == 0:
            print(x[-1], flush=True)
            x[:] = -1
            print(x[-1], flush=True)
            os._exit(0)
        print(os.wait()[1], group.all_reduce(x).sum() == np.arange(300_000).sum())
    """
    assert output_of(*script(program)).split() == ["299999.0", "-1.0", "0", "True"]


def test_shared_tensors_take_no_descriptors():
    program = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

        def run(group):
            tensors = [group.empty(20_000, np.int64) for _ in range(400)]
            for i, x in enumerate(tensors):
                x[:] = i + group.rank
            return [int(group.all_reduce(x, out=x).min()) for x in tensors[::399]]

        print(muster.LocalCluster([1, 1]).run(run))
    """
    assert output_of(*script(program)) == "[[1, 799], [1, 799]]\n"


@contextlib.contextmanager
def with_full_stderr(program):
    """A process whose stderr, and that of its daemons, nobody reads yet."""
    reader, writer = os.pipe()
    os.write(writer, b"." * fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": writer}
    with (
        open(reader) as errors,
        subprocess.Popen(
            script(program), text=True, start_new_session=True, **pipes
        ) as process,
    ):
        os.close(writer)
        limit = threading.Timer(PATIENCE, os.killpg, [process.pid, signal.SIGKILL])
        limit.start()
        try:
            yield process, errors
        finally:
            limit.cancel()
            os.killpg(process.pid, signal.SIGKILL)


def test_a_full_stderr_holds_up_neither_a_timeout_nor_ctrl_c():
    """A call warns after 10 s, on the stderr of its replica and of its daemon."""
    program = """
        import concurrent.futures, os, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        cluster = muster.LocalCluster([1, 1])
        other = concurrent.futures.ThreadPoolExecutor(1)
        second = other.submit(muster.connect, **cluster.options_for(1))
        group, second = muster.connect(**cluster.options_for(0)), second.result()
        both = other.submit(second.subgroup, [0, 1])
        subgroup, both = group.subgroup([0, 1]), both.result()
        timed = subgroup.barrier(timeout=11.5, async_op=True)
        timed.add_done_callback(lambda _: os.kill(os.getpid(), signal.SIGINT))
        try:
            group.barrier()
        except KeyboardInterrupt:
            print("interrupted")
        try:
            timed.result()
        except muster.Error as error:
            print(error.code, error.ranks)
        sys.stdin.read()
    """
    with with_full_stderr(program) as (process, errors):
        assert process.stdout.readline() == "interrupted\n"
        assert process.stdout.readline() == "DEADLINE_EXCEEDED [1]\n"
        assert any("muster: barrier" in line for line in errors)


@pytest.mark.parametrize("hint", ["auto", "ring"])
@pytest.mark.parametrize("values", [(4e4, 4e4, 0), (1e5, 1, -1e5), (6e4, 6e4, -6e4)])
def test_compression_never_overflows(trio, hint, values):
    @trio.each
    def _(group):
        x = np.ones(1_000_000, np.float32)
        x[700_000:] = values[group.rank]
        expected = np.where(np.arange(len(x)) < 700_000, 3, sum(values))
        options = {"hint": hint, "compression": "float16"}
        np.testing.assert_allclose(group.all_reduce(x, **options), expected, 2e-3)
        np.testing.assert_allclose(
            group.all_gather(group.reduce_scatter(x, **options)), expected, 2e-3
        )


def test_bfloat16_compression_never_overflows(pair):
    @pair.each
    def _(group):
        x = np.full(100_000, np.finfo(np.float32).max / 2, np.float32)
        assert_same(group.all_reduce(x, compression="bfloat16"), x + x)
