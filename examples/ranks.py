"""Trains one model on all the ranks that torchrun starts. See docs/ranks.md."""

import argparse
from collections.abc import Iterator

import torch
import torch.distributed as dist

import hashbag as hb


class Model(torch.nn.Module):
    def __init__(self, placement: str) -> None:
        super().__init__()
        config = hb.EmbeddingBagConfig(name="item", embedding_dim=16, placement=placement)
        self.tables = hb.EmbeddingBagCollection([config])
        self.head = torch.nn.Linear(16, 1)

    def forward(self, items: hb.KeyedJaggedTensor) -> torch.Tensor:
        return self.head(self.tables(items).values()).squeeze(1)


def batches(rank: int) -> Iterator[tuple[hb.KeyedJaggedTensor, torch.Tensor]]:
    """Bags of three items, labelled by whether most are odd. Ranks have different numbers of batches."""
    generator = torch.Generator().manual_seed(rank)
    for _ in range(100 - rank):
        ids = torch.randint(200, (64, 3), generator=generator)
        items = hb.KeyedJaggedTensor(["item"], ids.flatten(), lengths=torch.full((64,), 3))
        yield items, ((ids % 2).sum(1) > 1).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory-ranks", type=int, default=0)
    memory_ranks = parser.parse_args().memory_ranks

    dist.init_process_group("gloo")
    model = hb.distribute(Model("remote" if memory_ranks else "host"), memory_ranks)
    sparse = hb.optim.RowwiseAdagrad(model, lr=0.1)
    if dist.get_rank() >= dist.get_world_size() - memory_ranks:
        hb.serve(model, sparse)
        return

    dense = torch.optim.Adam(model.parameters(), lr=0.01)
    for items, labels in hb.prefetch(model, batches(dist.get_rank())):
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(items), labels)
        loss.backward()
        for optimizer in (sparse, dense):
            optimizer.step()
            optimizer.zero_grad()

    stats = hb.stats(model)  # all trainers together
    if dist.get_rank() == 0:
        print(f"loss {loss.item():.3f}, rows {stats['rows_by_rank']}, {stats['bytes_sent']:,} bytes sent")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
