"""Has uv choose the releases for some lines, and finds the line at fault if it cannot."""

import platform
import re
import sys
import tempfile
import tomllib
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gpu_matrix.environments import installers, wheels
from gpu_matrix.environments.indexes import Indexes
from gpu_matrix.environments.requirements import Line
from gpu_matrix.errors import BuildError, GpuMatrixError, InputError

Package = dict[str, Any]  # An entry of [[packages]] in the standard pylock.toml format.

_CONFLICT = re.compile("No solution found|incompatible with the current platform")
_NO_CONNECTION = re.compile("Request failed after|Failed to fetch|error sending request")


class ConflictError(InputError):
    """No set of releases meets the requirements."""


def compile_arguments(python: str, machine: str = platform.machine()) -> list[str]:
    """The start of a uv command that resolves for the Python and the system of a cell."""
    return [
        *("pip", "compile", "--quiet", "--no-header", "--no-python-downloads"),
        *("--python-version", python, "--python", sys.executable),
        f"--python-platform={machine}-manylinux_2_{wheels.GLIBC_MINOR}",
    ]


@dataclass(frozen=True)
class Problem:
    lines: Sequence[Line]  # The requirements and the constraints.
    indexes: Indexes
    python: str
    excluded: Collection[str] = ()  # Packages to leave out even if another depends on them.
    preferred: Mapping[str, str] = field(default_factory=dict)  # Versions to keep where possible.
    flags: Sequence[str] = ()

    def solve(self) -> dict[str, Package]:
        """The chosen packages by name. An error names the line at fault."""
        try:
            return self._compile()
        except BuildError as error:
            raise self._explain(str(error)) from None

    def attempt(self) -> dict[str, Package] | None:
        """The chosen packages, or None if the lines conflict."""
        try:
            return self._compile()
        except BuildError as error:
            if _CONFLICT.search(str(error)):
                return None
            raise self._explain(str(error)) from None

    def _compile(self) -> dict[str, Package]:
        if self.indexes.values("--prefer-binary"):  # uv does not have this option.
            with suppress(BuildError):
                return self._run("--only-binary=:all:")
        return self._run()

    def _overrides(self) -> list[str]:
        """Where a package depends on a path or a URL, the wheel that was cached for it counts."""
        if "--no-deps" in self.flags:  # Only such a problem has paths that are not yet cached.
            return []
        cached = [line for line in self.lines if line.rest.startswith("@")]
        needs = (each for line in cached for each in wheels.dependencies(line.text))
        by_location = {each.name for each in needs if wheels.names_a_location(each)}
        return [line.text for line in cached if line.name in by_location]

    def _run(self, *flags: str) -> dict[str, Package]:
        lines = [line for line in self.lines if line.name not in self.excluded]
        wanted = [line.text for line in lines if not line.constrains]
        earlier = ", ".join(f'{{name="{n}", version="{v}"}}' for n, v in self.preferred.items())
        files = {
            "requirements": [*self.indexes.as_text(), *wanted],
            "constraints": [line.text for line in lines if line.constrains],
            "overrides": self._overrides(),
            "excludes": self.excluded,
            # uv starts from the versions in its output file.
            "pylock.toml": ['lock-version="1.0"', 'created-by="uv"', f"packages=[{earlier}]"],
        }
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in files.items():
                Path(scratch, name).write_text("\n".join(content), "utf-8", errors="replace")
            installers.uv(
                [
                    *compile_arguments(self.python),
                    *(f"--directory={scratch}", "requirements", "--output-file=pylock.toml"),
                    *(f"--{name}={name}" for name in ("constraints", "overrides", "excludes")),
                    *(*self.indexes.uv_flags(), *self.flags, *flags),
                ],
                # Like pip, uv then takes the best release of all the indexes.
                variables={"UV_INDEX_STRATEGY": "unsafe-best-match", **self.indexes.variables()},
            )
            return _read_packages(Path(scratch, "pylock.toml"))

    def _explain(self, said: str) -> GpuMatrixError:
        if _NO_CONNECTION.search(said) and not _CONFLICT.search(said):
            for option in self.indexes.lines:
                if (server := urlsplit(option.text).netloc.rpartition("@")[2]) and server in said:
                    return InputError(f"{option} cannot be used. {said}")
        elif line := self._first_bad_line():
            if near := re.fullmatch(r"([\w.-]+?)(?:\s*[=:]\s*|\s+)(\d[\w.]*)", line.text):
                said = f"Did you mean {near[1]}=={near[2]}?"
            kind = ConflictError if _CONFLICT.search(said) else InputError
            return kind(f"{line} cannot be installed. {said[max(said.find('Because'), 0) :]}")
        return BuildError(f"The requirements could not be resolved. {said}")

    def _first_bad_line(self) -> Line | None:
        """The option or line with which those before it stop being solvable, found by halving."""
        options = self.indexes.lines
        every = [*options, *self.lines]

        def fails_with_the_first(count: int) -> bool:
            indexes, lines = Indexes(options[:count]), every[len(options) : count]
            try:
                replace(self, indexes=indexes, lines=lines)._compile()
            except BuildError:
                return True
            return False

        count = bisect_left(range(len(every) + 1), True, key=fails_with_the_first)
        return every[count - 1] if 0 < count <= len(every) else None


def _read_packages(pylock: Path) -> dict[str, Package]:
    """uv writes paths from the file's folder, which is about to go, so each gets a URL."""
    packages = tomllib.loads(pylock.read_text("utf-8")).get("packages", [])
    for package in packages:
        for file in (*package.get("wheels", []), package.get("archive"), package.get("directory")):
            if file and "path" in file:
                file["url"] = (pylock.parent / file["path"]).resolve().as_uri()
    return {package["name"]: package for package in packages}
