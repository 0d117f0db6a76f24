"""The `hashbag` command: its options, output streams and exit codes.

A command imports what it needs when it runs, so that help and usage errors do not wait for it.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from hashbag.trainer.settings import Settings, TableOptimizer

_EVAL_FRACTION = 0.2
_SYNTHETIC_SAMPLES = 100_000

# Without Rich's markup, a file name or a cell that holds brackets is printed as it is.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def hashbag() -> None:
    """Embedding tables for PyTorch that take raw 64-bit ids."""


def _check_fraction(value: float | None) -> float | None:
    if value is not None and not 0 <= value < 1:
        raise typer.BadParameter(f"{value} is not at least 0 and below 1.")
    return value


def _check_rate(value: float | None) -> float | None:
    if value is not None and not 0 <= value < 1e38:
        raise typer.BadParameter(f"{value} is not a finite rate of at least 0.")
    return value


@app.command()
def train(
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
            help=f"Share of the rows held out for evaluation; 0 skips it.  [default: {_EVAL_FRACTION}]",
        ),
    ] = None,
    samples: Annotated[
        int | None,
        Option(
            metavar="N", min=1, help=f"How many synthetic samples to make.  [default: {_SYNTHETIC_SAMPLES}]"
        ),
    ] = None,
    epochs: Annotated[
        int, Option(metavar="N", min=1, help="Passes over the training rows.")
    ] = Settings.epochs,
    batch_size: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Most samples in a step.  [default: 8 to 2048, by the data's size]"),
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
    threads: Annotated[
        int | None, Option(metavar="N", min=1, max=1024, help="CPU threads.  [default: torch's]")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Train a DLRM on raw Criteo rows, then report AUC and log loss."""
    if eval_files and eval_fraction is not None:
        _fail("give either --eval or --eval-fraction, not both")
    if files and samples is not None:
        _fail("--samples sets the amount of synthetic data, and cannot be given with files")

    import torch

    from hashbag.data.samples import DataError
    from hashbag.trainer.display import progress_bars, summary
    from hashbag.trainer.loop import DivergedError
    from hashbag.trainer.run import choose_data, run

    if threads:
        torch.set_num_threads(threads)
    settings = Settings(epochs, batch_size, dim, dense_lr, optimizer, table_lr, seed)
    fraction = _EVAL_FRACTION if eval_fraction is None else eval_fraction
    try:
        data = choose_data(files or [], eval_files or [], fraction, samples or _SYNTHETIC_SAMPLES, seed)
        if data.synthetic:
            typer.echo("No file was given: training on synthetic clicks with a planted signal.", err=True)
        with progress_bars() as on_progress:
            report = run(data, settings, on_progress)
    except (DataError, DivergedError) as error:
        _fail(str(error))
    except (MemoryError, RuntimeError) as error:
        # Torch has no exception type of its own for running out of host memory.
        if isinstance(error, RuntimeError) and "can't allocate memory" not in str(error):
            raise
        _fail("out of memory; lower --dim or --batch-size", status=1)
    typer.echo(json.dumps(asdict(report), allow_nan=False) if as_json else summary(report))


def _fail(message: str, status: int = 2) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(status)


def main() -> None:
    app(prog_name="hashbag")
