"""The `gpu-replay` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .check import check
from .inspect import inspect


def main(arguments: Sequence[str] | None = None) -> int | str:
    """Returns the exit status, or the message of an error."""
    parser = argparse.ArgumentParser(prog="gpu-replay")
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser("check", help="test and time the backends on this machine")
    checking.add_argument("--device", help="default: CUDA if there is one, else the CPU")
    inspecting = commands.add_parser("inspect", help="describe a checkpoint")
    inspecting.add_argument("path", type=Path, help="a folder that `save` wrote")
    inspecting.add_argument("--shard", type=int, help="default: all")
    inspecting.add_argument(
        "--plot", type=Path, metavar="PNG", help="draw episode lengths, returns and frames"
    )
    options = parser.parse_args(arguments)
    try:
        if options.command == "check":
            return check(options.device)
        inspect(options.path, options.shard, options.plot)
    except (OSError, ValueError, ImportError) as error:
        return f"gpu-replay: {error}"
    return 0
