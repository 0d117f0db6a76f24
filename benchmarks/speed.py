"""Times hashbag against its peers, in alternating rounds of one run."""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch

from benchmarks.contenders import Contender, Fbgemm, Hashbag, PlainTorch
from benchmarks.workloads import Workload

THREADS = (1, 2)
WARM_UP = 4  # batches, where a whole pass would take too long
Result = dict[str, Any]


def collect(measure: Callable[..., Iterator[Result]], *args: Any) -> list[Result]:
    return list(measure(*args))


def one_pass(action: Callable[[Any], Any], batches: Iterable[Any]) -> list[float]:
    """Milliseconds for each batch, with the iterator's advance to it."""
    stamps = [time.perf_counter()]
    for batch in batches:
        action(batch)
        stamps.append(time.perf_counter())
    return [1e3 * (end - start) for start, end in pairwise(stamps)]


def alternate(
    one_round: Callable[[], Iterator[tuple[Hashable, list[float]]]], rounds: int
) -> dict[Hashable, float]:
    """A round yields named passes. By name, the median over the rounds of a pass's median."""
    medians = defaultdict(list)
    for _ in range(rounds):
        for name, times in one_round():
            medians[name].append(statistics.median(times))
    return {name: statistics.median(ms) for name, ms in medians.items()}


def race(
    contenders: Sequence[Contender], action: str, batches: list[Any], threads: Sequence[int], rounds: int
) -> dict[int, dict[str, float]]:
    """Milliseconds by thread count and contender. A first pass warms up."""
    prepared = [(c.name, getattr(c, action), [c.prepare(batch) for batch in batches]) for c in contenders]
    for _, run, inputs in prepared:
        one_pass(run, inputs)

    def one_round() -> Iterator[tuple[Hashable, list[float]]]:
        for count in threads:
            torch.set_num_threads(count)
            for name, run, inputs in prepared:
                yield (count, name), one_pass(run, inputs)

    ms = alternate(one_round, rounds)
    return {count: {c.name: ms[count, c.name] for c in contenders} for count in threads}


def bandwidth() -> Iterator[Result]:
    """Bytes read plus bytes written a second, in a copy of 1 GiB."""
    source, target = torch.ones(2**28), torch.ones(2**28)
    for threads in THREADS:
        torch.set_num_threads(threads)
        ms = statistics.median(one_pass(target.copy_, [source] * 7))
        yield {"threads": threads, "copy GB/s": 2 * source.nbytes / ms / 1e6}


def step(workload: Workload, rounds: int) -> Iterator[Result]:
    """A training step with row-wise Adagrad. `cold` is the first pass, over tables that start empty."""
    batches = workload.batches()
    cold = {}
    for threads in THREADS:
        torch.set_num_threads(threads)
        empty = Hashbag(workload, "RowwiseAdagrad")
        cold[threads] = statistics.median(one_pass(empty.step, [empty.prepare(batch) for batch in batches]))
        del empty
        gc.collect()
    floor = statistics.mean(workload.floor_bytes(batch, state_bytes=4) for batch in batches[:3])
    contenders = [Hashbag(workload, "RowwiseAdagrad").fill(), Fbgemm(workload, "RowwiseAdagrad")]
    for threads, ms in race(contenders, "step", batches, THREADS, rounds).items():
        extras = {"cold": cold[threads], "floor GB/s": floor / ms["hashbag"] / 1e6}
        yield {"workload": workload.name, "threads": threads, **_compared(ms), **extras}


def optimizers(workload: Workload, rounds: int) -> Iterator[Result]:
    """Steps with the other optimizers, on two threads. FBGEMM has no Adam for the CPU."""
    for optimizer, copies, peers in (
        ("SGD", 1, (Fbgemm, PlainTorch)),
        ("Adagrad", 2, (Fbgemm, PlainTorch)),
        ("Adam", 3, (PlainTorch,)),
    ):
        # All contenders' weights and state have to fit in memory together.
        too_large = 4 * workload.dim * sum(workload.rows) * copies * (1 + len(peers)) > 18e9
        sized = workload.capped(500_000) if too_large else workload
        contenders = [Hashbag(sized, optimizer).fill(), *(peer(sized, optimizer) for peer in peers)]
        ms = race(contenders, "step", sized.batches(), (2,), rounds)[2]
        name = f"{workload.name} (500 k rows at most)" if too_large else workload.name
        yield {"workload": name, "optimizer": optimizer, **_compared(ms)}
        del contenders
        gc.collect()


def precision(workload: Workload, rounds: int) -> Iterator[Result]:
    """A step with row-wise Adagrad, by the rows' number format."""
    contenders = []
    for name, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}.items():
        contenders.append(Hashbag(workload, "RowwiseAdagrad", dtype=dtype).fill())
        contenders[-1].name = name
    for threads, ms in race(contenders, "step", workload.batches(), THREADS, rounds).items():
        ratios = {f"{name} speed-up": ms["fp32"] / ms[name] for name in ("bf16", "fp16")}
        yield {"workload": workload.name, "threads": threads, **ms, **ratios}


def evaluation(workload: Workload, rounds: int) -> Iterator[Result]:
    """A lookup in eval mode."""
    ours = Hashbag(workload, "SGD").fill()
    ours.tables.eval()
    contenders = [ours, Fbgemm(workload, "SGD"), PlainTorch(workload, "SGD")]
    with torch.no_grad():
        for threads, ms in race(contenders, "lookup", workload.batches(), THREADS, rounds).items():
            yield {"workload": workload.name, "threads": threads, **_compared(ms)}


def scaling(workload: Workload, rounds: int) -> Iterator[Result]:
    """A step on one table that holds all the ids."""
    ms = race([Hashbag(workload, "RowwiseAdagrad").fill()], "step", workload.batches(), THREADS, rounds)
    one, two = (ms[threads]["hashbag"] for threads in THREADS)
    yield {"workload": workload.name, "one thread": one, "two threads": two, "speed-up": one / two}


def _compared(ms: dict[str, float]) -> Result:
    return {**ms, "speed-up": min(peer for name, peer in ms.items() if name != "hashbag") / ms["hashbag"]}
