"""Tables sharded over the trainers: the step against TorchRec's, and the costs as the world grows."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import hashbag as hb
from benchmarks.contenders import Contender, Hashbag, TorchRec
from benchmarks.launch import on_ranks
from benchmarks.memory import status
from benchmarks.speed import WARM_UP, Result, alternate, one_pass
from benchmarks.workloads import Workload

SPEED_UPS = {"speed-up": "hashbag", "speed-up with prefetch": "with prefetch"}
WORLDS = (2, 4, 8, 16)
WORLD_STEPS = 5


def step(workload: Workload, rounds: int) -> Iterator[Result]:
    """A step with row-wise Adagrad on two ranks, each with a full batch. A time is the slower rank's."""
    by_rank = on_ranks(2, _step_times, workload, rounds)
    ms = {name: max(times[name] for times in by_rank) for name in by_rank[0]}
    speed_ups = {column: ms["TorchRec"] / ms[ours] for column, ours in SPEED_UPS.items()}
    yield {"workload": workload.name, **ms, **speed_ups}


def _step_times(workload: Workload, rounds: int) -> dict[str, float]:
    ours, peer = Hashbag(workload, "RowwiseAdagrad").fill(), TorchRec(workload, "RowwiseAdagrad")
    batches = workload.batches(dist.get_rank())
    raw, mapped = ([contender.prepare(batch) for batch in batches] for contender in (ours, peer))
    _warm_up(ours, raw)
    _warm_up(peer, mapped)

    def one_round() -> Iterator[tuple[str, list[float]]]:
        yield "hashbag", one_pass(ours.step, raw)
        yield "with prefetch", one_pass(ours.step, hb.prefetch(ours.tables, raw))
        yield "TorchRec", one_pass(peer.step, mapped)

    return alternate(one_round, rounds)


def _warm_up(contender: Contender, batches: list[Any]) -> None:
    """Also makes sure that steps change every bag, since a wrong set-up can skip the update in silence."""
    with torch.no_grad():
        before = contender.lookup(batches[0]).clone()
    one_pass(contender.step, batches[:WARM_UP])
    with torch.no_grad():
        changed = contender.lookup(batches[0]) != before
    if changed.float().mean() < 0.999:
        raise RuntimeError(f"{contender.name} does not update all of its tables")


def world(workload: Workload, _rounds: int) -> Iterator[Result]:
    """Costs of the busiest or fullest rank, on filled tables. No times, since ranks outnumber the cores."""
    for count in WORLDS:
        by_rank = on_ranks(count, _costs, workload.shortened(WORLD_STEPS))
        worst = {column: max(costs[column] for costs in by_rank) for column in by_rank[0]}
        yield {"workload": workload.name, "ranks": count, **worst}


def _costs(workload: Workload) -> Result:
    rank, idle = dist.get_rank(), status("VmRSS")
    ours = Hashbag(workload, "RowwiseAdagrad").fill()
    ours.step(ours.prepare(workload.batches(rank)[0]))  # the first also announces the optimizer
    before = hb.stats(ours.tables)
    one_pass(ours.step, map(ours.prepare, workload.batches(rank)))
    after = hb.stats(ours.tables)
    sent = after["bytes_sent_by_rank"][rank] - before["bytes_sent_by_rank"][rank]
    return {
        "collectives a step": (after["collectives"] - before["collectives"]) / workload.batch_count,
        "MB sent a step": sent / workload.batch_count / 1e6,
        "table MB": after["table_bytes_by_rank"][rank] / 1e6,
        "resident MB": status("VmRSS") / 1e6,
        "resident MB before the model": idle / 1e6,
        "shard balance": f"{after['shard_balance']:.4f}",
    }
