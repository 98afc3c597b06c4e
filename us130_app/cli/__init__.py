"""The `us130` command."""

import sys

from us130_app.namesakes import hidden_package

__all__ = ["main"]


def main() -> None:
    """The commands import our other packages, so a team's file that hides one must be found first."""
    if hidden := hidden_package():
        print(f"us130: {hidden}", file=sys.stderr)
        sys.exit(2)
    from us130_app.cli import arguments

    arguments.main()
