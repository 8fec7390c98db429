"""Elastic under faults: whoever is lost and whenever, it ends as one process."""

import os
import re
import signal
import sys
import time

import muster
import numpy as np
import pytest
import strict_backend
from elastic_runs import STEPS, Run, assert_as_alone, batch_for, loss_of, plain
from replicas import MUSTER, PATIENCE, ROOT, output_of, started
from torch import nn
from torch_ranks import needs_backends, on_ranks, run_ranks


def _join(job, size=3, **options):
    run = Run(seed=job.rank)
    run.join(
        size, job=job.folder, rank=job.rank if job.rank < size else None, **options
    )
    return run


def _wrap(owner, name, before=lambda: None, after=lambda: None):
    method = getattr(owner, name)

    def wrapped(*args, **options):
        before()
        result = method(*args, **options)
        after()
        return result

    setattr(owner, name, wrapped)


def _strike_in(phase, run, strike, step=3):
    def at_step(*_):
        if run.elastic.step == step:
            strike()

    if phase == "forward":
        run.model.second.register_forward_hook(at_step)
    elif phase == "backward":  # After a bucket may have gone.
        run.model.first.weight.register_hook(at_step)
    elif phase == "before the vote":
        _wrap(run.elastic.group, "commit", before=at_step)
    else:
        _wrap(run.elastic.group, "commit", after=at_step)


def _with_a_kill(job, victim, phase, step):
    if os.environ.get("MUSTER_TORCH_DELEGATE") == "cpu:strict":
        strict_backend.register(job, has_own_wire=True)
    run = _join(job, min_size=2)
    if job.rank == victim:
        _strike_in(phase, run, job.die, step)
    weights = run.train()
    assert run.elastic.size == 2
    assert run.failed_steps == (phase != "after the vote" or step < STEPS - 1)
    return weights


@pytest.mark.parametrize("victim", range(3))
@pytest.mark.parametrize(
    "phase", ["forward", "backward", "before the vote", "after the vote"]
)
def test_a_kill(victim, phase):
    step = (0, 3, STEPS - 1)[victim]
    results = run_ranks(_with_a_kill, 3, victim=victim, phase=phase, step=step)
    assert_as_alone(results, count=2)


@pytest.mark.parametrize(
    "delegate", ["cpu:gloo", pytest.param("cpu:strict", marks=needs_backends)]
)
def test_a_kill_with_a_delegate(delegate):
    environment = {"MUSTER_TORCH_DELEGATE": delegate}
    results = run_ranks(
        _with_a_kill, 3, environment, victim=0, phase="backward", step=3
    )
    assert_as_alone(results, count=2)


def _with_a_lost_verdict(job):
    """Rank 1's vote has counted, and it hears only of a break."""
    run = _join(job)

    def lose():
        if run.elastic.step == 3 and run.elastic.group.epoch == 1:
            raise muster.PeerLost("a test", "UNAVAILABLE")

    if job.rank == 1:
        _wrap(run.elastic.group, "commit", after=lose)
    weights = run.train()
    assert run.failed_steps == (job.rank != 1)
    return weights


def test_a_break_in_the_vote_gives_the_groups_verdict():
    assert_as_alone(run_ranks(_with_a_lost_verdict, 3))


def _await_joiner(run):
    deadline = time.monotonic() + PATIENCE
    while not run.elastic.group.count_joiners():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Witness:
    """A part of the state, which tells when it is saved and loaded."""

    def __init__(self, on_save, on_load):
        self.state_dict, self.load_state_dict = on_save, lambda _: on_load()


def _with_a_joiner(job, victim):
    """Rank 3 takes the place of rank 2. The victim dies while it catches up."""
    run = Run(seed=job.rank)

    def strike():
        if job.rank == victim and (run.elastic.step > 0 or job.rank == 3):
            job.die()

    if job.rank == 3:
        job.wait_for("a gap")
    state = {"witness": Witness(strike, strike)}
    run.join(3, state, job=job.folder, rank=min(job.rank, 2))
    if job.rank == 2:
        _strike_in("forward", run, job.die, step=2)

    def backward(model, share, step):
        if step == 4 and run.elastic.group.epoch == 2:
            job.post("a gap")
            _await_joiner(run)
            if job.rank == victim == 1:  # It neither sends nor loads.
                _wrap(run.elastic.group, "reform", after=job.die)
        plain(model, share, step)

    return run.train(backward)


@pytest.mark.parametrize("victim", [None, 0, 1, 3])
def test_a_joiner_catches_up_whoever_dies_meanwhile(victim):
    results = run_ranks(_with_a_joiner, 4, victim=victim)
    assert_as_alone(results, count=3 if victim is None else 2)


