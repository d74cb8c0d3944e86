"""List the environments, images and wheels that runs have cached, or prune them.

Whatever is removed is built again when it is next needed.
"""

import time
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext

from rich.console import Console

from gpu_matrix import assets
from gpu_matrix.cli import arguments
from gpu_matrix.errors import ExitCode
from gpu_matrix.terminal import print_line, print_table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "prune"), default="list")
    parser.add_argument(
        "--older-than",
        type=arguments.seconds,
        default=0,
        metavar="TIME",
        help="only what no run has used for so long, such as 7d",
    )


def main(args: Namespace) -> int:
    from gpu_matrix.environments.cache import entries, held

    console, prunes, rows = Console(), args.action == "prune", []
    with held(alone=True) if prunes else nullcontext():
        latest = time.time() - args.older_than
        for entry in [each for each in entries() if each.last_used <= latest]:
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
            if prunes:
                entry.remove()
            rows.append(([entry.kind, entry.name, f"{entry.bytes / 1e6:,.0f} MB", used], ""))
    if rows:
        print_table(console, ["kind", "name", "size", "last used"], rows, right=[2])
    print_line(console, f"{'Removed from' if prunes else 'In'} {assets.cache_dir()}: {len(rows)}.")
    if prunes and rows:
        print_line(console, "uv keeps its own copy of each package, until `uv cache clean`.")
    return ExitCode.OK
