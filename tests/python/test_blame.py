"""Replicas that die, pause or are interrupted, in processes of their own."""

import contextlib
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import muster
import numpy as np
import pytest
from replicas import PATIENCE, Replicas, fails, script, started


def replica(cluster, rank, program):
    connect = f"group = muster.connect(**{cluster.options_for(rank)})\n"
    *command, text = script(program)
    imports, body = text.split("\n", 1)
    return started(*command, f"{imports}\n{connect}{body}")


RING = """
    import json, os, signal
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    try:
        for step in range(10**6):
            if (group.rank, step) == (2, 20):
                os.kill(os.getpid(), signal.SIGKILL)
            pending = group.recv(before, async_op=True)
            group.send(np.full(100_000 if step % 2 else 3, step), after)
            assert pending.result()[0] == step
    except muster.PeerLost as error:
        print(json.dumps([error.ranks, str(error)]))
        if group.rank == 1:
            os._exit(1)
"""


@pytest.mark.parametrize("devices", [[5], [1, 1, 1, 1, 1], [2, 3]])
def test_a_ring_names_the_one_that_died(devices):
    with muster.LocalCluster(devices) as cluster, contextlib.ExitStack() as stack:
        ring = [stack.enter_context(replica(cluster, r, RING)) for r in range(5)]
        outputs = [process.communicate(timeout=PATIENCE)[0] for process in ring]
    told = [json.loads(output) for output in outputs[:2] + outputs[3:]]
    assert told == [[[2], told[0][1]]] * 4
    assert "died" in told[0][1]


@pytest.mark.parametrize(
    ("devices", "count", "sender", "receiver"),
    [
        (
            [1, 1],
            10_000,
            lambda group, x: group.send(x, 1, async_op=True),
            "group.recv(0, async_op=True)",
        ),
        (
            [2],
            3000,
            lambda group, x: group.broadcast(x, async_op=True),
            "group.broadcast(x, async_op=True)",
        ),
    ],
    ids=["send", "broadcast"],
)
def test_a_paused_receiver_holds_its_sender_back(devices, count, sender, receiver):
    length = 128 * 1024 // 8
    program = f"""
        import os, signal
        x = np.empty({length}, np.int64)
        handles = [{receiver} for _ in range({count})]
        group.count_joiners()  # Its daemon has read all that.
        os.kill(os.getpid(), signal.SIGSTOP)
        print(all((handles.pop(0).result() == i).all() for i in range({count})))
    """
    with (
        muster.LocalCluster(devices) as cluster,
        replica(cluster, 1, program) as process,
        muster.connect(**cluster.options_for(0)) as group,
    ):
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        held_at = None
        try:
            for number in range(count):
                handle = sender(group, np.full(length, number, np.int64))
                if held_at is None and not is_done_within(handle, 1):
                    held_at = number
                    process.send_signal(signal.SIGCONT)
                handle.result()
        finally:
            process.send_signal(signal.SIGCONT)
        assert held_at is not None
        assert held_at * length * 8 < 256 << 20
        assert process.communicate(timeout=PATIENCE)[0] == "True\n"


def is_done_within(handle, seconds):
    with contextlib.suppress(TimeoutError):
        handle.result(seconds)
    return handle.done()


@contextlib.contextmanager
def interrupted():
    """Ends the block with Ctrl-C, a moment after it has begun."""
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_all_reach_the_next_epoch_after_an_interrupted_reform():
    with Replicas([1, 1]) as replicas:
        first, second = replicas.groups
        with interrupted():
            first.reform()
        second.reform()
        replicas.each(lambda group: group.reform(timeout=10))
        assert replicas.each(lambda group: (group.epoch, group.all_reduce(1))) == [
            (3, 2),
            (3, 2),
        ]


def test_a_repeated_reform_joins_those_who_have_gone_on():
    with Replicas([1, 1]) as replicas:
        first, second = replicas.groups
        with interrupted():
            first.reform()
        second.reform()
        pending = second.all_reduce(1, async_op=True)
        first.reform()
        assert (first.epoch, first.all_reduce(1), pending.result()) == (2, 2, 2)


def test_a_repeated_reform_meets_the_others_first():
    with Replicas([1, 1]) as replicas:
        with interrupted():
            replicas.groups[0].reform()
        replicas.each(lambda group: group.reform(timeout=4))
        assert replicas.each(lambda group: group.all_reduce(group.epoch)) == [4, 4]


def test_a_reform_takes_the_place_of_an_interrupted_one():
    with Replicas([1, 1]) as replicas:
        first, _ = replicas.groups
        with interrupted():
            first.reform()
        with fails(muster.Timeout, [1], "after 0.5 s"):
            first.reform(timeout=0.5)
        replicas.each(lambda group: group.reform())
        assert replicas.each(lambda group: group.all_reduce(1)) == [2, 2]


def test_ctrl_c_ends_an_assemble():
    with Replicas([1, 1]) as replicas, ThreadPoolExecutor(1) as thread:
        first, second = replicas.groups
        # The interrupted wait must end by itself, and not by its timeout.
        waiting = thread.submit(second.barrier, timeout=20)
        with interrupted():
            first.assemble(7, 2, timeout=40)
        first.barrier()
        waiting.result()


@pytest.mark.parametrize("ranks", [[0, 1, 1], [0, 1, 2], [0], [0, 1.5], [0, 2**70]])
def test_all_hear_of_a_bad_subgroup(ranks):
    with Replicas([1, 1]) as replicas:

        @replicas.each
        def _(group):
            with fails(muster.Mismatch, [1], "Bad argument in the creation"):
                group.subgroup(ranks if group.rank else [0, 1])
            assert group.subgroup([0, 1]).all_reduce(1) == 2
