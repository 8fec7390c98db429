"""What the SDK's errors, status and dumps say of hangs and of silent faults."""

import json
import re
import stat
import time

import muster
import numpy as np
import pytest
from jobs import Project, on_each_layout
from replicas import MUSTER, PATIENCE, Replicas, fails, output_of

DATA = """
    import time

    class Data:
        def __getitem__(self, stuck):
            secret = "a variable's value"
            if stuck:
                time.sleep(600)
            return 1.0
"""
HANG = """
    import os
    import muster
    from data import Data

    def main(group):
        for step in range(3):
            x = Data()[(group.rank, step) == (1, 2)]
            if (group.rank, step) == (0, 2):
                print(os.environ["MUSTER_ADDRESS"])
            group.all_reduce(x, timeout=float(os.environ["WAIT"]) if step == 2 else 60)

    with muster.connect() as group:
        try:
            main(group)
        except muster.Timeout as error:
            print(error.ranks, error)
            os._exit(1)
"""


@on_each_layout
def test_a_timeout_and_its_dump_say_where_the_absent_rank_is(tmp_path, devices):
    job = Project(tmp_path, train=HANG, data=DATA)
    (said, _, _), _ = job.run(devices, status=1, WAIT="0.5")
    stuck = f"{job.site('sleep', 'data.py')} (`__getitem__`)"
    call = job.site("all_reduce")
    assert "[1] Timeout in all_reduce #3" in said
    assert f"its last was all_reduce #2 at {call}" in said
    assert f"{stuck}\n      {job.site('Data()[')} (`main`)\n" in said
    assert f"ranks 0, 2: in all_reduce #3 at {call}" in said

    lead = f"rank 1 is in {stuck}; ranks 0, 2 wait in all_reduce at {call}"
    assert job.explain().splitlines()[0] == lead
    assert json.loads(job.explain("--json"))["summary"] == lead
    dumps = sorted((tmp_path / "logs").iterdir())
    assert len(dumps) == devices.count(";") + 1
    assert stat.S_IMODE((tmp_path / "logs").stat().st_mode) == 0o700
    for dump in dumps:
        assert stat.S_IMODE(dump.stat().st_mode) == 0o600
        assert "a variable's value" not in dump.read_text()

    if len(dumps) > 1:
        dumps[0].unlink()
        explained = job.explain()
        assert explained.splitlines()[0] == lead
        assert "No dump from worker:0." in explained


def test_status_and_the_warning_show_stacks_while_the_job_hangs(tmp_path):
    job = Project(tmp_path, train=HANG, data=DATA)
    stuck = f"{job.site('sleep', 'data.py')} (`__getitem__`)"
    call = job.site("all_reduce")
    with job.start("1;2", WAIT="600") as process:
        address = process.stdout.readline().split()[-1]
        warning = next(line for line in process.stderr if "has not made" in line)
        assert f"it is in {stuck}" in warning

        status = (MUSTER, "status", "--stacks", "--address", address)
        text = output_of(*status)
        assert f"arrived: ranks 0, 2, at {call}\n" in text
        assert re.search(rf"ranks 0, 2: waits in all_reduce #3 .*\n +{call} ", text)
        assert f"rank 1: is in {stuck}\n" in text
        (cluster,) = json.loads(output_of(*status, "--json"))["clusters"]
        frame = cluster["workers"][1]["devices"][0]["stack"]["frames"][0]
        assert frame == {"file": "data.py", "line": 7, "function": "__getitem__"}

        trace = json.loads(output_of(MUSTER, "trace", "--address", address))
        slices = [x["args"] for x in trace["traceEvents"] if x.get("cat") == "call"]
        assert sorted(x["status"] for x in slices) == ["OK"] * 6 + ["PENDING"] * 2
        for details in slices:
            assert (details["site"], details["dtypes"]) == (call, ["float64"])
            assert details["shapes"] == [[]]


def told(tmp_path, devices, body, **variables):
    """Runs `body` on three ranks, and returns the job and rank 0's error."""
    train = f"""
import ctypes, os, signal, time
import muster, numpy as np

with muster.connect() as group:
    rank = group.rank
    group.barrier()
    try:
        {body.strip()}
    except muster.Error as error:
        print(type(error).__name__, error.ranks, error)
        if rank == 0:
            os._exit(1)
"""
    job = Project(tmp_path, train=train)
    return job, job.run(devices, status=1, **variables)[0][0]


