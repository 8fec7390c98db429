"""Elastic without faults: its gradients are those of one process."""

import collections
import contextlib

import muster
import muster.torch
import numpy as np
import pytest
import torch
from elastic_runs import STEPS, Run, assert_as_alone, batch_for, loss_of, plain
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_ranks import on_ranks, run_ranks


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)


def clipped(model, share, step):
    plain(model, share, step)
    clip(model)


def empty_shares(model, share, step):
    loss_of(model, share(batch_for(step, rows=1 + step % 4))).backward()
    clip(model)


def skipped_passes(model, share, step):
    for rows in (2, 7, 1):
        if len((own := share(batch_for(step + rows, rows)))[0]):
            loss_of(model, own).backward()
    clip(model)


def uneven_accumulation(model, share, step):
    x, y = share(batch_for(step, rows=7))
    for part in zip(x.split(2), y.split(2), strict=True):
        (loss_of(model, part) * len(part[0]) / len(x)).backward()
    clip(model)


def held_accumulation(model, share, step):
    no_sync = getattr(getattr(share, "__self__", None), "no_sync", None)
    for rows in (5, 2, 7):
        with no_sync() if no_sync and rows != 7 else contextlib.nullcontext():
            loss_of(model, share(batch_for(step + rows, rows))).backward()
    clip(model)


def over_tokens(model, share, step):
    x, y = batch_for(step)
    tokens = (x > 0.8).sum(dim=1)
    elastic = getattr(share, "__self__", None)
    weights = [tokens, lambda rows: rows["tokens"].sum()]
    with torch.no_grad():
        weights.append(int(share(tokens).sum()) if elastic else None)
    own = share({"x": x, "y": y, "tokens": tokens}, weight=weights[step % 3])
    errors = (model(own["x"]) - own["y"]).square()
    ((errors * own["tokens"]).sum() / own["tokens"].sum()).backward()


def reentrant(model, share, step):
    x, y = share(batch_for(step))
    hidden = model.first(x)
    for _ in range(2):
        hidden = checkpoint(model.second, hidden.tanh(), use_reentrant=True)
    (model.last(hidden).squeeze(1) - y).square().mean().backward()


def with_a_penalty(model, share, step):
    x, y = share(batch_for(step))
    out = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    ((out - y).square().mean() + slope.square().mean()).backward()


def unfrozen_later(model, share, step):
    model.first.requires_grad_(step >= 3)
    plain(model, share, step)


def with_a_decoy(model, share, step):
    """Gradients that are asked for are none of Elastic's business."""
    torch.autograd.grad(loss_of(model, batch_for(99)), model.last.weight)
    plain(model, share, step)


def frozen_by_turns(model, share, step):
    batch = share(batch_for(step))
    for is_trained in (True, False):
        model.first.requires_grad_(is_trained)
        loss_of(model, batch).backward()


def held_and_skipped(model, share, step):
    no_sync = getattr(getattr(share, "__self__", None), "no_sync", None)
    with no_sync() if no_sync else contextlib.nullcontext():
        plain(model, share, step)
    if len((own := share(batch_for(step + 1, rows=2)))[0]):
        loss_of(model, own).backward()
    clip(model)


WAYS = [
    frozen_by_turns,
    held_and_skipped,
    plain,
    clipped,
    empty_shares,
    skipped_passes,
    uneven_accumulation,
    held_accumulation,
    over_tokens,
    reentrant,
    with_a_penalty,
    unfrozen_later,
    with_a_decoy,
]


def _train_in_each_way(job):
    weights = []
    for way in WAYS:
        run = Run(seed=job.rank)
        with run.join(job.size, job=f"{job.folder} {way.__name__}", rank=job.rank):
            weights.append(run.train(way))
    return weights


@pytest.mark.parametrize("delegate", ["", "cpu:gloo"])
def test_the_weights_are_those_of_one_process(delegate):
    results = run_ranks(_train_in_each_way, 3, {"MUSTER_TORCH_DELEGATE": delegate})
    for way, weights in zip(WAYS, zip(*results, strict=True), strict=True):
        print(way.__name__)
        assert_as_alone(weights, way)


