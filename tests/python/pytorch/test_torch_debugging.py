"""What a DDP program hears of its hangs and of its silent faults."""

import _thread
import inspect
import os
import queue
import signal
import time

import pytest
from replicas import MUSTER, fails, output_of

torch = pytest.importorskip("torch")

import muster.torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402
from torch_ranks import on_ranks, own_worker  # noqa: E402

on_each_layout = pytest.mark.parametrize("workers", [1, 2])
on_each_path = pytest.mark.parametrize("delegate", ["", "cpu:gloo"])


def start(job, workers=1, delegate="", **variables):
    os.environ.update(variables, MUSTER_TORCH_DELEGATE=delegate)
    os.environ["GROUP_RANK"] = str(min(job.rank, workers - 1))
    job.init()
    torch.manual_seed(0)
    return DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))


def site_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (number,) = [n for n, line in enumerate(lines, first) if text in line]
    return f"test_torch_debugging.py:{number}"


def step(model, x=None):
    model(torch.ones(2, 4) if x is None else x).sum().backward()


def cause_of_step(model, x=None, hook_lines=0):
    with pytest.raises(RuntimeError) as raised:
        step(model, x)
    cause = muster.torch.cause_of(raised.value)
    text = str(raised.value)
    if hook_lines:  # After an early failure, the hook runs on the program's own stack.
        text = text.partition("_engine_run_backward")[0]
    assert text.count("\n") <= str(cause).count("\n") + hook_lines, text
    return cause


class Stuck:
    def __init__(self, job):
        self.job = job

    def __len__(self):
        return 1

    def __getitem__(self, _):
        return self.job.wait_for("told")


@on_each_layout
@on_each_path
@on_ranks(3)
def test_a_rank_in_its_data_loader_is_found(job, workers, delegate):
    logs = f"{job.folder}/logs"
    model = start(job, workers, delegate, MUSTER_TIMEOUT="2", MUSTER_DUMP_DIR=logs)
    if job.rank == 1:
        return next(iter(DataLoader(Stuck(job), collate_fn=len)))
    cause = cause_of_step(model)
    backward = site_of(step, "backward")
    assert isinstance(cause, muster.Timeout) and cause.ranks == [1]
    assert f"{site_of(Stuck, 'wait_for')} (`__getitem__`)" in str(cause)
    assert "torch/utils/data/dataloader.py" in str(cause)
    assert "ranks 0, 2: in all_reduce #" in str(cause) and backward in str(cause)
    if job.rank == 0:
        lead = None
        while lead is None or "no dump" in lead:
            has_dump = any(name.endswith(".json") for name in os.listdir(logs))
            lead = (
                output_of(MUSTER, "explain", logs).split("\n")[0] if has_dump else None
            )
        assert lead.startswith("rank 1 is in torch_ranks.py:")
        assert lead.endswith(f"; ranks 0, 2 wait in all_reduce at {backward}")
        job.post("told")


@on_each_layout
@on_ranks(3)
def test_a_receive_against_a_backward_pass_is_a_deadlock(job, workers):
    model = start(job, workers, MUSTER_TIMEOUT="2")
    if job.rank == 2:
        with pytest.raises(muster.Timeout) as raised:
            dist.recv(torch.ones(1), 1)
    cause = raised.value if job.rank == 2 else cause_of_step(model)
    assert "deadlock: rank 1 waits for rank 2, which waits for rank 1" in str(cause)
    assert cause.ranks == [1, 2]


@on_each_layout
@on_ranks(3)
def test_a_nan_gradient_names_its_parameter_and_training_goes_on(job, workers):
    model = start(job, workers, MUSTER_CHECK="finite")
    x = torch.full((2, 4), torch.nan if job.rank == 2 else 1.0)
    cause = cause_of_step(model, x)
    assert isinstance(cause, muster.Mismatch) and cause.ranks == [2]
    assert "the gradient of 0.weight, 1.weight is not finite" in str(cause)
    model.zero_grad()
    step(model)
    muster.torch.check_equal([each.grad for each in model.parameters()])


@on_each_path
@on_ranks(3)
def test_an_infinity_fails_every_reduction(job, delegate):
    start(job, 1, delegate, MUSTER_CHECK="finite")
    x = torch.tensor([3e38, 3e38, torch.inf if job.rank == 0 else 1])
    for call in (
        lambda: dist.all_reduce(x),
        lambda: dist.reduce(x, 1),
        lambda: dist.reduce_scatter_tensor(torch.full((1,), torch.nan), x),
    ):
        with fails(muster.Mismatch, [0], "not finite: it has an infinity"):
            call()
    dist.all_reduce(x[:2])


