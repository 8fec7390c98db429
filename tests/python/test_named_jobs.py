"""Named jobs: on this host's own daemon, on standing ones, and under launchers."""

import contextlib
import json
import os
import queue
import signal
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import muster
import pytest
from replicas import MUSTER, PATIENCE, ROOT, fails, output_of, script, started


def together(*functions):
    """What each returns or raises, on threads of their own."""

    def outcome(function):
        try:
            return function()
        except muster.Error as error:
            return error

    with ThreadPoolExecutor(len(functions)) as threads:
        return list(threads.map(outcome, functions))


def wait_until(is_so):
    deadline = time.monotonic() + PATIENCE
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def job():
    return f"test {uuid.uuid4()}"


@contextlib.contextmanager
def standing(monkeypatch, *devices):
    """The addresses of daemons with that many devices."""
    with muster.LocalCluster(devices) as cluster:
        options = [cluster.options_for(sum(devices[:n])) for n in range(len(devices))]
        monkeypatch.setenv("MUSTER_TOKEN", options[0]["token"])
        yield [each["address"] for each in options]


def status_at(address):
    said = output_of(MUSTER, "status", "--json", "--address", address)
    return json.loads(said)["clusters"][0]


def holders_at(address):
    workers = status_at(address)["workers"]
    return [x for worker in workers for x in worker["devices"] if x["state"] != "free"]


def daemons_of(pid):
    children = " ".join(
        x.read_text() for x in Path(f"/proc/{pid}/task").glob("*/children")
    )
    lines = [Path(f"/proc/{child}/cmdline").read_bytes() for child in children.split()]
    return [line for line in lines if b"--lease-fd" in line]


def test_processes_meet_on_this_host_with_the_ranks_that_they_give(job):
    program = script("""
        import sys
        with muster.connect(job=sys.argv[1], size=3, rank=int(sys.argv[2])) as group:
            print(group.rank, group.all_gather([int(sys.argv[2])]), group.epoch)
    """)
    for _ in range(2):
        said = together(*[lambda n=n: output_of(*program, job, n) for n in "201"])
        assert said == [f"{n} [0, 1, 2] 1\n" for n in "201"]


def test_the_daemon_of_a_job_ends_with_its_last_group(job):
    before = daemons_of(os.getpid())
    with muster.connect(job=job, size=1) as group:
        assert group.job == job
        assert len(daemons_of(os.getpid())) == len(before) + 1
    wait_until(lambda: daemons_of(os.getpid()) == before)


@pytest.mark.parametrize(
    ("one", "other", "ranks", "text"),
    [
        ({"size": 2}, {"size": 3, "rank": 2}, [2], "sizes must be equal"),
        ({"size": 3, "rank": 1}, {"size": 3, "rank": 1}, [1], "1 is claimed twice"),
        ({"size": 2, "name": "a"}, {"name": "a"}, [], '"a" is claimed twice'),
        ({"size": 2}, {"rank": 2}, [2], "must fit the size"),
    ],
)
def test_terms_that_disagree_are_a_mismatch_for_all(job, one, other, ranks, text):
    for error in together(
        lambda: muster.connect(job=job, **one), lambda: muster.connect(job=job, **other)
    ):
        with fails(muster.Mismatch, ranks, text):
            raise error


@pytest.mark.parametrize(
    ("terms", "text"),
    [
        ({"size": 2}, "MUSTER_JOB"),
        ({"job": "a", "size": 0}, "must be positive"),
        ({"job": "a", "size": "4"}, "size must be an integer"),
        ({"job": "a", "size": 2, "rank": 2}, "from 0 to 1, not 2"),
        ({"job": "a", "size": 2, "min_size": 3}, "min_size is 3"),
        ({"job": "a\x1b[2J", "size": 1}, r'printable.*"a\\x1b'),
        ({"job": "a", "size": 1, "name": "n" * 300}, "at most 256 bytes"),
        ({"job": 17, "size": 1}, "job must be a string"),
    ],
)
def test_bad_terms_are_named(terms, text):
    with pytest.raises(muster.Mismatch, match=text):
        muster.connect(**terms)


def test_a_timeout_says_which_ranks_have_not_come(job):
    with fails(muster.Timeout, [0, 2], "has 1 of 3 replicas, and lacks ranks 0, 2"):
        muster.connect(job=job, size=3, rank=1, timeout=1)


def test_members_are_known_by_name_through_reforms(job):
    trainer = muster.connect(job=job, min_size=1, name="trainer")
    assert (trainer.members, trainer.rank) == (["trainer"], 0)

    def let_in():
        wait_until(trainer.count_joiners)
        trainer.reform()

    server, _ = together(lambda: muster.connect(job=job, name="sérver", rank=0), let_in)
    with trainer, server:
        assert server.members == trainer.members == ["sérver", "trainer"]
        assert together(
            lambda: trainer.broadcast(7, root="trainer"),
            lambda: server.broadcast(None, root="trainer"),
        ) == [7, 7]
        assert together(
            lambda: trainer.send([1], "sérver"), lambda: server.recv("trainer")
        ) == [None, [1]]
        trainer.close()
        server.reform()
        assert server.members == ["sérver"]
        for call in (
            lambda: server.broadcast(None, root="trainer"),
            lambda: server.recv("trainer"),
            lambda: server.reform(exclude=["trainer"]),
        ):
            with pytest.raises(muster.Mismatch, match='no member named "trainer"'):
                call()
        assert server.all_reduce(1) == 1


SUM = """
    import sys
    with muster.connect() as group:
        print(group.rank, group.all_reduce(int(sys.argv[1])))
"""


