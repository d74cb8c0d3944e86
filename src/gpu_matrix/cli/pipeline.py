"""Print a GitHub Actions workflow or a GitLab pipeline that runs each cell as a job of its own,
merges the results and publishes them.

Run it in the repository's root.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gpu_matrix.cli import arguments
from gpu_matrix.errors import ExitCode, GpuMatrixError
from gpu_matrix.matrix.cells import select
from gpu_matrix.matrix.file import load_matrix


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("service", choices=("github", "gitlab"))
    arguments.add_selection(parser, profile="full")
    parser.add_argument(
        "--label",
        action="append",
        help="a label or tag of the GPU runners; {gpus} in it becomes the number that the job "
        "needs; may be repeated (default: gpu)",
    )
    parser.add_argument(
        "--install",
        default=".",
        metavar="REQUIREMENT",
        help="what pip installs to get gpu-matrix, such as a git URL (default: the repository)",
    )
    parser.add_argument("--branch", default="main", help="the branch to publish (default: main)")
    parser.add_argument(
        "--check", type=Path, metavar="FILE", help="print nothing, and fail if FILE is out of date"
    )
    parser.set_defaults(matrix=Path("matrix.yaml"))


def main(args: Namespace) -> int:
    from gpu_matrix.matrix import pipelines

    cells = select(load_matrix(args.matrix), args.profile, args.only).cells
    labels = args.label or pipelines.DEFAULT_LABELS
    pipeline = arguments.as_options(
        pipelines.Pipeline, args, matrix=str(args.matrix), labels=labels
    )
    content = pipelines.render(pipeline, cells)
    if args.check is None:
        print(content, end="")
    elif not args.check.is_file() or args.check.read_text("utf-8", "replace") != content:
        raise GpuMatrixError(
            f"{args.check} is out of date. Run: {pipeline.command()} > {args.check}"
        )
    return ExitCode.OK
