"""What a run shows a person: the progress bar and the summary."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.control import Control
from rich.progress import Progress, TaskID
from rich.segment import ControlType

from hashbag.trainer.loop import OnProgress
from hashbag.trainer.run import Report


@contextmanager
def progress_bars(synthetic: bool) -> Iterator[OnProgress]:
    """Draws one bar a pass on standard error."""
    if synthetic:
        print("No file was given: training on synthetic clicks with a planted signal.", file=sys.stderr)
    tasks: dict[str, TaskID] = {}
    with Progress(console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False) as progress:
        # A rank that is killed could not bring the cursor back.
        progress.console.show_cursor()

        def on_progress(name: str, done: float) -> None:
            if name not in tasks:
                # A pass may end short of 100%, since the fraction of a file that was read is an estimate.
                for task in tasks.values():
                    progress.update(task, completed=1)
                tasks[name] = progress.add_task(name, total=1)
            progress.update(tasks[name], completed=done)

        yield on_progress


def clear_line() -> None:
    """Removes the unfinished bar that a rank leaves on a terminal when it is stopped."""
    Console(stderr=True).control(Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2)))


def summary(report: Report) -> str:
    no_score = "none: the evaluation rows have only one class" if report.eval_samples else "none"
    lines = {
        "Data": "synthetic" if report.synthetic else "from files",
        "Training samples": f"{report.train_samples:,}",
        "Evaluation samples": f"{report.eval_samples:,}",
        "AUC": no_score if report.auc is None else f"{report.auc:.4f}",
        "Log loss": no_score if report.log_loss is None else f"{report.log_loss:.4f}",
        "Samples a second": f"{report.samples_per_s:,.0f}",
        "Embedding rows": f"{report.rows:,}",
        "Ranks": f"{report.ranks:,}",
        "Memory ranks": f"{report.memory_ranks:,}",
        "Bytes sent": f"{report.bytes_sent:,}",
        "Shard balance": f"{report.shard_balance:.3f}",
        "Time waited": f"{report.wait_seconds:,.2f} s",
    }
    return "\n".join(f"{name:<20}{value}" for name, value in lines.items())
