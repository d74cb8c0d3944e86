"""The `gpu-matrix` command. Nothing below this package sees `argparse`.

Each subcommand has a module, whose docstring is its description in `--help`. The module has
`add_arguments`, and a `main` that imports its heavy dependencies only when it runs.
"""

import errno
import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import metadata

from gpu_matrix.cli import (
    cache,
    check,
    compare,
    doctor,
    explain,
    init,
    list_cells,
    merge,
    pipeline,
    publish,
    report,
    run,
    schema,
)
from gpu_matrix.errors import ExitCode, GpuMatrixError

COMMANDS = {
    **{name: (check, purpose) for name, purpose in check.NAMES.items()},
    "run": (run, "run the matrix"),
    "list": (list_cells, "show the cells of a matrix file"),
    "init": (init, "start a matrix for your own model"),
    "schema": (schema, "print the JSON schema of the matrix file"),
    "report": (report, "render the results of a run"),
    "compare": (compare, "compare two runs"),
    "explain": (explain, "find where two cells part ways"),
    "publish": (publish, "add a run to a static history site"),
    "merge": (merge, "join the runs of separate jobs into one verdict"),
    "pipeline": (pipeline, "generate a CI pipeline for GPU runners"),
    "doctor": (doctor, "check Docker or Podman, the driver, the toolkit, GPUs and disk"),
    "cache": (cache, "list or remove the cached environments and images"),
}
# These start cells or examine the machine for them. The others only read and write files.
_NEED_LINUX = (*check.NAMES, "run", "explain", "merge", "doctor", "cache")


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="gpu-matrix",
        description="Train a Keras model across TensorFlow versions and GPU counts, and compare.",
    )
    parser.add_argument("--version", action="version", version=metadata.version("keras-multi-gpu"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module, purpose) in COMMANDS.items():
        command = subparsers.add_parser(name, help=purpose, description=module.__doc__)
        command.set_defaults(command=name, handler=module.main)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # The script's arguments are cut off here, because argparse drops a second `--` and cannot take
    # a list after options that follow a positional argument.
    split = words.index("--") if "--" in words and words[0] in check.NAMES else len(words)
    args = build_parser().parse_args(words[:split])
    args.script_arguments = words[split + 1 :] if words[split:] else None
    if sys.platform == "win32" or (sys.platform != "linux" and args.command in _NEED_LINUX):
        advice = "Use WSL2." if sys.platform == "win32" else "Use a virtual machine."
        return _fail(f"`{args.command}` runs only on Linux. {advice}", ExitCode.HOST)
    # Windows lacks a signal that this module names.
    from gpu_matrix.interrupts import Interrupted, interruptible

    try:
        with interruptible():
            return int(args.handler(args))
    except GpuMatrixError as error:
        return _fail(str(error), error.exit_code)
    except Interrupted as stop:
        return _fail(str(stop), stop.exit_code)
    except BrokenPipeError:  # The reader has stopped, as in `gpu-matrix list | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitCode.FAILED
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return _fail(f"The disk is full: {error}" if full else str(error), ExitCode.HOST)


def _fail(message: str, exit_code: int) -> int:
    print(f"gpu-matrix: {message}", file=sys.stderr)
    return int(exit_code)
