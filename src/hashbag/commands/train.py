"""`hashbag train`: its options, and how it starts its ranks."""

import json
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from hashbag.commands.common import AsJson, fail, is_a_rank
from hashbag.trainer.settings import Eviction, Inputs, Output, RowFormat, Settings, TableOptimizer

_ARGUMENTS = "hashbag.arguments"


class RankedCommand(TyperCommand):
    """Keeps its arguments for the ranks that it starts. Ranks refuse wrong arguments together."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = list(args)
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            # Typer does not export the class of usage errors.
            if is_a_rank() and hasattr(error, "format_message"):
                fail(error.format_message())
            raise


def _check_fraction(value: float | None) -> float | None:
    if value is not None and not 0 <= value < 1:
        raise typer.BadParameter(f"{value} is not at least 0 and below 1.")
    return value


def _check_rate(value: float | None) -> float | None:
    if value is not None and not 0 <= value < 1e38:
        raise typer.BadParameter(f"{value} is not a finite rate of at least 0.")
    return value


def train(
    context: typer.Context,
    files: Annotated[
        list[Path] | None,
        Argument(
            metavar="[FILE]...",
            help="Criteo files, read in order. With none, the data is synthetic.",
            show_default=False,
        ),
    ] = None,
    eval_files: Annotated[
        list[Path] | None, Option("--eval", metavar="FILE", help="Evaluate on this file. May be repeated.")
    ] = None,
    eval_fraction: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            callback=_check_fraction,
            help=f"Share of the rows held out for evaluation; 0 skips it.  [default: {Inputs.eval_fraction}]",
        ),
    ] = None,
    samples: Annotated[
        int | None,
        Option(metavar="N", min=1, help=f"How many synthetic samples to make.  [default: {Inputs.samples}]"),
    ] = None,
    epochs: Annotated[
        int, Option(metavar="N", min=1, help="Passes over the training rows.")
    ] = Settings.epochs,
    batch_size: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="Most samples in a step, over all ranks.  [default: 8 to 2048, by the data's size]",
        ),
    ] = Settings.batch_size,
    dim: Annotated[int, Option(metavar="N", min=1, max=8192, help="Embedding dimension.")] = Settings.dim,
    optimizer: Annotated[TableOptimizer, Option(help="Optimizer of the tables.")] = Settings.optimizer,
    table_lr: Annotated[
        float | None,
        Option(
            metavar="RATE", callback=_check_rate, help="Learning rate of the tables.  [default: by optimizer]"
        ),
    ] = Settings.table_lr,
    dense_lr: Annotated[
        float,
        Option(metavar="RATE", callback=_check_rate, help="Learning rate of the MLPs, which use Adagrad."),
    ] = Settings.dense_lr,
    seed: Annotated[
        int,
        Option(metavar="N", min=0, max=2**63 - 1, help="Seeds the weights, the shuffle and synthetic data."),
    ] = Settings.seed,
    ranks: Annotated[
        int | None,
        Option(
            metavar="N", min=1, max=1024, help="Trainer processes.  [default: 1, or what torchrun started]"
        ),
    ] = None,
    memory_ranks: Annotated[
        int, Option(metavar="M", min=0, max=1024, help="Further processes, which hold all the tables.")
    ] = 0,
    threads: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=1024,
            help="CPU threads of each process.  [default: torch's, divided among them]",
        ),
    ] = None,
    dtype: Annotated[RowFormat, Option(help="Number format of the tables' rows.")] = Settings.dtype,
    admit_after: Annotated[
        int | None,
        Option(metavar="K", min=1, max=10**9, help="Give an id a row once it has been seen K times."),
    ] = None,
    max_rows: Annotated[
        int | None, Option(metavar="N", min=1, max=2**32 - 2, help="Most rows in each table.")
    ] = None,
    evict: Annotated[
        Eviction | None,
        Option(help="Which rows go when a table passes --max-rows.  [default: none; it is an error]"),
    ] = None,
    ttl_steps: Annotated[
        int | None, Option(metavar="N", min=1, max=2**63 - 1, help="Drop a row after N steps without it.")
    ] = None,
    device: Annotated[
        str, Option(metavar="NAME", help="Where the model runs, such as cuda. Each trainer takes its own.")
    ] = Settings.device,
    placement: Annotated[
        str | None,
        Option(
            metavar="WHERE",
            help="Memory of the tables: device, host, numa:N or file:PATH.  [default: the model's]",
        ),
    ] = None,
    cache_bytes: Annotated[
        int | None,
        Option(metavar="N", min=1, max=2**48, help="Keep this many bytes of hot rows in the model's memory."),
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write checkpoints to this folder.")] = None,
    checkpoint_every: Annotated[
        int | None, Option(metavar="N", min=1, help=f"Steps between checkpoints.  [default: {Output.every}]")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a checkpoint that is in --out.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train a DLRM on raw Criteo rows, then report AUC and log loss."""
    if eval_files and eval_fraction is not None:
        fail("give either --eval or --eval-fraction, not both")
    if files and samples is not None:
        fail("--samples sets the amount of synthetic data, and cannot be given with files")
    if evict and not max_rows:
        fail("--evict needs --max-rows")
    if memory_ranks and placement not in (None, "remote"):
        fail("--memory-ranks hold all the tables, so --placement cannot be given with them")
    if out is None and (checkpoint_every or overwrite):
        fail("--checkpoint-every and --overwrite need --out")

    fraction = Inputs.eval_fraction if eval_fraction is None else eval_fraction
    inputs = Inputs(files or (), eval_files or (), fraction, samples or Inputs.samples)
    settings = Settings(
        epochs,
        batch_size,
        dim,
        dense_lr,
        optimizer,
        table_lr,
        seed,
        dtype,
        admit_after,
        max_rows,
        evict,
        ttl_steps,
        device,
        placement,
        cache_bytes,
    )
    output = Output(out, checkpoint_every or Output.every, overwrite)
    processes = (ranks or 1) + memory_ranks

    from hashbag.trainer.failure import explain

    try:
        if processes > 1 and not is_a_rank():
            _launch(context.meta[_ARGUMENTS], inputs, output, processes, threads)
        else:
            _take_part(inputs, output, settings, ranks, memory_ranks, threads, as_json)
    except Exception as error:
        if not (failure := explain(error)):
            raise
        fail(str(failure), failure.status)


