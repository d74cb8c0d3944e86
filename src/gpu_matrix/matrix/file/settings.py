"""Defaults, and the order in which the sections of a matrix file override them."""

from dataclasses import replace
from typing import Any

from gpu_matrix.matrix.cells import Settings, Workload
from gpu_matrix.matrix.file.schema import Overrides, WorkloadEntry

# These keys of the file are fields of `Settings` too.
_SAME_NAME = ("epochs", "batch_size", "train_rows", "seed", "threads", "onednn", "tests")

_FULL = Settings()
_QUICK = replace(_FULL, epochs=3, tests="fast", timeout_seconds=15 * 60, memory_bytes=4 * 2**30)

# docs/reference/verdict.md derives these from the spread between seeds.
_MNIST_FULL = replace(_FULL, floor=0.986, tolerance_plain=0.004, tolerance_versions=0.004)
_MNIST_QUICK = replace(
    _QUICK, epochs=5, train_rows=2560, floor=0.87, tolerance_plain=0.048, tolerance_versions=0.048
)


def settings_for(
    workload: Workload, entry: WorkloadEntry, profile_name: str, file: Overrides, profile: Overrides
) -> Settings:
    """Apply, in order: the defaults, the file, its profile, the workload and its profile."""
    if profile_name == "full":
        settings = _MNIST_FULL if workload.builtin else _FULL
    else:
        settings = _MNIST_QUICK if workload.builtin else _QUICK
    # A floor of 0.9 that was meant for accuracy says nothing about a loss.
    shares_criteria = workload.metric == "accuracy"
    for section in (file, profile):
        settings = _apply(settings, section, criteria=shares_criteria)
    for section in (entry, entry.profiles.get(profile_name, Overrides())):
        settings = _apply(settings, section, criteria=True)
    return settings


def _apply(settings: Settings, section: Overrides, criteria: bool) -> Settings:
    given: dict[str, Any] = {
        **{key: getattr(section, key) for key in _SAME_NAME},
        "written_epochs": True if section.epochs else None,
        "timeout_seconds": section.timeout,
        "memory_bytes": section.memory,
    }
    if criteria:
        given["floor"] = section.floor
        given["tolerance_plain"] = section.tolerance.plain
        given["tolerance_versions"] = section.tolerance.versions
        written = {kind for kind, value in section.tolerance if value is not None}
        given["written_tolerances"] = settings.written_tolerances | written
    return replace(settings, **{name: value for name, value in given.items() if value is not None})