def under_torchrun(port, rank, size, address):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size}
    variables = {**ranks, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    return {
        **os.environ,
        **{name: str(value) for name, value in variables.items()},
        "TORCHELASTIC_RUN_ID": "none",
        "MUSTER_ADDRESS": address,
    }


def sums_of_two_launches(address_of):
    return together(
        *[
            lambda x=x, rank=rank: output_of(
                *script(SUM), x, env=under_torchrun(x, rank, 2, address_of(x, rank))
            )
            for x in ("1", "100")
            for rank in (0, 1)
        ]
    )


@pytest.mark.parametrize("devices", [(4,), (2, 2)])
def test_two_launches_never_merge(monkeypatch, devices):
    with standing(monkeypatch, *devices) as addresses:
        said = sums_of_two_launches(lambda _, rank: addresses[-rank])
    assert said == ["0 2\n", "1 2\n", "0 200\n", "1 200\n"]


def test_a_launch_on_each_worker_makes_one_group(monkeypatch):
    with standing(monkeypatch, 2, 2) as addresses:
        said = sums_of_two_launches(lambda x, _: addresses[x == "100"])
    assert sorted(said) == [f"{rank} 202\n" for rank in range(4)]


def test_two_runs_without_a_name_are_not_paired_off(monkeypatch):
    with (
        standing(monkeypatch, 1, 1) as (first, second),
        contextlib.ExitStack() as stack,
    ):

        def start(address, x):
            variables = {**os.environ, "MUSTER_ADDRESS": address}
            return stack.enter_context(started(*script(SUM), x, env=variables))

        rivals = [start(first, "1"), start(first, "100")]
        for rival in rivals:
            _, errors = rival.communicate(timeout=PATIENCE)
            assert "Two processes claim one device" in errors and "MUSTER_JOB" in errors

        # One that has died is no rival.
        dead = start(first, "100")
        wait_until(lambda: holders_at(first))
        dead.kill()
        pair = [start(first, "1"), start(second, "1")]
        assert [x.communicate(timeout=PATIENCE)[0] for x in pair] == ["0 2\n", "1 2\n"]


def test_status_the_trace_and_dumps_show_jobs(monkeypatch, tmp_path):
    monkeypatch.setenv("MUSTER_DUMP_DIR", str(tmp_path / "logs"))
    with standing(monkeypatch, 3) as (address,):
        with muster.connect(address, job="ended", size=1) as ended:
            ended.barrier()
        with (
            muster.connect(address, job="a", size=1, name="alice") as a,
            muster.connect(address, job="b", size=1) as b,
        ):
            a.barrier()
            b.abort("a test")
            text = output_of(MUSTER, "status", "--stacks", "--address", address)
            assert 'member, job "a", rank 0, "alice"' in text
            assert 'Group "world" of job "a", epoch 1: size 1, not broken' in text
            assert 'Group "world" of job "b", epoch 1: size 1, BROKEN' in text
            assert 'rank 0 of job "b": ' in text
            assert [x["job"] for x in status_at(address)["groups"]] == ["a", "b"]
            output_of(MUSTER, "trace", "--address", address, "-o", tmp_path / "trace")
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert {x["args"]["job"] for x in events if x.get("cat") == "call"} == {
        "a",
        "ended",
    }
    explained = output_of(MUSTER, "explain", tmp_path / "logs")
    assert 'job "b"' in explained and 'job "a"' not in explained


class Process:
    """One of the example's, and the lines that it has printed."""

    def __init__(self, stack, *arguments):
        example = ROOT / "client/examples/python/push_weights.py"
        self.process = stack.enter_context(
            started(sys.executable, "-u", example, *arguments, "--patience=1")
        )
        self.lines, self._new = [], queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self.process.stdout:
            self.lines.append(line.split())
            self._new.put(line)
        self._new.put(self.process.stderr.read())

    def says(self, start):
        while not (line := self._new.get(timeout=PATIENCE)).startswith(start):
            assert self.process.poll() is None, line
        return line

    def said(self, verb):
        return [(int(x[1]), x[2]) for x in self.lines if x[0] == verb and len(x) == 3]


def test_the_example_pushes_weights_to_servers_that_come_and_go(job, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(name):
            return Process(stack, name, "--job", job, "--checkpoint", tmp_path / "p.pt")

        steady = start("steady")
        steady.says("members: steady")
        trainers, slow = [start("trainer")], start("slow")
        slow.says("serves")

        trainers[0].process.kill()
        steady.says("members: steady slow\n")
        trainers.append(start("trainer"))
        trainers[1].says("made")
        steady.says("serves")

        slow.process.send_signal(signal.SIGSTOP)
        trainers[1].says("members: steady trainer\n")
        steady.says("members: steady trainer\n")
        steady.says("serves")
        slow.process.send_signal(signal.SIGCONT)
        assert '"trainer"' in slow.says("This replica was evicted")
        slow.says("serves")

    made = [each for trainer in trainers for each in trainer.said("made")]
    assert len(dict(made)) == len(made)
    for server in (steady, slow):
        served = server.said("serves")
        assert set(served) <= set(made) and served == sorted(set(served))


def test_a_member_of_an_ended_run_has_no_say_in_the_next(monkeypatch, job):
    with standing(monkeypatch, 3) as (address,):

        def join(name, **terms):
            return muster.connect(address, job=job, name=name, **terms)

        first, old = together(*(lambda x=x: join(x, size=2) for x in "ab"))
        together(first.reform, old.reform)
        first.reform(1, exclude="b")
        first.close()
        with old, join("c", size=2, min_size=1) as new:
            assert all(new.commit() for _ in range(5))
            with contextlib.suppress(muster.PeerLost):  # It hears of its eviction.
                old.reform(2, timeout=2)
            assert together(lambda: old.reform(2), lambda: new.reform(2)) == [5, 5]
