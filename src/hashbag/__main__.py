"""Makes `python -m hashbag` the same as the `hashbag` command."""

from hashbag.cli import main

main()
