"""Ties each release that uv chose to the very files that may be installed for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import parse_wheel_filename

from gpu_matrix.environments import wheels
from gpu_matrix.environments.indexes import Indexes
from gpu_matrix.environments.requirements import Line, local_path
from gpu_matrix.environments.solving import Package
from gpu_matrix.errors import BuildError, InputError


@dataclass(frozen=True)
class Pin:
    """One package of an environment. It holds no URL, so it is safe to print and to store."""

    name: str
    version: str
    hashes: tuple[str, ...] = ()  # Those of the wheels that may be installed.
    build: str = ""  # The package that is installed in its place, such as tensorflow-cpu.
    is_direct: bool = False  # It was asked for by a path or a URL.

    @property
    def entry(self) -> str:
        """Its lines in a lock."""
        return wheels.with_hashes(f"{self.build or self.name}=={self.version}", self.hashes)

    @property
    def requirement(self) -> str:
        """What asks for this release again."""
        wheel = wheels.find(self.hashes) if self.is_direct else None
        return f"{self.name} @ {wheel.as_uri()}" if wheel else f"{self.name}=={self.version}"

    def is_same_as(self, other: "Pin") -> bool:
        return self == other or not set(self.hashes).isdisjoint(other.hashes)


def wheel_hashes(package: Package) -> tuple[str, ...]:
    """The hashes that the indexes give, or none if a local file or one without a hash competes."""
    found = [wheel.get("hashes", {}).get("sha256") for wheel in package.get("wheels", [])]
    if _local_wheels(package) or not all(found):
        return ()
    return tuple(sorted(f"sha256:{each}" for each in found))


def _local_wheels(package: Package) -> list[Path]:
    return [path for wheel in package.get("wheels", []) if (path := local_path(wheel["url"]))]


def pin_all(
    packages: Mapping[str, Package], lines: Sequence[Line], python: str, indexes: Indexes
) -> dict[str, Pin]:
    """Whatever is not a wheel on the default index is put into the cache of wheels."""
    asked = {line.name: line for line in sorted(lines, key=lambda line: bool(line.hashes))}
    pins: dict[str, Pin] = {}
    downloads: list[Line] = []
    for name, package in packages.items():
        line = asked.get(name) or Line(name, f"{name}, which a requirement depends on,")
        try:
            found = _pin(package, line, python, indexes)
        except BuildError as error:
            raise InputError(f"{line} cannot be installed. {error}") from None
        if isinstance(found, Pin):
            pins[name] = found
        else:
            downloads.append(found)
    for is_hashed in (True, False):  # pip wants hashes for all of its requirements or for none.
        if batch := [line for line in downloads if bool(line.hashes) == is_hashed]:
            pins |= {pin.name: pin for pin in map(_of_wheel, _download(batch, python, indexes))}
    return pins


def _pin(package: Package, line: Line, python: str, indexes: Indexes) -> Pin | Line:
    """The package's pin, or the line to download if its wheel must be cached first."""
    if location := _location(package):
        return _of_wheel(wheels.wheel_at(location, (), python, indexes)[0], is_direct=True)
    name, version = package["name"], package["version"]
    exact = Line(f"{name}=={version}", str(line), hashes=line.hashes)
    source_hash = f"sha256:{package.get('sdist', {}).get('hashes', {}).get('sha256')}"
    offered = wheel_hashes(package)
    allowed = tuple(each for each in offered if not line.hashes or each in line.hashes)
    if not package.get("wheels") or (not allowed and source_hash in line.hashes):
        return _of_wheel(_built(exact, source_hash, python, indexes))
    if paths := _local_wheels(package):  # As in pip, these come before an index's.
        best = next((each for each in paths if wheels.hash_of(each) in line.hashes), paths[0])
        return _of_wheel(wheels.keep_if_allowed(best, line.hashes))
    if allowed and not indexes.has_other_servers:
        return Pin(name, version, allowed)
    if wheel := wheels.find(allowed):
        return _of_wheel(wheel)
    return Line(exact.text, exact.origin, hashes=line.hashes or allowed)


def _location(package: Package) -> str | None:
    """The URL of a package that comes from no index."""
    place = package.get("vcs") or package.get("archive") or package.get("directory")
    if not place:
        return None
    url: str = place["url"]
    if "vcs" in package:
        url = f"{place['type']}+{url}@{place['commit-id']}"
    return f"{url}#subdirectory={place['subdirectory']}" if "subdirectory" in place else url


def _built(line: Line, source_hash: str, python: str, indexes: Indexes) -> Path:
    """A source archive whose hash the index gives is built only once for each Python."""
    if source_hash.endswith(":None") or (line.hashes and source_hash not in line.hashes):
        return wheels.build(line, python, indexes)
    key = f"built-{source_hash}-{python}"
    source = Line(line.text, hashes=(source_hash,))
    built = wheels.find([key]) or wheels.keep(wheels.build(source, python, indexes), key)
    return wheels.keep(built)


def _download(lines: Sequence[Line], python: str, indexes: Indexes) -> list[Path]:
    entries = [wheels.with_hashes(line.text, line.hashes) for line in lines]
    try:
        return wheels.download(entries, python, indexes)
    except BuildError as error:
        if len(lines) == 1:
            raise InputError(f"{lines[0]} cannot be installed. {error}") from None
    # One at a time, so that the error names its line.
    return [wheel for line in lines for wheel in _download([line], python, indexes)]


def _of_wheel(wheel: Path, is_direct: bool = False) -> Pin:
    name, version, *_ = parse_wheel_filename(wheel.name)
    return Pin(name, str(version), (wheel.parent.name.replace("-", ":"),), is_direct=is_direct)
