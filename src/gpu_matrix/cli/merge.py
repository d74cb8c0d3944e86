"""gpu-matrix merge"""

import argparse
from pathlib import Path

from gpu_matrix.cli import arguments
from gpu_matrix.errors import ExitCode


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "merge",
        help="join the runs of separate jobs into one verdict",
        description="Judge the results of several runs together. A cell that --matrix, --profile "
        "and --only select, and that no part holds, fails the verdict.",
    )
    parser.add_argument(
        "parts", nargs="+", type=Path, metavar="PART", help="a run's folder, or a folder of them"
    )
    arguments.add_selection(parser)
    parser.add_argument(
        "--out",
        type=Path,
        default=arguments.DEFAULT_OUT,
        metavar="DIR",
        help="where the merged run goes (default: %(default)s)",
    )
    parser.add_argument("--require-gpu", action="store_true", help="refuse simulated parts")
    parser.set_defaults(handler=merge)


def merge(args: argparse.Namespace) -> int:
    from gpu_matrix import report
    from gpu_matrix.report.terminal import print_summary
    from gpu_matrix.tasks.merge import merge as merge_parts

    summary = merge_parts(args.parts, arguments.selection(args), args.out, args.require_gpu)
    print_summary(summary)
    print(f"Report: {args.out / report.HTML_FILE}")
    return ExitCode.OK if summary.verdict == "pass" else ExitCode.FAILED
