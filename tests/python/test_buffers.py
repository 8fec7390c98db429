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
from replicas import PATIENCE, Replicas, assert_same, fails, output_of, script

# The first goes inline, and the second takes several segments.
SIZES = [6, 400_000]


def part(rank, size, salt=0):
    return np.arange(size, dtype=np.float64) * (rank + 1) + salt


def total(size, salt=0):
    return sum(part(rank, size, salt) for rank in range(3))


def placed(group, values, memory):
    if memory == "plain":
        return values.copy()
    shared = group.empty(values.shape, values.dtype)
    shared[...] = values
    return shared


def results_of(handles):
    return [handle.result() for handle in handles]


@pytest.fixture
def pair():
    """A group of two that the test may break."""
    with Replicas([1, 1]) as replicas:
        yield replicas


COLLISIONS = {
    "a transpose": lambda a: [a, a.T],
    "the same gaps": lambda a: [a[::2], a[::2]],
    "the same": lambda a: [a, a],
    "a row and a column": lambda a: [a[1], a[:, 2]],
    "steps that meet": lambda a: [a.reshape(-1)[1::4], a.reshape(-1)[3::6]],
    "a reversal": lambda a: [a[:, :4], a[:, ::-1][:, :3]],
    "one byte": lambda a: [a.view(np.int8)[:, 7], a[:, 0]],
}


@pytest.mark.parametrize("views", COLLISIONS)
@pytest.mark.parametrize("axis", [None, 0])
def test_outputs_that_overlap_are_refused_everywhere(trio, views, axis):
    @trio.each
    def _(group):
        a = np.zeros((6, 6), np.int64)
        outs = COLLISIONS[views](a)
        inputs = [np.ones_like(out if axis is None else out[None]) for out in outs]
        with fails(muster.Mismatch, [1], "outputs 0 and 1 share memory"):
            group.all_reduce(inputs, axis=axis, out=outs if group.rank == 1 else None)
        assert not a.any()
        assert group.all_reduce(1) == 3


@pytest.mark.parametrize("size", SIZES)
def test_outputs_may_interleave(trio, size):
    @trio.each
    def _(group):
        a = np.zeros(2 * size)
        outs = [a[::2], a[1::2]]
        group.all_reduce([part(group.rank, size, i) for i in (0, 1)], out=outs)
        group.all_reduce(outs, "max", out=outs[::-1])
        assert_same(a, np.stack([total(size, 1), total(size)], 1).reshape(-1))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("memory", ["plain", "shared"])
@pytest.mark.parametrize("untied", [None, 1])
def test_a_tensor_that_comes_twice_is_reduced_once(trio, size, memory, untied):
    @trio.each
    def _(group):
        a = placed(group, part(group.rank, size), memory)
        x = [a, np.ones(3), a.copy() if group.rank == untied else a[:]]
        group.all_reduce(x, out=x)
        for each in x[::2]:
            assert_same(each, total(size))
        assert_same(x[1], np.full(3, 3.0))


def test_tied_weights_are_broadcast_and_sent(trio):
    torch = pytest.importorskip("torch")

    def state_of(seed):
        model = torch.nn.Sequential(
            torch.nn.Embedding(500, 90), torch.nn.Linear(90, 500, bias=False)
        )
        model[1].weight = model[0].weight
        model[0].weight.data = torch.arange(45_000.0).reshape(500, 90) + seed
        return model.state_dict()

    @trio.each
    def _(group):
        state = state_of(group.rank)
        group.broadcast(state, root=1, out=state)
        assert torch.equal(state["1.weight"], state_of(1)["0.weight"])
        if group.rank == 0:
            group.send(state_of(7), 2)
        elif group.rank == 2:
            group.recv(0, out=state)
            assert torch.equal(state["1.weight"], state_of(7)["0.weight"])


def test_a_tied_output_never_drops_a_tensor_that_differs(pair):
    a = np.zeros(4)
    sent = pair.groups[0].send([np.ones(4), np.arange(4.0)], 1, async_op=True)
    with fails(muster.Aborted, [1], "are one tensor, but their results differ"):
        pair.groups[1].recv(0, out=[a, a])
    sent.result()
    with fails(muster.Aborted, [1], "their results differ"):
        pair.groups[0].barrier()


