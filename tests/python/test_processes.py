"""Ctrl-C, forks and the interpreter's exit, in processes of their own."""

import signal
import time

import muster
import pytest
from replicas import PATIENCE, fails, output_of, script, started

WAITS = {
    "a call": "group.all_reduce(np.ones(3))",
    "a handle": "group.barrier(async_op=True).result()",
    "a reform": "group.reform()",
    "a subgroup": "group.subgroup([0, 1])",
}


def expect_interruption(process):
    """The script has just said that it is about to wait."""
    assert process.stdout.readline() == "waits\n", process.stderr.read()
    with pytest.raises(Exception, match="timed out"):
        process.wait(0.3)
    start = time.monotonic()
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "interrupted\n"
    assert time.monotonic() - start < 1
    assert process.wait(PATIENCE) == 0


def waiting_in(before, wait):
    return script(f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        {before}
        try:
            print("waits")
            {wait}
        except KeyboardInterrupt:
            print("interrupted")
    """)


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_in_a_group(wait):
    with muster.LocalCluster([1, 1]) as cluster:
        connect = f"group = muster.connect(**{cluster.options_for(1)})"
        with (
            started(*waiting_in(connect, WAITS[wait])) as process,
            muster.connect(**cluster.options_for(0)) as group,
        ):
            expect_interruption(process)
            with fails((muster.Aborted, muster.PeerLost), [1], "rank 1"):
                group.barrier()


@pytest.mark.parametrize(
    ("before", "wait"),
    [
        (
            "cluster = muster.LocalCluster([2])",
            "muster.connect(**cluster.options_for(0))",
        ),
        (
            "cluster = muster.LocalCluster([1, 1]); own = cluster.options_for(0)",
            "muster.Strategy('multi_worker_mirrored', address=own['address'])",
        ),
        (
            "strategy = muster.Strategy('mirrored', 'cpu:0,cpu:1')",
            "strategy.run(lambda own: own.group.barrier() if own.rank "
            "else any(x for x in iter(lambda: 0, 1)))",
        ),
    ],
)
def test_ctrl_c_ends_other_waits(before, wait):
    with started(*waiting_in(before, wait)) as process:
        expect_interruption(process)


def test_forked_children_harm_nothing():
    program = """
        import multiprocessing, os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        cluster = muster.LocalCluster([2])
        other = __import__("concurrent.futures").futures.ThreadPoolExecutor(1)
        second = other.submit(muster.connect, **cluster.options_for(1))
        group, second = muster.connect(**cluster.options_for(0)), second.result()
        pending = group.all_reduce(np.ones(100_000), async_op=True)
        pending.add_done_callback(lambda _: None)

        if os.fork() == 0:
            for use in (group.barrier, pending.result):
                try:
                    use()
                except muster.Error as error:
                    print(error.code)
            with muster.connect() as own:
                print(own.all_reduce(5))
            sys.exit()  # With every finalizer.
        print(os.wait()[1])
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(abs, [-1, -2]))
        print(second.all_reduce(np.ones(100_000)).sum(), pending.result().sum())
    """
    assert output_of(*script(program)).splitlines() == [
        "FAILED_PRECONDITION",
        "FAILED_PRECONDITION",
        "5",
        "0",
        "[1, 2]",
        "200000.0 200000.0",
    ]


@pytest.mark.parametrize(
    "ending", ["pass", "raise SystemExit(0)", "del group, second, cluster"]
)
def test_exit_with_all_left_open(ending):
    program = f"""
        import concurrent.futures, threading, time
        cluster = muster.LocalCluster([1, 1])
        other = concurrent.futures.ThreadPoolExecutor(1)
        second = other.submit(muster.connect, **cluster.options_for(1))
        group, second = muster.connect(**cluster.options_for(0)), second.result()
        kept = group.empty(10)
        handle = group.all_reduce(np.ones(100_000), async_op=True)
        handle.add_done_callback(lambda _: None)
        strategy = muster.Strategy("mirrored", "cpu:0,cpu:1")
        lonely = muster.LocalCluster([2])
        running = threading.Barrier(3)

        def spin(replica):
            running.wait()
            while True:
                replica.group.all_reduce(np.ones(3))

        def quietly(function):
            try:
                function()
            except muster.Error:
                pass

        for wait in (
            group.barrier,
            lambda: muster.connect(**lonely.options_for(0)),
            lambda: strategy.run(spin),
        ):
            threading.Thread(target=quietly, args=[wait], daemon=True).start()
        running.wait()
        {ending}
    """
    with started(*script(program)) as process:
        # The daemons hold the pipes too, so this waits for them as well.
        assert process.communicate(timeout=PATIENCE) == ("", "")
    assert process.returncode == 0
