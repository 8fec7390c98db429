"""All-reduces that the replicas of one worker fold among themselves."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import muster
import numpy as np
import pytest
from replicas import PATIENCE, Replicas, assert_same, fails, script, started

LENGTH = 700_001


def areas():
    """The permissions of this process's mappings of fold areas."""
    maps = Path("/proc/self/maps").read_text()
    return re.findall(r" (\S{4}) .*memfd:muster-fold", maps)


def start_folding(group):
    """The first large call has the area mapped, and those after it use that."""
    group.all_reduce(np.zeros(LENGTH))
    group.barrier()


@pytest.fixture(scope="module", params=[2, 3])
def replicas(request):
    with Replicas([request.param]) as replicas:
        replicas.each(start_folding)
        assert areas().count("rw-s") >= request.param
        yield replicas


def input_of(rank, dtype):
    return (np.random.default_rng(rank).normal(size=LENGTH) * 9).astype(dtype)


@pytest.mark.parametrize("op", ["sum", "mean", "max"])
@pytest.mark.parametrize("dtype", ["float32", "int8", ml_dtypes.bfloat16])
def test_the_bits_are_those_of_a_small_call(replicas, dtype, op):
    @replicas.each
    def _(group):
        tensor = input_of(group.rank, dtype)
        pieces = [group.all_reduce(x, op) for x in np.array_split(tensor, 90)]
        assert_same(group.all_reduce(tensor, op), np.concatenate(pieces))


def test_a_thread_that_flushes_subnormals_does_not_change_the_bits(replicas):
    torch = pytest.importorskip("torch")
    tiny = np.ones(LENGTH, np.int32).view(np.float32)

    @replicas.each
    def _(group):
        assert torch.set_flush_denormal(True)
        try:
            total = group.all_reduce(tiny)
            assert (tiny + tiny).view(np.int32)[0] == 0  # Its own mode is back.
        finally:
            torch.set_flush_denormal(False)
        assert (total.view(np.int32) == group.size).all()


def test_lists_and_strided_tensors_in_place(replicas):
    size = len(replicas.groups)

    def nest_of(rank):
        wide = input_of(rank, np.int64)
        return [wide[::2], input_of(rank, np.int32), np.array([rank]), wide[1::2]]

    expected = [sum(x) for x in zip(*map(nest_of, range(size)), strict=True)]

    @replicas.each
    def _(group):
        nest = nest_of(group.rank)
        group.all_reduce(nest, out=nest)
        for actual, wanted in zip(nest, expected, strict=True):
            assert_same(actual, wanted)


def test_calls_of_several_groups_may_come_in_any_order():
    with Replicas([3]) as replicas:

        @replicas.each
        def _(group):
            members = [x for x in ([0, 1], [1, 2], [0, 2]) if group.rank in x]
            groups = [group, *(group.subgroup(x) for x in members)]
            for each in groups:
                start_folding(each)
            order = groups[:: 1 if group.rank % 2 else -1]
            calls = [
                (x, turn, x.all_reduce(np.full(LENGTH, turn), async_op=True))
                for turn in range(4)
                for x in order
            ]
            for each, turn, call in calls:
                assert (call.result() == turn * each.size).all()


def test_others_regions_are_read_only_and_go_with_the_group():
    before = areas()
    with Replicas([2]) as replicas:
        replicas.each(start_folding)
        assert sorted(areas()) == sorted(before + ["r--s", "rw-s"] * 2)
        replicas.each(lambda group: group.reform())
        assert areas() == before


# It stops in the middle of a fold, when its output has begun to change.
VICTIM = """
    import os, signal
    group = muster.connect(**{options})
    group.all_reduce(np.zeros({length}))
    group.barrier()
    tensor = np.ones(2**25, np.float32)
    call = group.all_reduce(tensor, out=tensor, async_op=True)
    while tensor[0] == 1:
        pass
    os.kill(os.getpid(), signal.{stop})
    try:
        call.result()
    except muster.Error as error:
        print(type(error).__name__)
"""


def run_victim(cluster, stop):
    options = cluster.options_for(2)
    return started(*script(VICTIM.format(options=options, length=LENGTH, stop=stop)))


@pytest.mark.parametrize(
    ("stop", "error", "text"),
    [
        ("SIGKILL", muster.PeerLost, "died"),
        ("SIGSTOP", muster.Timeout, "has stopped passing its tensors"),
    ],
)
def test_a_replica_that_stops_is_blamed_and_harms_no_later_call(stop, error, text):
    with muster.LocalCluster([3]) as cluster, run_victim(cluster, stop) as victim:

        def survive(rank):
            with muster.connect(**cluster.options_for(rank)) as group:
                start_folding(group)
                with fails(error, [2], text):
                    group.all_reduce(np.ones(2**25, np.float32), timeout=3)
                group.reform(min_size=2, exclude=[2])
                start_folding(group)
                if rank == 0 and stop == "SIGSTOP":
                    victim.send_signal(signal.SIGCONT)
                for turn in range(50):
                    assert (group.all_reduce(np.full(LENGTH, turn)) == 2 * turn).all()

        with ThreadPoolExecutor(2) as threads:
            list(threads.map(survive, range(2)))
        said = victim.communicate(timeout=PATIENCE)[0]
        assert said in (("Timeout\n", "PeerLost\n") if stop == "SIGSTOP" else ("",))


def test_a_replica_that_cannot_map_the_area_takes_the_daemons_path():
    with muster.LocalCluster([2]) as cluster:
        program = f"""
            import resource
            group = muster.connect(**{cluster.options_for(1)})
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
            for turn in range(3):
                print(group.all_reduce(np.ones({LENGTH}))[-1])
        """
        with (
            started(*script(program)) as process,
            muster.connect(**cluster.options_for(0)) as group,
        ):
            for _ in range(3):
                assert (group.all_reduce(np.ones(LENGTH)) == 2).all()
            assert process.communicate(timeout=PATIENCE)[0] == "2.0\n" * 3