@pytest.mark.parametrize("size", SIZES)
def test_the_root_of_a_broadcast_is_only_read(trio, size, tmp_path):
    np.save(tmp_path / "x.npy", part(4, size))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    expanded = np.broadcast_to(part(5, size), (2, size))

    @trio.each
    def _(group):
        for given in (mapped, expanded, mapped[::-2]):
            x = given if group.rank == 1 else np.zeros(given.shape)
            assert group.broadcast(x, root=1, out=x) is x
            np.testing.assert_array_equal(x, given)
        own = [mapped, expanded, mapped]
        xs = own if group.rank == 1 else [np.zeros(x.shape) for x in own]
        group.broadcast(xs, root=1, out=list(xs))
        np.testing.assert_array_equal(xs[2], mapped)
        with fails(muster.Mismatch, [0, 2], "out cannot be written in place"):
            group.broadcast(mapped, root=1, out=mapped)


def test_a_root_that_pytorch_takes_for_writable_is_not_written(tmp_path):
    pytest.importorskip("torch")
    np.save(tmp_path / "x.npy", part(0, 100_000))
    program = f"""
        import torch, warnings
        warnings.simplefilter("ignore")
        mapped = torch.from_numpy(np.load({str(tmp_path / "x.npy")!r}, mmap_mode="r"))

        def run(group):
            for given in (mapped, mapped[:5], mapped.expand(2, -1)):
                x = torch.zeros(given.shape).double() if group.rank else given
                y = torch.zeros(3)
                version = x._version
                group.broadcast(x, out=x)
                assert torch.equal(x, given)
                assert (x._version == version) == (group.rank == 0)
                group.broadcast([x, torch.ones(3)], out=[x, y])
                assert torch.equal(x, given) and y.sum() == 3

        muster.LocalCluster([1, 2]).run(run)
    """
    output_of(*script(program))


def test_a_root_may_not_write_over_what_it_keeps(trio):
    @trio.each
    def _(group):
        a, b = np.zeros(4), np.ones(4)
        with fails(muster.Mismatch, [0], "outputs 0 and 1 share memory"):
            group.broadcast([a, b], out=None if group.rank else [a, a])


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


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("memory", ["plain", "shared"])
def test_ordered_calls_take_turns_at_a_buffer(trio, size, memory):
    xs, handles = [], []
    for group in trio.groups:
        x = placed(group, part(group.rank, size), memory)
        xs.append(x)
        rows = muster.IndexedSlices(x[None], [0], (1, size))
        handles.append(
            [
                group.all_gather(x, async_op=True),
                group.all_reduce(x, out=x, async_op=True),
                group.barrier(async_op=True),
                group.all_reduce(x[::-1], out=x[::-1], async_op=True),
                group.all_reduce(x, axis=0, async_op=True),
                group.all_reduce(rows, async_op=True),
                group.broadcast(np.ones(1), out=x[-1:], async_op=True),
            ]
        )
    for x, own in zip(xs, handles, strict=True):
        gathered, _, _, _, summed, sparse, _ = results_of(own)
        assert_same(gathered, np.concatenate([part(r, size) for r in range(3)]))
        assert summed == 9 * total(size).sum()
        assert_same(sparse.values.sum(0), 9 * total(size))
        assert_same(x, np.append(3 * total(size)[:-1], 1))


def test_a_blocking_call_takes_its_turn_too(trio):
    @trio.each
    def _(group):
        x = part(group.rank, SIZES[1])
        group.all_reduce(x, out=x, async_op=True)
        assert_same(group.all_reduce(x), 3 * total(SIZES[1]))


def test_thousands_of_calls_take_turns(pair):
    counts = [np.zeros((1000, 2), np.int64) for _ in pair.groups]
    handles = []
    for group, x in zip(pair.groups, counts, strict=True):
        x[:, 0], x[:, 1] = np.arange(1000), group.rank
        for _ in range(3):
            for row in x:
                both = [row[:1], row[1:]]
                handles.append(group.all_reduce(both, out=both, async_op=True))
    results_of(handles)
    for x in counts:
        assert_same(x, np.stack([8 * np.arange(1000), np.full(1000, 4)], 1))


