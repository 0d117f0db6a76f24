"""The `hashbag` command."""

import typer

from hashbag.commands.export import export
from hashbag.commands.inspect import inspect
from hashbag.commands.train import RankedCommand, train

# Without Rich's markup, a file name or a cell that holds brackets is printed as it is.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=RankedCommand)(train)
app.command()(export)
app.command()(inspect)


@app.callback()
def hashbag() -> None:
    """Embedding tables for PyTorch that take raw 64-bit ids."""


def main() -> None:
    app(prog_name="hashbag")
