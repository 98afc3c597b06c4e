"""The `us130` command."""

from us130_app.cli.arguments import main

__all__ = ["main"]
