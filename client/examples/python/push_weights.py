"""A trainer pushes its model's weights to inference servers that come and go.

Start these in any order, and kill or stop any of them:

    python push_weights.py trainer --checkpoint policy.pt
    python push_weights.py server-1
    python push_weights.py server-2

They meet on this host, or with MUSTER_ADDRESS, on standing daemons.
"""

import argparse
import hashlib
import os
import time
from pathlib import Path
from typing import Any

import muster
import torch

TRAINER = "trainer"


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Linear(16, 512), torch.nn.Tanh(), torch.nn.Linear(512, 512)
    )


def digest_of(model: torch.nn.Module) -> str:
    weights = b"".join(x.numpy().tobytes() for x in model.state_dict().values())
    return hashlib.sha256(weights).hexdigest()[:16]


def reform(group: muster.Group, exclude: list[int]) -> None:
    """One that has been evicted hears so, and asks to be let in again."""
    try:
        group.reform(exclude=exclude)
    except muster.PeerLost as error:
        print(error)
        group.reform()
    print("members:", *group.members)


def train(group: muster.Group, checkpoint: Path, patience: float) -> None:
    model = make_model()
    update: dict[str, Any] = {"version": 0, "weights": model.state_dict()}
    if checkpoint.exists():
        update = torch.load(checkpoint)
        model.load_state_dict(update["weights"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        optimizer.zero_grad()
        model(torch.randn(8, 16)).square().mean().backward()
        optimizer.step()
        update = {"version": update["version"] + 1, "weights": model.state_dict()}
        # Saved before anyone has it, so no version ever stands for two sets of weights.
        torch.save(update, draft := checkpoint.with_suffix(".draft"))
        os.replace(draft, checkpoint)
        print("made", update["version"], digest_of(model))
        try:
            if group.count_joiners():
                reform(group, exclude=[])
            group.broadcast(update, root=TRAINER, timeout=patience)
        except muster.Timeout as error:
            reform(group, exclude=[rank for rank in error.ranks if rank != group.rank])
        except muster.PeerLost:
            reform(group, exclude=[])
        time.sleep(0.05)


def serve(group: muster.Group) -> None:
    model, version = make_model(), 0
    while True:
        if TRAINER not in group.members:
            time.sleep(0.05)  # Requests are answered with the weights that it has.
            if group.count_joiners():
                reform(group, exclude=[])
            continue
        try:
            # Into new tensors, as a call that fails may have written a part.
            update = group.broadcast(None, root=TRAINER)
        except (muster.PeerLost, muster.Timeout):
            reform(group, exclude=[])
            continue
        if update["version"] > version:
            model.load_state_dict(update["weights"])
            version = update["version"]
            print("serves", version, digest_of(model))


def main() -> None:
    parser = argparse.ArgumentParser(description="Pushes weights, or takes them.")
    parser.add_argument("name", help=f'"{TRAINER}", or a name for a server')
    parser.add_argument("--job", default="policy")
    parser.add_argument("--checkpoint", type=Path, default=Path("policy.pt"))
    parser.add_argument("--patience", type=float, default=5, help="for a server, in s")
    arguments = parser.parse_args()
    with muster.connect(job=arguments.job, min_size=1, name=arguments.name) as group:
        print("members:", *group.members)
        if arguments.name == TRAINER:
            train(group, arguments.checkpoint, arguments.patience)
        else:
            serve(group)


if __name__ == "__main__":
    main()