@on_ranks(2)
def test_a_joiner_in_a_later_epoch_ends_as_the_member_does(job):
    """It has missed a change of what is trained, and has a parameter on the side."""
    run = Run(seed=job.rank)
    scale = nn.Parameter(run.model.never.new_tensor(1 + job.rank))
    run.optimizer.param_groups[0]["params"].append(scale)
    run.model.first.requires_grad_(False)
    if job.rank == 1:
        job.wait_for("a later epoch")
    elastic = run.join(job=job.folder)
    for epoch in range(4):
        for step in elastic.steps(2 * epoch + 2):
            if step == 1:
                run.model.first.requires_grad_(True)
            if step == 4 and elastic.size == 1:
                job.post("a later epoch")
                _await_joiner(run)
            (scale * loss_of(run.model, elastic.share(batch_for(step)))).backward()
            elastic.commit()
        run.scheduler.step()
    assert (elastic.size, run.scheduler.last_epoch) == (2, 4)
    elastic.group.check_equal((run.weights(), scale.detach()))


def _with_a_freeze(job):
    run = _join(job, min_size=2, timeout=3)
    if job.rank == 1:
        job.store.set("pid", str(os.getpid()))
        once = [signal.SIGSTOP]
        _strike_in("backward", run, lambda: once and os.kill(os.getpid(), once.pop()))

    def backward(model, share, step):
        if step == 5 and run.elastic.size == 2:
            os.kill(int(job.store.get("pid")), signal.SIGCONT)
            _await_joiner(run)
        plain(model, share, step)

    weights = run.train(backward)
    assert (run.elastic.size, run.failed_steps) == (3, 1)
    return weights


def test_a_frozen_rank_is_left_out_and_comes_back():
    assert_as_alone(run_ranks(_with_a_freeze, 3))


@on_ranks(2)
def test_buffers_go_back_and_too_few_raise(job):
    run = Run()
    run.model.add_module("norm", nn.BatchNorm1d(2))
    elastic = run.join(2, job=job.folder, rank=job.rank, min_size=2, timeout=2)
    verdicts = []
    with pytest.raises(muster.Timeout, match="min_size is 2"):
        for step in elastic.steps(STEPS):
            run.model.norm(run.model.never.new_ones(4, 2).float()).sum().backward()
            if job.rank == 1 and step == 2:
                job.die()
            verdicts.append(elastic.commit())
    assert verdicts == [True, True, False]
    assert run.model.norm.num_batches_tracked == 2


@on_ranks(2)
def test_a_joiner_never_starts_again_from_nothing(job):
    run = Run()

    def strike():
        if run.elastic.step > 0:
            job.die()

    if job.rank == 1:
        job.wait_for("started")
    run.join(state={"witness": Witness(strike, strike)}, job=job.folder)

    def backward(model, share, step):
        job.post("started")
        _await_joiner(run)
        plain(model, share, step)

    with pytest.raises(muster.Error, match="committed 1 steps, but every member"):
        run.train(backward)


def test_the_example_ends_well_without_its_restarted_rank():
    example = sys.executable, ROOT / "client/examples/python/digits_elastic_torch.py"
    run = MUSTER, "run", "--workers=3", "--max-restarts=1", "--", *example
    output = output_of(*run, "--steps=60", "--kill-at=55")
    assert output.count("step 55 has failed") == 2
    (alone,) = re.findall(r"accuracy 0.9\d+", output_of(*example, "--steps=60"))
    assert output.count(f"{alone} after 60 steps, in a group of 2") == 2


def test_a_replica_outlasts_its_own_daemon(tmp_path):
    program = f"""
import os, signal, time
from elastic_runs import Run, plain
run = Run(seed=int(os.environ["RANK"]))
elastic = run.join(min_size=2)
def backward(model, share, step):
    if (step, elastic.rank, elastic.group.epoch) == (3, 0, 1):
        os.kill(int(os.environ["MUSTER_DAEMON_PID"]), signal.SIGKILL)
    plain(model, share, step)
run.train(backward).tofile("{tmp_path}/" + os.environ["RANK"])
"""
    run = MUSTER, "run", "--workers=2", "--max-restarts=1", "--", sys.executable
    with started(*run, "-Bc", program, cwd=os.path.dirname(__file__)) as process:
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, errors
    assert "The daemon of worker:0" in errors
    assert "Rank" not in errors
    assert_as_alone([np.fromfile(tmp_path / rank) for rank in "01"])
