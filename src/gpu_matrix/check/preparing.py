"""Turns the user's options into the two sides of a check."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpu_matrix import assets
from gpu_matrix.check.options import CheckOptions, SideOptions
from gpu_matrix.environments import commits, programs, script_files
from gpu_matrix.environments.commits import Tree
from gpu_matrix.environments.host import Host
from gpu_matrix.environments.resolving import Resolved
from gpu_matrix.environments.script_files import ScriptFiles
from gpu_matrix.environments.sides import Needs, between, resolve_sides
from gpu_matrix.protocol import LEGACY_VARIABLE


@dataclass(frozen=True)
class Side:
    """All that may differ between the two runs of a program."""

    packages: Resolved
    files: ScriptFiles
    variables: Mapping[str, str] = field(default_factory=dict)
    devices: int | None = None
    commit: str | None = None  # It is None for the working tree.

    @property
    def wants_legacy_keras(self) -> bool:
        value = self.variables.get(LEGACY_VARIABLE, os.environ.get(LEGACY_VARIABLE, ""))
        return value.lower() in ("1", "true")

    def runs_other_code_than(self, other: "Side") -> bool:
        return self.files.spec.import_paths != other.files.spec.import_paths


def uses_gpus(host: Host, *devices: int | None) -> bool:
    """If this host has too few GPUs for one side, logical devices stand in on both."""
    return 0 < max(1 if count is None else count for count in devices) <= len(host.gpus)


def prepare_sides(options: CheckOptions, host: Host) -> tuple[Side, Side, list[str]]:
    """The old side, the new side, and notes on how their packages were chosen."""
    spec = programs.locate(options.program, Path.cwd())
    tree = (
        commits.check_out(options.old_ref, host.scratch, [host.out, assets.cache_dir()])
        if options.old_ref
        else None
    )
    if tree:  # A program that the commit lacks is refused before anything is downloaded.
        programs.locate(options.program, Path.cwd(), tree=tree)
    is_in_the_project = bool((spec.path and spec.module) or spec.command)
    needs = Needs(
        Path(spec.path).parent if spec.path else Path.cwd(),
        is_in_the_project,
        programs.packages_for(options.program),
    )
    found = resolve_sides(
        options.old.requirements,
        options.new.requirements,
        python=options.python,
        cuda=uses_gpus(host, options.old.devices, options.new.devices),
        in_venv=host.backend.name == "venv",
        needs=needs,
        earlier=tree,
    )

    def side(chosen: SideOptions, packages: Resolved, tree: Tree | None) -> Side:
        located = programs.locate(options.program, Path.cwd(), packages.import_paths, tree)
        arguments = [tree.in_place_of(each) if tree else each for each in options.arguments]
        located = replace(located, arguments=arguments)
        files = script_files.find_files(located, host.out, (), options.network, chosen.variables)
        made = Side(packages, files, chosen.variables, chosen.devices, tree.name if tree else None)
        has_keras_2 = "tf-keras" in packages.pins or str(packages.version("keras")).startswith("2.")
        if LEGACY_VARIABLE in chosen.variables and made.wants_legacy_keras and not has_keras_2:
            return replace(made, packages=between(packages, packages, ["tf-keras"]))
        return made

    return side(options.old, found.old, tree), side(options.new, found.new, None), found.notes
