"""Trains on scikit-learn's digits, and goes on when a replica is killed.

    muster run --workers 3 --keep-going -- python digits_elastic.py --kill-at 100

The survivors do not restart, and there is no checkpoint. With --max-restarts 1 in
place of --keep-going, the replica joins again if it is back in time.
"""

import argparse
import os
import signal
from typing import Any, TypeAlias

import muster
import numpy as np
import numpy.typing as npt
from sklearn.datasets import load_digits

Array: TypeAlias = npt.NDArray[Any]

BATCH_SIZE = 96
LEARNING_RATE = 0.5


def gradient_of(weights: Array, images: Array, labels: Array) -> Array:
    """Of the summed cross-entropy of a linear model."""
    scores = images @ weights
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    errors = odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels]
    gradient: Array = images.T @ errors
    return gradient


def catch_up(group: muster.Group, step: int, weights: Array) -> tuple[int, Array]:
    """Gives everyone the state of the replica that has got furthest."""
    steps = group.all_gather([step])
    state: tuple[int, Array] = group.broadcast(
        (step, weights), root=steps.index(max(steps))
    )
    return state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument(
        "--kill-at", type=int, help="the step at which the last rank dies"
    )
    flags = parser.parse_args()

    digits = load_digits()
    images, labels = digits.data / 16, digits.target
    step = 0
    weights: Array = np.zeros((64, 10))
    with muster.connect() as group:
        doomed = group.epoch == 1 and group.rank == group.size - 1
        in_step = False
        while step < flags.steps:
            try:
                if not in_step:
                    step, weights = catch_up(group, step, weights)
                    in_step = True
                if doomed and step == flags.kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                batch = np.random.default_rng(step).choice(len(labels), BATCH_SIZE)
                own = batch[group.rank :: group.size]
                gradient = gradient_of(weights, images[own], labels[own])
                total, joiners = group.all_reduce((gradient, group.count_joiners()))
                step, weights = step + 1, weights - LEARNING_RATE * total / BATCH_SIZE
                if joiners == 0 or step == flags.steps:
                    continue
            except muster.PeerLost as error:
                print(f"step {step}: {error}")
            group.reform(min_size=1)
            in_step = False

        accuracy = np.mean((images @ weights).argmax(axis=1) == labels)
        print(f"accuracy {accuracy:.3f} after {step} steps, in a group of {group.size}")


if __name__ == "__main__":
    main()
