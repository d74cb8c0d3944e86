"""Puts all the hooks of a replay in place, once Keras is imported."""

import functools
from contextlib import ExitStack
from pathlib import Path

import tensorflow as tf

from gpu_matrix.cell import seeds
from gpu_matrix.cell.replay.channel import Channel
from gpu_matrix.cell.replay.distributing import Distribution
from gpu_matrix.cell.replay.hooks import Hooks
from gpu_matrix.cell.replay.model_calls import ModelCalls
from gpu_matrix.cell.replay.model_files import ModelFiles
from gpu_matrix.cell.replay.reproducers.search import search
from gpu_matrix.cell.replay.side import Side
from gpu_matrix.cell.replay.watcher import Watcher
from gpu_matrix.cell.reports import Reporter
from gpu_matrix.cell.setup import package_versions, set_up
from gpu_matrix.protocol import LEGACY_VARIABLE, CellSpec, Ending, Outcome, Report, Request
from multi_gpu.compat import scripts


def start_watching(
    request: Request,
    cell: CellSpec | None,
    folder: Path,
    channel: Channel,
    report: Reporter,
    patches: ExitStack,
) -> Watcher:
    side = Side(request, folder, channel, report)
    watcher = Watcher(side, patches)
    side.after_the_end = functools.partial(search, side, watcher.state.initializers, patches)
    watcher.guarded(_place_hooks)(watcher, cell)
    return watcher


def _place_hooks(watcher: Watcher, cell: CellSpec | None) -> None:
    side, patches = watcher.side, watcher.patches
    if cell:
        set_up(cell)
    else:
        # A step that runs again must give the same bits.
        tf.config.experimental.enable_op_determinism()
    distribution = Distribution(side.request, cell, side.report)
    distribution.place_hooks(watcher.hook, patches, functools.partial(_restart, side))
    seeds.seed_keras(cell.seed if cell else 0, patches)
    packages = package_versions()
    if scripts.could_be_legacy():
        packages.pop("tf-keras", None)
    side.report(Report(packages=packages))
    scripts.watch_other_keras(functools.partial(_switch_keras, side), patches)
    side.before_a_call = functools.partial(_check_variable, side)
    Hooks(watcher, distribution)
    ModelCalls(watcher, distribution)
    ModelFiles(watcher)


def _restart(side: Side, variables: dict[str, str]) -> None:
    side.end(Ending(Outcome.RESTART, variables=variables))


def _check_variable(side: Side) -> None:
    """The program may have asked for tf-keras after it imported TensorFlow."""
    if scripts.asked_too_late_for_legacy():
        _switch_keras(side, "tf_keras")


def _switch_keras(side: Side, package: str) -> None:
    if package == "tf_keras":
        _restart(side, {LEGACY_VARIABLE: "1"})
    text = (
        "It uses a layer of the package `keras`, while `tf.keras` is tf-keras. "
        "Use `from tensorflow import keras`."
    )
    side.end(Ending(Outcome.REFUSED, text=text))
