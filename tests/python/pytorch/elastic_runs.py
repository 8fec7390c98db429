"""One training run, for ranks under Elastic and for a single process to compare."""

import muster.torch
import torch
from torch import nn

STEPS = 8


class Net(nn.Module):
    """Its first layer fills a bucket of its own. `spare` is used in some steps only."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 400), nn.Linear(400, 400)
        self.last, self.spare = nn.Linear(400, 1), nn.Linear(400, 1)
        self.never = nn.Parameter(torch.ones(3))

    def forward(self, x):
        hidden = self.second(self.first(x).tanh()).tanh()
        out = self.last(hidden)
        if (is_rare := x[:, :1] > 1.5).any():
            out = out + is_rare * self.spare(hidden)
        return out.squeeze(1)


def batch_for(step, rows=11):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(rows, 6, generator=generator, dtype=torch.float64)
    return x, x.sum(dim=1).sin()


def loss_of(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


class Run:
    """Only seed 0 gives the weights that a run must start from."""

    def __init__(self, seed=0):
        torch.manual_seed(seed)
        self.model = Net().double()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.003, eps=1e-4)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.failed_steps = 0

    def join(self, size=None, state=None, **options):
        self.elastic = muster.torch.Elastic(
            self.model,
            self.optimizer,
            state={"scheduler": self.scheduler, **(state or {})},
            size=size,
            **options,
        )
        return self.elastic

    def train(self, backward=None, steps=STEPS):
        """`backward(model, share, step)` makes one step's gradients."""
        for step in self.elastic.steps(steps):
            (backward or plain)(self.model, self.elastic.share, step)
            if self.elastic.commit():
                self.scheduler.step()
            else:
                self.failed_steps += 1
        return self.weights()

    def train_alone(self, backward=None, steps=STEPS):
        for step in range(steps):
            (backward or plain)(self.model, lambda batch, weight=None: batch, step)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self.weights()

    def weights(self):
        return nn.utils.parameters_to_vector(self.model.parameters()).detach().numpy()


def plain(model, share, step):
    loss_of(model, share(batch_for(step))).backward()


def assert_as_alone(results, backward=None, count=None):
    """Those that have ended have equal bits, and nearly those of a single process."""
    ended = [each for each in results if each is not None]
    assert len(ended) == (count or len(results))
    assert len({each.tobytes() for each in ended}) == 1
    torch.testing.assert_close(
        ended[0], Run().train_alone(backward), rtol=0, atol=1e-10
    )
