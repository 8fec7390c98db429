"""Libraries that train through torch.distributed give the numbers that Gloo gives.

Each stack's function has the lines that docs/pytorch.md shows for it.
"""

import importlib.util
import os
import socket

import pytest

torch = pytest.importorskip("torch")

import muster.torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch_ranks import run_ranks  # noqa: E402


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 4))


def examples(count):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, 8, generator=generator), torch.arange(count) * 7 % 4


def weights(model):
    return [parameter.detach() for parameter in model.parameters()]


def trainer(job, backend):
    import transformers

    dist.init_process_group(backend)
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2
        )
    )
    texts = [{"input_ids": x, "labels": x} for x in torch.randint(32, (23, 8))]
    arguments = transformers.TrainingArguments(
        job.folder,
        use_cpu=True,
        optim="sgd",
        learning_rate=0.1,
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=2,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=texts[:16], eval_dataset=texts[16:]
    )
    loss = trainer.train().training_loss
    predictions = trainer.predict(texts[16:]).predictions
    assert trainer.args.world_size == job.size and len(predictions) == 7
    return [loss, trainer.evaluate()["eval_loss"], predictions, *weights(model)]


def accelerate(job, backend):
    from accelerate import Accelerator

    dist.init_process_group(backend)
    accelerator, model = Accelerator(cpu=True), network()
    assert accelerator.num_processes == job.size
    batches = torch.utils.data.DataLoader(list(zip(*examples(21), strict=True)), 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
    seen = []
    for x, labels in batches:
        accelerator.backward(nn.functional.cross_entropy(logits := model(x), labels))
        optimizer.step()
        optimizer.zero_grad()
        seen.append(accelerator.gather_for_metrics(logits.detach()))
    assert sum(map(len, seen)) == 21
    return [*seen, accelerator.reduce(logits.sum().detach(), "mean"), *weights(model)]


def lightning(job, backend):
    import lightning
    import torchmetrics
    from lightning.pytorch.strategies import DDPStrategy

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)
            self.area = torchmetrics.AUROC("multiclass", num_classes=4)

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.network(batch[0]), batch[1])
            self.log("loss", loss, sync_dist=True, on_epoch=True)
            return loss

        def validation_step(self, batch):
            for name in ("accuracy", "area"):
                getattr(self, name).update(self.network(batch[0]), batch[1])
                self.log(name, getattr(self, name))
            self.log("label", batch[1].float().mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=job.size,
        strategy=DDPStrategy(process_group_backend=backend),
        max_epochs=2,
        default_root_dir=job.folder,
        logger=False,
        enable_progress_bar=False,
    )
    batches = torch.utils.data.DataLoader(list(zip(*examples(24), strict=True)), 4)
    torch.manual_seed(0)
    trainer.fit(model := Classifier(), batches, batches)
    names = ("loss_epoch", "accuracy", "area", "label")
    return [*(trainer.callback_metrics[name] for name in names), *weights(model)]


def fsdp2_with_checkpoints(job, backend):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    def sharded(shape, names):
        model, mesh = network(), init_device_mesh("cpu", shape, mesh_dim_names=names)
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
        return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def train(model, optimizer):
        for x in examples(24)[0].view(2, job.size, -1, 8)[:, job.rank]:
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()

    def state_of(model, optimizer):
        return dict(zip("mo", get_state_dict(model, optimizer), strict=True))

    dist.init_process_group(backend)
    first = sharded((4,), ["shard"])
    train(*first)
    checkpoint.save(state_of(*first), checkpoint_id=f"{job.folder}/now")
    checkpoint.async_save(
        state_of(*first), checkpoint_id=f"{job.folder}/later"
    ).result()

    second = sharded((2, 2), ["copy", "shard"])
    checkpoint.load(state := state_of(*second), checkpoint_id=f"{job.folder}/later")
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    for each in (first, second):
        train(*each)
    ends = [[x.full_tensor() for x in weights(model)] for model, _ in (first, second)]
    torch.testing.assert_close(*ends)
    return ends[1]


def dtensor(job, backend):
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor import parallel as layers

    dist.init_process_group(backend)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    x, results = distribute_tensor(examples(7)[0], mesh, [Shard(0), Shard(1)]), []
    for placements in ([Shard(1), Shard(0)], [Replicate(), Shard(1)]):
        results.append((x := x.redistribute(mesh, placements)).to_local() + 0)
    product = x @ x.T
    assert product.placements[1] == Partial()
    results.append(product.redistribute(mesh, [Shard(0), Shard(0)]).to_local() + 0)

    plan = {"0": layers.ColwiseParallel(), "2": layers.RowwiseParallel()}
    model = layers.parallelize_module(network(), mesh["model"], plan)
    model(examples(5)[0]).square().sum().backward()
    return results + [each.grad.full_tensor() for each in model.parameters()]


def pipelining(job, backend):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    dist.init_process_group(backend)
    torch.manual_seed(job.rank)
    layer, (x, _), losses = nn.Linear(8, 8), examples(12), []
    for kind in (ScheduleGPipe, Schedule1F1B):
        stage = PipelineStage(layer, job.rank, job.size, torch.device("cpu"))
        schedule = kind(stage, 4, nn.functional.mse_loss)
        if job.rank == job.size - 1:
            schedule.step(target=x.flip(1), losses=losses)
        else:
            schedule.step(*[x] * (job.rank == 0))
    return [*(loss.detach() for loss in losses), layer.weight.grad, layer.bias.grad]


# With its number of ranks, and the package that it needs.
STACKS = {
    trainer: (2, "transformers"),
    accelerate: (2, "accelerate"),
    lightning: (2, "lightning"),
    fsdp2_with_checkpoints: (4, "torch"),
    dtensor: (4, "torch"),
    pipelining: (3, "torch"),
}


def as_under_torchrun(job, stack, ports):
    """Both backends in one process, since importing a stack takes most of the time.

    muster goes first, so that it finds nothing that the stack has set up for Gloo.
    """
    os.environ.update(
        RANK=str(job.rank),
        LOCAL_RANK=str(job.rank),
        GROUP_RANK="0",
        WORLD_SIZE=str(job.size),
        LOCAL_WORLD_SIZE=str(job.size),
        MASTER_ADDR="127.0.0.1",
        TORCHELASTIC_RUN_ID="test",
        HF_HUB_OFFLINE="1",
    )
    results, folder = {}, job.folder
    for backend, port in zip(("muster", "gloo"), ports, strict=True):
        os.environ["MASTER_PORT"], job.folder = str(port), f"{folder}/{backend}"
        results[backend] = stack(job, backend)
        assert dist.get_backend() == backend
        if backend == "muster":
            assert muster.torch.group_of().size == job.size
        dist.barrier()
        dist.destroy_process_group()
    assert len(results["muster"]) > 1
    torch.testing.assert_close(results["muster"], results["gloo"])


@pytest.mark.parametrize("stack", STACKS, ids=lambda stack: stack.__name__)
def test_a_stack_gives_gloos_numbers(stack):
    size, package = STACKS[stack]
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as other,
    ):
        ports = [one.getsockname()[1], other.getsockname()[1]]
    run_ranks(as_under_torchrun, size, stack=stack, ports=ports)
