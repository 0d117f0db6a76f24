"""`hashbag.stats`: the size and balance of a model's tables, and the traffic that they have caused."""

import dataclasses
from typing import Any

import torch

from hashbag.ranks.link import Traffic
from hashbag.tables.collection import groups_in, world_of
from hashbag.tables.handle import balance, hit_rate


def stats(model: torch.nn.Module) -> dict[str, Any]:
    """On a distributed model all trainers call it together. docs/ranks.md lists the keys."""
    groups = groups_in(model)
    if world := world_of(groups):
        ranks, trainers, own = world.call("stats", tables=world.tables), world.job.trainers, world.job.rank
    else:
        tables = [group.store.stats(table) for group in groups for table in range(len(group.specs))]
        ranks, trainers, own = [{"tables": tables, "traffic": dataclasses.asdict(Traffic())}], 1, 0

    def by_rank(*names: str) -> list[int]:
        return [sum(table[name] for table in rank["tables"] for name in names) for rank in ranks]

    rows = by_rank("rows")
    sent, waited = ([rank["traffic"][name] for rank in ranks] for name in ("bytes_sent", "wait_seconds"))
    return {
        "rows": sum(rows),
        **{name: sum(by_rank(name)) for name in ("waiting", "admitted", "refused", "evicted", "expired")},
        "cache_hit_rate": hit_rate({name: sum(by_rank(name)) for name in ("cache_reads", "cache_misses")}),
        "shard_balance": max(balance(rows[:trainers]), balance(rows[trainers:])),
        "bytes_sent": sum(sent),
        "wait_seconds": max(waited[:trainers]),
        "collectives": ranks[own]["traffic"]["collectives"],
        "lookups": sum(group.lookups for group in groups),
        "prefetched_lookups": sum(group.prefetched_lookups for group in groups),
        "rows_by_rank": rows,
        "table_bytes_by_rank": by_rank("weight_bytes", "state_bytes", "index_bytes", "policy_bytes"),
        "bytes_sent_by_rank": sent,
        "wait_seconds_by_rank": waited,
    }
