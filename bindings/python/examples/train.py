"""Trains a small model on all ranks, each with data of its own.

torchrun --standalone --nproc-per-node 2 train.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ringway.torch  # noqa: F401  It registers the back end.


def main() -> None:
    dist.init_process_group("ringway")
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(
        torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(301):
        points = torch.rand(64, 1) * 6 - 3
        loss = (model(points) - points.sin()).square().mean()
        optimizer.zero_grad()
        # The gradients of later layers move while those of earlier ones are computed.
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            mean = loss.detach()
            dist.all_reduce(mean, dist.ReduceOp.AVG)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {mean.item():.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
