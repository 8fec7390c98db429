"""Trains on scikit-learn's digits with DDP, and evaluates on uneven shards.

torchrun --nproc-per-node 3 digits_ddp.py
muster run --devices 3 -- python digits_ddp.py
"""

import muster.torch
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

EPOCHS = 10
BATCH_SIZE = 50
TRAINING_EXAMPLES = 1400


def main() -> None:
    dist.init_process_group("muster")
    rank, size = dist.get_rank(), dist.get_world_size()

    digits = load_digits()
    images = torch.tensor(digits.data / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    torch.manual_seed(0)
    order = torch.randperm(len(labels))
    training = order[:TRAINING_EXAMPLES][rank::size]
    evaluation = order[TRAINING_EXAMPLES:].tensor_split(size)[rank]

    network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with model.join():  # Ranks may differ in their number of batches.
        for _ in range(EPOCHS):
            for batch in training.split(BATCH_SIZE):
                optimizer.zero_grad()
                nn.functional.cross_entropy(
                    model(images[batch]), labels[batch]
                ).backward()
                optimizer.step()

    with torch.no_grad():
        right = network(images[evaluation]).argmax(1) == labels[evaluation]
    # No padding, and no example counted twice.
    right = muster.torch.all_gather(right)
    if rank == 0:
        print(f"accuracy {right.float().mean():.3f} on {len(right)} examples")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