def _launch(
    arguments: list[str], inputs: Inputs, output: Output, processes: int, threads: int | None
) -> None:
    import torch

    from hashbag.trainer.display import clear_line
    from hashbag.trainer.launch import launch
    from hashbag.trainer.run import choose_data
    from hashbag.trainer.saving import check_folder

    choose_data(inputs, seed=0)  # A wrong file is reported before any process starts.
    check_folder(output)
    threads = threads or max(torch.get_num_threads() // processes, 1)
    try:
        launch(["train", "--threads", str(threads), *arguments], processes)
    finally:
        clear_line()


def _take_part(
    inputs: Inputs,
    output: Output,
    settings: Settings,
    ranks: int | None,
    memory_ranks: int,
    threads: int | None,
    as_json: bool,
) -> None:
    import torch

    from hashbag.trainer.devices import backend_for
    from hashbag.trainer.display import progress_bars, summary
    from hashbag.trainer.join import joined
    from hashbag.trainer.run import run
    from hashbag.trainer.team import divide_world

    if threads:
        torch.set_num_threads(threads)
    backend = partial(backend_for, settings.device, memory_ranks)
    with joined(backend) if is_a_rank() else nullcontext((0, 1)) as (rank, size):
        team = divide_world(rank, size, ranks, memory_ranks)
        report = run(inputs, output, settings, team, lambda: progress_bars(synthetic=not inputs.files))
    if report:
        typer.echo(json.dumps(asdict(report), allow_nan=False) if as_json else summary(report))
