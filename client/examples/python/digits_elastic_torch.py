"""Trains on scikit-learn's digits in PyTorch, and goes on when a rank is killed.

    muster run --workers 3 --max-restarts 1 -- \\
        python digits_elastic_torch.py --kill-at 100

The survivors do not restart, and there is no checkpoint. The rank joins again if it is
back in time. Whatever happens, the accuracy is that of a single process.
"""

import argparse
import os
import signal

import muster.torch
import numpy as np
import torch
from sklearn.datasets import load_digits

BATCH_SIZE = 96


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--kill-at", type=int, help="the step at which rank 0 dies")
    flags = parser.parse_args()

    digits = load_digits()
    images = torch.tensor(digits.data / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, flags.steps)

    elastic = muster.torch.Elastic(model, optimizer, state={"scheduler": scheduler})
    doomed = elastic.group.epoch == 1 and elastic.rank == 0
    for step in elastic.steps(flags.steps):
        if doomed and step == flags.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        batch = np.random.default_rng(step).choice(len(labels), BATCH_SIZE)
        rows = elastic.share(batch)
        scores = elastic.module(images[rows])
        torch.nn.functional.cross_entropy(scores, labels[rows]).backward()
        if elastic.commit():
            scheduler.step()
        else:
            print(f"step {step} has failed, and comes again")

    accuracy = (model(images).argmax(dim=1) == labels).float().mean()
    print(
        f"accuracy {accuracy:.3f} after {elastic.step} steps, "
        f"in a group of {elastic.size}"
    )


if __name__ == "__main__":
    main()