@on_each_layout
@on_ranks(3)
def test_weights_that_drift_are_found(job, workers):
    start(job, workers)
    model = DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)))
    optimizer = torch.optim.Adam(model.parameters())
    step(model, torch.arange(8.0).view(2, 4))
    optimizer.step()
    muster.torch.check_equal(model)
    muster.torch.check_equal(optimizer)
    if job.rank == 1:
        model.module[0].running_var[2] += 1e-6
        model.module[1].bias.data += 1
    with fails(
        muster.Mismatch, [1], r": 0\.running_var must be equal(?s:.*)1 more of 7"
    ):
        muster.torch.check_equal(model)
    with fails(muster.Mismatch, [2], "Structure mismatch"):
        muster.torch.check_equal(nn.Linear(4, 1, bias=job.rank != 2))


@on_each_layout
@on_each_path
@on_ranks(3)
def test_swapped_reductions_differ_in_their_sites(job, workers, delegate):
    model = start(job, workers, delegate, MUSTER_CHECK="sites")
    step(model)
    step(model)
    calls = [
        lambda: dist.all_reduce(torch.tensor(0.25)),
        lambda: dist.all_reduce(torch.tensor(0.75)),
    ]
    first, second = (each.__code__.co_firstlineno for each in calls)
    with fails(muster.Mismatch, [1], rf"(?s)Site mismatch.*py:{first}.*py:{second}"):
        calls[job.rank == 1]()


@on_each_path
@on_ranks(3)
def test_splits_that_disagree_name_the_pair_and_break_nothing(job, delegate):
    start(job, 2, delegate)
    expected = [2, 0, 1] if job.rank == 2 else [1, 1, 1]
    out = torch.zeros(3)
    with fails(muster.Mismatch, [0, 2], "expects a length of 2 from rank 0"):
        dist.all_to_all_single(out, torch.ones(3), expected)
    assert not out.any()
    dist.barrier()


@on_ranks(3)
def test_a_description_names_its_group(job):
    job.init()
    for description in ("tensor parallel", f"of rank {job.rank}"):
        group = dist.new_group([0, 1, 2], group_desc=description)
        with fails(muster.Mismatch, [1], f'of group "{description[:7]}'):
            dist.all_reduce(torch.ones(2 if job.rank == 1 else 3), group=group)


@on_ranks(2)
def test_a_description_names_a_group_in_a_world_of_gloo(job):
    job.init("gloo")
    group = dist.new_group(backend="muster", group_desc="checked")
    with fails(muster.Mismatch, [1], 'of group "checked"'):
        dist.all_reduce(torch.ones(job.rank + 1), group=group)


def step_on_a_foreign_thread(model):
    """As PyTorch runs a GPU's backward pass."""
    ended = queue.SimpleQueue()

    def run():
        try:
            step(model)
        except BaseException as error:
            ended.put(error)

    _thread.start_new_thread(run, ())
    with pytest.raises(KeyboardInterrupt):
        time.sleep(60)
    raise ended.get(timeout=60)


@pytest.mark.parametrize(
    ("delegate", "hook", "run"),
    [
        ("", None, step),
        ("", default_hooks.fp16_compress_hook, step),
        ("", None, step_on_a_foreign_thread),
        ("cpu:gloo", None, step),
    ],
)
@on_ranks(2)
def test_ctrl_c_interrupts_a_backward_pass(job, delegate, hook, run):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = start(job, 1, delegate, MUSTER_TIMEOUT="600")
    if hook:
        model.register_comm_hook(None, hook)
    job.store.set(f"pid {job.rank}", str(os.getpid()))
    if job.rank == 0:
        with pytest.raises(KeyboardInterrupt):
            run(model)
        return job.post("interrupted")
    while "waits in all_reduce" not in own_stacks():
        pass
    os.kill(int(job.store.get("pid 0")), signal.SIGINT)
    job.wait_for("interrupted")
    # PyTorch adds the traceback of the hook's own callback.
    assert isinstance(cause_of_step(model, hook_lines=12 * bool(hook)), muster.Aborted)


def own_stacks():
    return output_of(MUSTER, "status", "--stacks", "--address", own_worker()["address"])


def test_an_error_of_the_programs_own_has_no_cause():
    assert muster.torch.cause_of(RuntimeError("Timeout in nothing")) is None
    error = muster.Timeout("late")
    wrapper = ValueError()
    wrapper.__cause__ = error
    assert muster.torch.cause_of(error) is muster.torch.cause_of(wrapper) is error
