"""Real workers that are too many for one hop, and so relay their rows."""

import json
import os
import signal

import muster
import numpy as np
import pytest
from replicas import MUSTER, Replicas, fails, output_of, script

DEVICES = [1] * 10 + [2]
SIZE = sum(DEVICES)


@pytest.fixture
def many():
    with Replicas(DEVICES) as replicas:
        yield replicas


def test_results_and_mismatches_are_as_in_a_small_group(many):
    @many.each
    def _(group):
        rank = group.rank
        assert group.all_gather([rank] * (rank % 3)) == [
            each for each in range(SIZE) for _ in range(each % 3)
        ]
        keys = [1, 2][:: 1 if rank % 2 else -1]
        calls = {
            key: group.all_reduce(np.full(100_000, key), key=key, async_op=True)
            for key in keys
        }
        assert all((call.result() == key * SIZE).all() for key, call in calls.items())
        with fails(muster.Mismatch, [7], "Shape mismatch"):
            group.all_reduce(np.zeros(1 + (rank == 7)))
        if most := group.split(0 if rank else None, key=-rank):
            assert most.all_gather([rank]) == list(range(SIZE - 1, 0, -1))


@pytest.mark.parametrize("key", [None, 5])
def test_an_absent_relay_is_blamed_alone(many, key):
    @many.each
    def _(group):
        if group.rank != 4:
            with fails(muster.Timeout, [4], "has not made the call"):
                group.barrier(key=key, timeout=1)


@pytest.fixture
def status(many, monkeypatch):
    options = many.cluster.options_for(0)
    monkeypatch.setenv("MUSTER_TOKEN", options["token"])
    command = [MUSTER, "status", "--json", "--address", options["address"]]
    return lambda: json.loads(output_of(*command))["clusters"][0]


def test_status_names_only_the_absent(many, status):
    calls = [x.barrier(async_op=True) for x in many.groups if x.rank != 4]
    for group in many.groups:
        group.count_joiners()  # Its daemon has read the call.
    (call,) = status()["groups"][0]["pending"]
    assert [each["rank"] for each in call["missing"]] == [4]
    many.groups[4].barrier()
    for each in calls:
        each.result()


def test_a_relay_that_freezes_with_a_table_is_no_deadlock(many, status):
    """Rank 5 is behind rank 4, and stays in a call that the others finish."""
    first = {x.rank: x.barrier(async_op=True, timeout=3) for x in many.groups[1:]}
    relay = status()["workers"][4]["pid"]
    behind = many.threads.submit(first[5].result)
    os.kill(relay, signal.SIGSTOP)
    try:
        many.groups[0].barrier()

        @many.each
        def _(group):
            if group.rank not in (4, 5):
                with fails(muster.Timeout, [4], "its worker does not answer"):
                    group.barrier(timeout=1)

        assert behind.exception() is not None
    finally:
        os.kill(relay, signal.SIGCONT)


def test_many_keyed_calls_in_flight_are_no_deadlock(many):
    @many.each
    def _(group):
        keys = [] if group.rank == 2 else [30] if group.rank == 7 else range(1, 31)
        calls = [group.barrier(key=key, async_op=True) for key in keys]
        if group.rank == 7:
            with pytest.raises(muster.Timeout):
                calls[0].result()
        elif group.rank != 2:
            with fails(muster.Timeout, [2], "has not made the call"):
                group.barrier(timeout=1)


def test_64_workers_form_and_reform_beside_busy_processes():
    program = """
        import os, signal
        with muster.connect() as group:
            assert group.all_reduce(1) == 64
            try:
                group.barrier()
                if group.rank == 9:
                    os.kill(os.getpid(), signal.SIGKILL)
                while True:
                    group.barrier()
            except muster.PeerLost as error:
                blamed = error.ranks
            group.reform(min_size=63)
            print(blamed, group.all_reduce(1))
    """
    run = MUSTER, "run", "--workers=64", "--keep-going", "--", *script(program)
    # In one session with the job, as some kernels share the cores out by session.
    crowd = """
        for core in $(seq "$(nproc)"); do
            while kill -0 $$; do :; done >&- 2>&- &
        done
        exec "$@"
    """
    output = output_of("sh", "-c", crowd, "sh", *run, status=128 + signal.SIGKILL)
    assert output.count("] [9] 63\n") == 63, output
