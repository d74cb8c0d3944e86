"""From a user's requirements to an exact environment, and from one environment to the next."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from gpu_matrix.environments import builds, installers, pins, wheels
from gpu_matrix.environments.builds import family
from gpu_matrix.environments.indexes import Indexes
from gpu_matrix.environments.locks import Software
from gpu_matrix.environments.pins import Pin
from gpu_matrix.environments.releases import DEFAULT_PYTHON, Environment
from gpu_matrix.environments.requirements import Line
from gpu_matrix.environments.solving import ConflictError, Package, Problem
from gpu_matrix.environments.wanted import Wanted
from gpu_matrix.errors import BuildError, InputError

# The code that runs in a cell imports these, besides TensorFlow's own dependencies.
_OUR_NEEDS = ("boltons", "filelock", "packaging", "pytimeparse2")
OLDEST = Version("2.12")  # the first with wheels for Python 3.11
TOO_OLD = (
    f"A check goes back to TensorFlow {OLDEST}. Move to that release first, which still has Keras "
    f"2. To check the rest of the way, give --old tensorflow=={OLDEST}.1 and your other packages."
)
_NEEDS_NUMPY_2 = Version("2.22")  # It declares that NumPy 1.26 will do, but crashes with that.


@dataclass(frozen=True)
class Resolved:
    """An exact environment. Its packages go by their usual names, such as keras for a nightly."""

    pins: Mapping[str, Pin]
    python: str = DEFAULT_PYTHON
    cuda: bool = False
    requested: Mapping[str, Line] = field(default_factory=dict)  # The others are dependencies.
    indexes: Indexes = field(default_factory=Indexes)
    projects: Mapping[str, Path] = field(default_factory=dict)  # The folders of local packages.
    editable: Set[str] = frozenset()  # These are imported from their folders.

    def version(self, name: str) -> str | None:
        return self.pins[name].version if name in self.pins else None

    @property
    def import_paths(self) -> list[Path]:
        return [folder for name, folder in self.projects.items() if name in self.editable]

    def changes_to(self, other: "Resolved") -> dict[str, tuple[str | None, str | None]]:
        """The two versions of each package that differs, with a hash if only the content does."""
        changes: dict[str, tuple[str | None, str | None]] = {}
        for name in sorted({*self.pins, *other.pins}):
            a, b = self.pins.get(name), other.pins.get(name)
            if not (a and b) or a.version != b.version:
                changes[name] = self.version(name), other.version(name)
            elif not a.is_same_as(b):
                changes[name] = (
                    f"{a.version} ({a.hashes[0][:15]})",
                    f"{b.version} ({b.hashes[0][:15]})",
                )
        return changes

    def is_same_as(self, other: "Resolved") -> bool:
        """Whether both have the same Python and the same files of the same packages."""
        return (self.python, self.cuda) == (other.python, other.cuda) and not self.changes_to(other)

    @property
    def software(self) -> Software:
        python = None if self.python == DEFAULT_PYTHON else self.python
        tensorflow, keras = str(self.version("tensorflow")), str(self.version("keras"))
        entries = tuple(self.pins[name].entry for name in sorted(self.pins))
        return Software(Environment(tensorflow, keras, python=python), self.cuda, pins=entries)


def resolve(wanted: Wanted) -> Resolved:
    """The newest releases that `wanted` allows."""
    problem = _problem(wanted, {})
    return _finish(wanted, _without_rivals(problem, problem.solve()), wanted.named)


def lay_over(old: Resolved, new: Wanted) -> Resolved:
    """What `new` names changes. Any other package moves only if that cannot be had otherwise."""
    kept = _still_requested(old, new)
    packages = _solve_over(old, new, kept)
    versions = {family(name): package.get("version", "0") for name, package in packages.items()}
    needs_numpy_2 = Version(versions["tensorflow"]).release >= _NEEDS_NUMPY_2.release
    if needs_numpy_2 and versions.get("numpy", "").startswith("1.") and "numpy" not in new.named:
        limit = Line("numpy>=2", "NumPy 2, which this TensorFlow needs,", constrains=True)
        packages = _solve_over(old, replace(new, lines=(*new.lines, limit)), kept)
    hashed = {line.name for line in new.lines if line.hashes}
    projects = {name: folder for name, folder in old.projects.items() if name not in new.named}
    unchanged = {
        name: pin
        for name, pin in old.pins.items()
        if name not in {*new.named, *hashed}
        and (name in projects or packages.get(pin.name, {}).get("version") == pin.version)
    }
    changed = {name: each for name, each in packages.items() if family(name) not in unchanged}
    needs = {name: old.pins[name] for name in _OUR_NEEDS if name in old.pins}
    editable = {*new.editable, *(name for name in old.editable if name in projects)}
    new = replace(new, projects={**projects, **new.projects}, editable=editable)
    return _finish(new, changed, {**kept, **new.named}, needs | unchanged)


def _still_requested(old: Resolved, new: Wanted) -> dict[str, Line]:
    """What the old side asked for and the new one does not name, without the old limits.

    The dependencies of a local project count as requested, so its own limits give way too.
    """
    requested = dict(old.requested)
    for name in old.projects.keys() - new.named.keys():
        for needed in wheels.dependencies(old.pins[name].requirement):
            requested.setdefault(family(needed.name), replace(needed, origin=str(requested[name])))
    kept = {}
    for name, line in requested.items():
        if pin := old.pins.get(name):
            place = Line(pin.requirement).rest if pin.is_direct else ""
            kept[name] = replace(line.asking_for(pin.name, line.extras, place), hashes=())
    return kept


def _solve_over(old: Resolved, new: Wanted, kept: Mapping[str, Line]) -> dict[str, Package]:
    others = [pin for name, pin in old.pins.items() if name not in new.named]
    exact = [Line(f"{pin.name}=={pin.version}", constrains=True) for pin in others]
    projects = [old.pins[name].name for name in old.projects if name not in new.named]
    preferred = {pin.name: pin.version for pin in others}
    plain = _problem(new, kept)
    loose = replace(plain, excluded=[*plain.excluded, *projects], preferred=preferred)
    candidates = [loose]
    if new.own_indexes.replaces_the_default:
        # pip would not look there for what is installed already, so the old sources stay in use.
        both = old.indexes.followed_by(new.own_indexes.beside_the_default())
        named = [Line(f"{n}=={v}", constrains=True) for n, v in new.newest.items()]
        candidates.append(replace(loose, indexes=both, lines=[*loose.lines, *named]))
    for candidate in candidates:  # Each is first tried with all other packages held in place.
        for each in (replace(candidate, lines=[*candidate.lines, *exact]), candidate):
            if (packages := each.attempt()) is not None:
                packages = _without_rivals(each, packages)
                return packages if each.indexes == new.indexes else _from_own(old, new, packages)
    return candidates[-1].solve()


def _from_own(old: Resolved, new: Wanted, packages: dict[str, Package]) -> dict[str, Package]:
    """Look up each new release again, on only those indexes that the new side allows."""
    lines = [
        replace(new.named.get(family(name), Line(name)), text=f"{name}=={package['version']}")
        for name, package in packages.items()
        if ("wheels" in package or "sdist" in package)
        and (family(name) in new.named or old.version(family(name)) != package["version"])
    ]
    return packages | Problem(lines, new.indexes, new.python, flags=["--no-deps"]).solve()


def _problem(wanted: Wanted, kept: Mapping[str, Line]) -> Problem:
    """The wanted lines, what an earlier side still asks for, and TensorFlow for this host."""
    lines = [
        line.asking_for(wanted.named[name].name, line.extras, "") if name in wanted.named else line
        for name, line in kept.items()
    ]
    chosen = {**kept, **wanted.named}
    tensorflow = chosen.get("tensorflow") or Line("tensorflow", "TensorFlow, which a check needs,")
    extras = builds.CUDA_EXTRA if wanted.cuda else frozenset()
    lines = [tensorflow.asking_for(tensorflow.name, extras, ""), *lines]
    direct = [line for line in (*lines, *wanted.lines) if line.rest.startswith("@")]
    # An earlier side's choice gives way if the new one depends on a nightly build in its place.
    decided = {**{n: each for n, each in kept.items() if each.name != n}, **wanted.named}
    excluded = [rival for line in decided.values() for rival in builds.rivals(line.name)]
    ordered = dict.fromkeys([*direct, *lines, *wanted.lines])  # A name alone may be on no index.
    return Problem(list(ordered), wanted.indexes, wanted.python, excluded)


def _without_rivals(problem: Problem, packages: dict[str, Package]) -> dict[str, Package]:
    """A dependency on a special build, as tf-nightly has on keras-nightly, replaces the usual."""
    losers = []
    for members in builds.FAMILIES.values():
        losers += [name for name in members if name in packages][1:]
    return replace(problem, excluded=[*problem.excluded, *losers]).solve() if losers else packages


def _finish(
    wanted: Wanted,
    packages: dict[str, Package],
    requested: Mapping[str, Line],
    inherited: Mapping[str, Pin] = {},
) -> Resolved:
    chosen, indexes = dict(inherited), wanted.indexes
    if build := _cpu_build(wanted, packages.get("tensorflow")):
        chosen["tensorflow"] = build
        packages = {name: each for name, each in packages.items() if name != "tensorflow"}
    found = pins.pin_all(packages, wanted.lines, wanted.python, indexes)
    chosen |= {family(name): pin for name, pin in found.items()}
    chosen |= _our_needs([name for name in _OUR_NEEDS if name not in chosen], wanted)
    for name, line in wanted.named.items():
        if name not in chosen or chosen[name].name != line.name:
            raise InputError(f"{line} cannot be installed together with the other requirements.")
    if Version(version := chosen["tensorflow"].version).release < OLDEST.release:
        cause = wanted.named.get("tensorflow") or wanted.named.get("keras") or "The request"
        raise ConflictError(f"{cause} takes TensorFlow {version}. {TOO_OLD}")
    return Resolved(
        chosen, wanted.python, wanted.cuda, requested, indexes, wanted.projects, wanted.editable
    )


def _cpu_build(wanted: Wanted, package: Package | None) -> Pin | None:
    """The smaller build, if the default index's TensorFlow was chosen and no hash insists on it."""
    is_hashed = any(line.hashes for line in wanted.lines if line.name == "tensorflow")
    is_free = not (wanted.cuda or is_hashed or wanted.indexes.replaces_the_default)
    if not (is_free and package and pins.wheel_hashes(package) and builds.has_a_cpu_build()):
        return None
    lines = [Line(f"{name}=={package['version']}") for name in ("tensorflow", "tensorflow-cpu")]
    usual = Problem(lines, Indexes(), wanted.python, flags=["--no-deps"]).attempt()
    if usual is None or pins.wheel_hashes(usual["tensorflow"]) != pins.wheel_hashes(package):
        return None
    hashes = pins.wheel_hashes(usual["tensorflow-cpu"])
    return Pin("tensorflow", package["version"], hashes, "tensorflow-cpu") if hashes else None


def _our_needs(names: Sequence[str], wanted: Wanted) -> dict[str, Pin]:
    """They come from the default index if the user's own sources lack them."""
    if not names:
        return {}
    lines = [Line(name, f"{name}, which gpu-matrix needs,") for name in names]
    problem = Problem(lines, wanted.indexes, wanted.python, flags=["--no-deps"])
    if (packages := problem.attempt()) is None:
        packages = (problem := replace(problem, indexes=Indexes())).solve()
    return pins.pin_all(packages, lines, wanted.python, problem.indexes)


def releases(name: str, indexes: Indexes, python: str = DEFAULT_PYTHON) -> list[Version]:
    """A package's final releases for a cell's Python, oldest first. pip leaves out yanked ones."""
    arguments = ["index", "versions", name, f"--python-version={python}"]
    said = installers.pip(arguments, variables=indexes.variables())
    listed = re.search(r"^Available versions: (.*)", said, re.MULTILINE)
    if listed is None:
        raise BuildError(f"The package index did not list the releases of {name}.")
    return sorted(map(Version, listed[1].split(", ")))