@pytest.mark.parametrize("others", [0, 20])
def test_other_calls_may_share_only_what_they_read(trio, others):
    """`others` is a number of calls that are in flight beside them."""
    first, second, third = trio.groups
    subgroups = trio.each(lambda group: group.subgroup([0, 1, 2]))
    busy = [first.send(np.ones(2), 2, tag=9, async_op=True) for _ in range(others)]
    x = part(0, 10)
    mine = [
        first.send(x, 1, async_op=True),
        first.all_reduce(x, async_op=True),
        first.broadcast(x, out=x, key=1, async_op=True),
        subgroups[0].broadcast(x, out=x, async_op=True),
    ]
    clash = "its output shares memory with the input of an unfinished"
    refused = [
        first.recv(1, out=x[9:], async_op=True),
        first.all_reduce(np.ones(5), out=x[::2], key=2, async_op=True),
        subgroups[0].all_reduce(x, out=x, async_op=True),
    ]
    assert_same(second.recv(0), x)
    with fails(muster.Mismatch, [0], clash):
        second.send(np.ones(1), 0)
    for group, subgroup in zip((second, third), subgroups[1:], strict=True):
        mine += [
            group.all_reduce(np.zeros(10), async_op=True),
            group.broadcast(np.zeros(10), key=1, async_op=True),
            subgroup.broadcast(np.zeros(10), async_op=True),
        ]
        refused += [
            group.all_reduce(np.ones(5), key=2, async_op=True),
            subgroup.all_reduce(np.ones(10), async_op=True),
        ]
    for result in results_of(mine)[1:]:
        assert_same(result, part(0, 10))
    for handle in refused:
        with fails(muster.Mismatch, [0], clash):
            handle.result()
    for handle in busy:
        third.recv(0, tag=9)
        handle.result()
    for subgroup in subgroups:
        subgroup.close()


def test_calls_in_flight_are_refused_just_if_they_overlap(pair):
    random = np.random.default_rng(1)
    memory = np.zeros((600, 203), np.int16)
    taken, handles, expected = [], [], []
    for key in range(1500):
        row, column = random.integers(0, memory.shape)
        rows, columns = random.choice([1, 2, 9, 40]), random.choice([1, 1, 3, 30])
        view = memory[row :: random.choice([1, 1, -1, 3])][:rows, column:][:, :columns]
        expected.append(any(np.shares_memory(view, other) for other in taken))
        if not expected[-1]:
            taken.append(view)
        call = pair.groups[0].all_reduce(view, out=view, key=key, async_op=True)
        handles.append((call, view.shape))
    refused = []
    for key, (call, shape) in enumerate(handles):
        with contextlib.suppress(muster.Mismatch):
            pair.groups[1].all_reduce(np.ones(shape, np.int16), key=key)
        try:
            call.result()
            refused.append(False)
        except muster.Mismatch:
            refused.append(True)
    assert refused == expected and 300 < sum(refused) < 1200
    assert memory.sum() == sum(view.size for view in taken)


def test_a_buffer_that_is_being_written_cannot_be_sent(pair):
    first, second = pair.groups
    x = np.ones(4)
    summed = first.all_reduce(x, out=x, async_op=True)
    sent = first.send(x, 1, async_op=True)
    for wait in (lambda: second.recv(0), sent.result):
        with fails(muster.Mismatch, [0], "the output of an unfinished all_reduce"):
            wait()
    second.all_reduce(np.ones(4))
    sent = first.send(summed.result(), 1, async_op=True)
    assert_same(second.recv(0), np.full(4, 2.0))
    sent.result()


def test_a_new_buffer_is_not_taken_for_an_input_that_was_dropped(pair):
    first, second = pair.groups
    mine = [first.all_reduce(np.ones(50), axis=0, async_op=True)]
    mine += [first.recv(1, out=np.empty(50), async_op=True) for _ in range(20)]
    for _ in range(20):
        second.send(np.ones(50), 0)
    assert second.all_reduce(np.ones(50), axis=0) == 100
    results_of(mine)