def _join(job, model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    place = {"job": job.folder, "size": job.size, "rank": job.rank}
    return muster.torch.Elastic(model, optimizer, **place, **options)


@on_ranks(2)
def test_buckets_go_while_the_backward_pass_does(job):
    run = Run()
    elastic = run.join(job.size, job=job.folder, rank=job.rank)
    started, start = [], elastic.group.all_reduce

    def note(*args, **options):
        started.append(options["name"])
        return start(*args, **options)

    elastic.group.all_reduce = note
    run.model.never.requires_grad_(False)
    run.model.spare.requires_grad_(False)
    run.model.first.weight.register_hook(lambda _: started.append("first layer"))
    run.train(steps=1)
    assert started[:3] == ["gradients", "first layer", "gradients"]


@on_ranks(2)
def test_buffers_are_rank_zeros_and_a_refused_step_leaves_them(job):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
    model.to(memory_format=torch.channels_last)
    elastic, verdicts = _join(job, model), []
    for step in elastic.steps(2):
        before = {name: x.clone() for name, x in model.state_dict().items()}
        model(torch.randn(4, 2, 3, 3) + job.rank).sum().backward()
        assert model[0].weight.grad.stride() == model[0].weight.stride()
        verdicts.append((step, elastic.commit(job.rank == 0 or len(verdicts) != 1)))
        assert all(each.grad is None for each in model.parameters())
        if not verdicts[-1][1]:
            torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert verdicts == [(0, True), (1, False), (1, True)]
    assert model[1].num_batches_tracked == 2
    muster.torch.check_equal(model, elastic.group)


@on_ranks(2)
def test_all_start_from_rank_zeros_state_and_step(job):
    generator = torch.Generator().manual_seed(job.rank)
    state = {
        "notes": {"rank": job.rank},
        "total": torch.tensor(job.rank),
        "g": generator,
    }
    elastic = _join(job, nn.Linear(1, 1), state=state, step=5 + job.rank)
    for stop in (7, 7, 8):
        for _ in elastic.steps(stop):
            state["total"] += elastic.commit()
    assert (state["notes"], state["total"], elastic.step) == ({"rank": 0}, 3, 8)
    assert generator.initial_seed() == 0


@on_ranks(2)
def test_another_model_is_a_mismatch_for_all(job):
    elastic = _join(job, nn.Linear(2, 1 + job.rank))
    with pytest.raises(muster.Mismatch, match=r"Ranks \[1\] have another model"):
        next(elastic.steps(1))


@on_ranks(2)
def test_other_batches_are_a_mismatch_for_all(job):
    run = Run()
    run.join(job.size, job=job.folder, rank=job.rank)

    def backward(model, share, step):
        loss_of(model, share(batch_for(step, 8 + job.rank))).backward()

    with pytest.raises(muster.Mismatch, match=r"(?s)of \[8\] rows.*of \[9\] rows"):
        run.train(backward)


@on_ranks(2)
def test_gradients_by_hand_and_learning_rates_must_agree(job):
    model = nn.Linear(1, 1)
    elastic = _join(job, model)
    with pytest.raises(muster.Mismatch, match="from no backward pass"):
        for step in elastic.steps(2):
            model.bias.grad = torch.tensor([step * job.rank + 0.0])
            assert elastic.commit()
    assert elastic.step == 1
    run = Run()
    run.join(job.size, job=f"{job.folder} 2", rank=job.rank)
    run.train(steps=1)
    run.optimizer.param_groups[0]["lr"] = 1.0 + job.rank
    with pytest.raises(muster.Mismatch, match=r"(?s)at \[1.0\].*at \[2.0\]"):
        run.train()


def test_a_step_by_hand_and_endless_refusals_raise():
    run = Run()
    with run.join() as elastic, pytest.raises(muster.Error, match="12 times in a row"):
        for _ in elastic.steps(1):
            with pytest.raises(muster.Error, match=r"commit\(\) steps the optimizer"):
                run.optimizer.step()
            elastic.commit(ok=False)


@pytest.fixture
def alone():
    with Run().join() as elastic:
        yield elastic


def test_misuse_is_told(alone):
    with pytest.raises(muster.Error, match="belongs in the loop"):
        alone.commit()
    with pytest.raises(muster.Error, match=r"Step 0 has ended without commit"):
        list(alone.steps(STEPS))
    with pytest.raises(muster.Mismatch, match=r"equal numbers of rows, not \[2, 3\]"):
        alone.share((np.zeros(2), np.zeros(3)))
    for _ in alone.steps(1):
        with pytest.raises(muster.Mismatch, match="2 weights for 3 rows"):
            alone.share(range(3), weight=[1, 2])
        with pytest.raises(muster.Mismatch, match="not negative"):
            alone.share(range(3), weight=-1)
        alone.commit()
    with pytest.raises(muster.Mismatch, match=r"state\['epoch'\] must be"):
        Run().join(state={"epoch": 3})


@on_ranks(2)
def test_the_forms_of_a_batch(job):
    share = _join(job, nn.Linear(1, 1)).share
    own = [[0, 1], [2]][job.rank]
    pair = collections.namedtuple("pair", "x y")
    rows = torch.arange(3)
    assert list(share(range(3))) == share([0, 1, 2]) == list(share((0, 1, 2))) == own
    assert share(pair(rows, np.arange(3))).y.tolist() == own
    assert share({"a": {"b": [0, 1, 2]}, "c": None}) == {"a": {"b": own}, "c": None}
    assert [x.tolist() for x in share([rows.float(), rows])] == [own, own]
    assert [x[0].item() for x in share([rows, rows + 1, rows + 2])] == own
