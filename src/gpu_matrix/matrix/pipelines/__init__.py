"""CI pipelines for GPU runners, generated from a matrix file: one job for each cell."""

import json
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from gpu_matrix.errors import InputError
from gpu_matrix.matrix.cells import Cell, split_globs

DEFAULT_LABELS = ("gpu",)
_MOST_GITHUB_JOBS = 256
_SET_UP_MINUTES = 45  # Enough to download and build a CUDA image from nothing.


@dataclass(frozen=True)
class Pipeline:
    """What a pipeline runs. In a label, {gpus} stands for the GPUs that the job needs."""

    service: str
    matrix: str
    profile: str
    only: Sequence[str] = ()
    labels: Sequence[str] = DEFAULT_LABELS
    install: str = "."
    branch: str = "main"

    def command(self) -> str:
        """The command that generates it."""
        words = ["gpu-matrix", "pipeline", self.service]
        words += ["--matrix", self.matrix, "--profile", self.profile]
        words += [word for glob in split_globs(self.only) for word in ("--only", glob)]
        if tuple(self.labels) != DEFAULT_LABELS:
            words += [word for label in self.labels for word in ("--label", label)]
        for option in ("install", "branch"):
            if getattr(self, option) != getattr(Pipeline, option):
                words += [f"--{option}", getattr(self, option)]
        return shlex.join(words)


def render(pipeline: Pipeline, cells: Sequence[Cell]) -> str:
    texts = [pipeline.matrix, pipeline.install, pipeline.branch, *pipeline.labels, *pipeline.only]
    for value in texts:
        # Both services expand $ before any shell or YAML quoting applies.
        if "$" in value or not value.isprintable() or not value:
            raise InputError(f"{value!r} cannot go into a pipeline: use printable text without $.")
    if pipeline.service == "github" and len(cells) > _MOST_GITHUB_JOBS:
        raise InputError(
            f"GitHub runs at most {_MOST_GITHUB_JOBS} jobs of a matrix, and this one has "
            f"{len(cells)} cells. Narrow it with --profile or --only."
        )
    # Other delimiters, as GitHub's own expressions use braces.
    environment = jinja2.Environment(
        "<%",
        "%>",
        "<[",
        "]>",
        loader=jinja2.PackageLoader(__name__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["yaml"] = json.dumps
    jobs = _jobs(cells, pipeline.labels)
    return environment.get_template(f"{pipeline.service}.yml.jinja").render(
        pipeline=pipeline,
        only=" ".join(split_globs(pipeline.only)) or "*",
        first_jobs=[job for job in jobs if not job["weights_from"]],
        later_jobs=[job for job in jobs if job["weights_from"]],
    )


def _jobs(cells: Sequence[Cell], labels: Sequence[str]) -> list[dict[str, object]]:
    """One seed gives other initial weights in other versions of Keras, except for MNIST.

    So the first cell of any other workload runs ahead, and the rest start from its weights.
    """
    first = {cell.workload.name: cell for cell in reversed(cells) if not cell.workload.builtin}
    jobs: list[dict[str, object]] = []
    for cell in cells:
        leader = first.get(cell.workload.name, cell)
        jobs.append(
            {
                "cell": cell.id,
                "labels": [label.replace("{gpus}", str(cell.devices)) for label in labels],
                # A job runs plain Keras as well, so that the speed-up is measured on one machine.
                "minutes": _SET_UP_MINUTES + 2 * math.ceil(cell.settings.timeout_seconds / 60),
                "weights_from": None if leader is cell else leader.id,
            }
        )
    return jobs