def start_two(group, **options):
    x = np.ones(4)
    return [
        group.all_reduce(x, out=x, async_op=True),
        group.all_reduce(x, out=x, async_op=True, **options),
    ]


def expect_failures(handles, *failure):
    for handle in handles:
        with fails(*failure):
            handle.result()


def test_a_call_that_waits_its_turn_times_out_on_the_absent(pair):
    handles = start_two(pair.groups[0], timeout=0.2)
    # The first call's own timeout is a minute, which the text would give.
    expect_failures(handles, muster.Timeout, [1], r"after \d(\.\d+)? s")


def test_a_call_that_waits_its_turn_can_be_cancelled(pair):
    handles = start_two(pair.groups[0])
    handles[1].cancel()
    expect_failures(handles, muster.Aborted, [0], "cancelled a call that waited")


def test_a_call_that_waits_its_turn_hears_of_a_loss(pair):
    handles = start_two(pair.groups[0])
    pair.groups[1].close()
    expect_failures(handles, muster.PeerLost, [1], "left before its first call")


def test_a_call_that_waits_its_turn_ends_with_its_group(pair):
    handles = start_two(pair.groups[0])
    pair.groups[0].close()
    for handle in handles:
        with pytest.raises(muster.Error):
            handle.result()


def test_a_call_that_waits_its_turn_stays_out_of_the_next_epoch(pair):
    x = np.ones(4)
    handles = [pair.groups[0].all_reduce(x, out=x, async_op=True) for _ in range(3000)]
    pair.each(lambda group: group.reform())
    assert pair.each(lambda group: group.all_reduce(group.rank + 1)) == [3, 3]
    for handle in handles:
        with pytest.raises(muster.PeerLost):
            handle.result()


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


def test_a_forked_child_does_not_see_later_writes_to_shared_memory():
    program = """
        import os
        group = muster.connect()
        x = group.empty(300_000, np.float64)
        x[:] = np.arange(300_000)
        written, say_written = os.pipe()
        if os.fork() == 0:
            os.read(written, 1)
            print((x == np.arange(300_000)).all(), flush=True)
            os._exit(0)
        x[:] = -1
        os.write(say_written, b"x")
        os.wait()
    """
    assert output_of(*script(program)).split() == ["True"]


def test_a_data_loaders_workers_share_one_copy_of_shared_memory():
    program = """
        import os, time

        def mebibytes(pid, field):
            with open(f"/proc/{pid}/smaps_rollup") as lines:
                return next(int(x.split()[1]) >> 10 for x in lines if field in x)

        group = muster.connect()
        x = group.empty(256 << 20, np.uint8)
        x[:] = 7
        forked, say_forked = os.pipe()
        children = []
        for index in range(4):
            x[0] = index
            if (child := os.fork()) == 0:
                os.read(forked, 1)
                os._exit(int(x[0] != index or x[1:].min() != 7))
            children.append(child)
        while mebibytes("self", "Anonymous") > 200:  # It drops its own share.
            time.sleep(0.05)
        print(sum(mebibytes(child, "Pss_Anon") for child in children) // 256)
        os.write(say_forked, b"1234")
        print(*(os.wait()[1] for _ in children))
    """
    assert output_of(*script(program)) == "1\n0 0 0 0\n"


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


def test_what_is_in_flight_does_not_change_a_result(pair):
    def start(group):
        x = np.full(100, 1 + 2**-13, np.float32)
        rows = muster.IndexedSlices(np.ones((50, 2)), np.zeros(50, np.int64), (1, 2))
        return [
            group.all_reduce(x, compression="float16", key=1, async_op=True),
            group.all_reduce(rows, key=2, async_op=True),
        ]

    def outcome():
        sums, rows, *_ = results_of(start(pair.groups[0]) + start(pair.groups[1]))
        return sums.tolist(), rows.indices.tolist()

    alone = outcome()
    assert alone[0] == [2 + 2**-12] * 100
    ballast = np.ones(1024, np.float32)
    sends = [pair.groups[0].send(ballast, 1, async_op=True) for _ in range(2100)]
    assert outcome() == alone
    for handle in sends:
        pair.groups[1].recv(0)
        handle.result()
