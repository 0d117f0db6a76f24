"""What the commands share: the `--json` option, and how a mistake ends them."""

import contextlib
import os
from collections.abc import Iterator
from typing import Annotated, NoReturn

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def is_a_rank() -> bool:
    """Whether torch's launcher started this process, for torchrun or for `--ranks`."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def fail(message: str, status: int = 2) -> NoReturn:
    if is_a_rank():
        from hashbag.trainer.failure import Failure
        from hashbag.trainer.join import joined

        # Through the job, so that the message comes once and no other host is left waiting.
        with joined():
            raise Failure(message, status)
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(status)


@contextlib.contextmanager
def explaining_files() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        fail(str(error))
    except MemoryError:
        fail("out of memory", status=1)