@on_each_layout
def test_a_rank_that_holds_the_gil_and_one_that_is_stopped(tmp_path, devices):
    job, said = told(
        tmp_path,
        devices,
        """
        if rank == 1:
            ctypes.PyDLL(None).sleep(600)
        if rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        group.barrier(timeout=0.5)
        """,
    )
    assert said.startswith("Timeout [1, 2]")
    assert re.search(r"rank 1 .*holds the GIL\n  rank 2 .*is stopped", said)
    assert job.explain().startswith("rank 1 holds the GIL; rank 2 is stopped")


@on_each_layout
def test_a_cycle_across_groups_is_a_deadlock(tmp_path, devices):
    job, said = told(
        tmp_path,
        devices,
        """
        pair = group.subgroup([1, 2], "pair") if rank else None
        if rank == 0:
            group.recv(1, timeout=1)
        if rank == 1:
            pair.all_reduce(1, async_op=True).result()
        group.send(1, 0)
        """,
    )
    assert said.startswith("Timeout [0, 1, 2]")
    assert "deadlock: rank 0 waits for rank 1, which waits for rank 2, which" in said
    assert f'all_reduce #1 of group "pair" at {job.site("pair.all_reduce")}' in said
    assert "or any other" not in said
    assert job.explain().startswith(f"rank 0 waits in recv at {job.site('recv')}; ")


@on_each_layout
def test_a_rank_that_only_listens_for_another_is_in_no_deadlock(tmp_path, devices):
    job, said = told(
        tmp_path,
        devices,
        """
        if rank == 1:
            listener = group.recv(0, async_op=True)
            time.sleep(600)
        group.barrier(timeout=0.5)
        """,
    )
    assert said.startswith("Timeout [1]") and "deadlock" not in said
    assert f"it is in {job.site('sleep(')}" in said
    assert job.explain().startswith(f"rank 1 is in {job.site('sleep(')}")


@pytest.mark.parametrize(
    "beside",
    [
        "early = group.recv(2, async_op=True)",
        "Thread(target=group.recv, args=[0], daemon=True).start()",
        "Thread(target=lambda: (alone.barrier(), idle()), daemon=True).start()",
    ],
    ids=["early receive", "listening thread", "thread with a group"],
)
def test_what_a_stuck_rank_does_on_the_side_does_not_hide_it(tmp_path, beside):
    job, said = told(
        tmp_path,
        "1;2",
        f"""
        from threading import Event, Thread
        idle = Event().wait
        if rank == 2:
            idle()
        pair = group.subgroup([0, 1])
        if rank == 1:
            alone = group.subgroup([1])
            {beside}
            time.sleep(600)
        pair.barrier(timeout=0.5)
        """,
    )
    assert said.startswith("Timeout [1]") and "deadlock" not in said
    assert f"it is in {job.site('sleep(')}" in said


@on_each_layout
def test_a_nan_names_its_rank_and_its_leaf(tmp_path, devices):
    job, said = told(
        tmp_path,
        devices,
        """
        w = np.ones((2, 3), "float32")
        w[1, 2] = np.nan if rank == 2 else 0
        group.all_reduce({"loss": 0.5, "w": w})
        """,
        MUSTER_CHECK="finite",
    )
    assert said.startswith("Mismatch [2]")
    assert "x['w'], float32[2,3], is not finite: it has a NaN at [1,2]" in said
    assert "a NaN at [1,2]" in job.explain()


@on_each_layout
def test_swapped_calls_of_one_shape_differ_in_their_sites(tmp_path, devices):
    job, said = told(
        tmp_path,
        devices,
        """
        mean_loss = lambda: group.all_reduce(0.25, "mean")
        mean_accuracy = lambda: group.all_reduce(0.75, "mean")
        for call in [mean_loss, mean_accuracy][:: -1 if rank == 1 else 1]:
            call()
        """,
        MUSTER_CHECK="sites,finite",
    )
    loss, accuracy = job.site("0.25"), job.site("0.75")
    assert said.startswith("Mismatch [1] Site mismatch in all_reduce #2")
    assert re.search(rf"all_reduce #2 at {loss} +all_reduce #2 at {accuracy}", said)


@on_each_layout
def test_check_equal_names_the_rank_that_has_drifted(tmp_path, devices):
    _, said = told(
        tmp_path,
        devices,
        """
        state = {"step": 3, "mode": "train", "w": [np.arange(9.0), np.ones(2)]}
        group.check_equal(state)
        state["w"][1][0] += 1e-12 * (rank == 0)
        group.check_equal(state)
        """,
    )
    assert said.startswith("Mismatch [0] Value mismatch in check_equal #3")
    assert "x['w'][1] must be equal" in said


def test_check_equal_takes_any_nest_and_waits_for_calls_that_write_it(trio):
    @trio.each
    def _(group):
        x = np.full(1_000_000, group.rank, "float32")
        handle = group.all_reduce(x, out=x, async_op=True)
        group.check_equal([x, x[::-2]])
        handle.result()
        for same in (None, "text", 2**70, [], {}, (1, 2.5), np.float16("nan")):
            group.check_equal(same)
        for usual, odd in [(1, 2), (1, 1.0), ("a", "b"), ([1, 2], [1, 2, 3])]:
            with fails(muster.Mismatch, [2], "mismatch in check_equal"):
                group.check_equal(odd if group.rank == 2 else usual)


def test_names_of_files_and_functions_stay_plain_text(tmp_path):
    job, said = told(
        tmp_path,
        "1;2",
        r"""
        code = "def f():\n group.barrier(timeout=0.5) if rank != 1 else time.sleep(600)"
        exec(compile(code, 'a\x1b[2J\n"é\udcff\u202e.py', "exec"))
        f.__code__ = f.__code__.replace(co_name="f\x07\r")
        f()
        """,
    )
    name = r'a\x1b[2J\x0a"é\udcff\xe2\x80\xae.py:2'
    summary = json.loads(job.explain("--json"))["summary"]
    for text in (said, job.explain(), summary):
        assert rf"{name} (`f\x07\x0d`)" in text and f"at {name}" in text
        assert text.replace("\n", "").isprintable()


def test_a_strategys_calls_have_the_programs_sites():
    with muster.Strategy("mirrored", ["cpu:0", "cpu:1"]) as strategy:
        v = muster.Variable(strategy, 0.0, aggregation="sum")
        values = strategy.distribute(lambda rank: np.ones(rank + 1))
        for call in (
            lambda: strategy.reduce(values),
            lambda: strategy.run(lambda _, x: v.assign(x), values),
        ):
            site = f"test_debugging.py:{call.__code__.co_firstlineno}"
            with pytest.raises(muster.Mismatch, match=site):
                call()


def test_a_mismatchs_dump_lasts_until_a_break(tmp_path, monkeypatch):
    def dumped(text):
        deadline = time.monotonic() + PATIENCE
        while not any(text in x.read_text() for x in tmp_path.glob("muster-*")):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return output_of(MUSTER, "explain", tmp_path)

    def mismatch(group, name):
        with pytest.raises(muster.Mismatch):
            group.all_reduce(np.ones(group.rank + 1), name=name)

    monkeypatch.setenv("MUSTER_DUMP_DIR", str(tmp_path))
    with Replicas([2]) as replicas:
        replicas.each(lambda group: (group.reform(), group.barrier()))
    assert not list(tmp_path.iterdir())

    with Replicas([2]) as replicas:
        pairs = replicas.each(lambda group: group.subgroup([0, 1]))
        for name in ("first", "second"):
            replicas.each(lambda group, name=name: mismatch(group, name))
            assert dumped(name).startswith("rank 1 is at fault in all_reduce at ")
        pairs[1].abort("the reason")
        assert dumped("the reason").startswith("rank 1 has aborted after all_reduce")
        replicas.each(lambda group: mismatch(group, "third"))
    explained = output_of(MUSTER, "explain", tmp_path)
    assert "the reason" in explained and "Shape mismatch" not in explained
