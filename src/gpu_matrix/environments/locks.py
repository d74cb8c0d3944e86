"""Hash-locked requirements: those under ci/locks, and those resolved for any other software."""

import platform
import re
import tempfile
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock
from packaging.utils import NormalizedName, canonicalize_name, canonicalize_version

from gpu_matrix import assets
from gpu_matrix.environments import builds, installers, requirements, solving, wheels
from gpu_matrix.environments.bytecode import compile_environment
from gpu_matrix.environments.indexes import Indexes
from gpu_matrix.environments.releases import (
    DEFAULT_PYTHON,
    SERIES,
    Environment,
    announce_other_build,
)
from gpu_matrix.errors import BuildError, InputError
from gpu_matrix.files import write_atomically


@dataclass(frozen=True)
class Software:
    """Everything that is installed for a cell."""

    environment: Environment
    cuda: bool = False
    extra: tuple[str, ...] = ()  # A workload's requirements.
    pins: tuple[str, ...] = ()  # If given, these entries are the whole lock.

    @property
    def flavour(self) -> str:
        return "cuda" if self.cuda else "cpu"

    @property
    def python(self) -> str:
        return self.environment.python or DEFAULT_PYTHON

    @property
    def name(self) -> str:
        own = self.pins or self.extra
        extra = f"-with-{assets.digest(own)[:8]}" if own else ""
        return re.sub(r"[^\w.-]", "-", f"{self.environment.id}-{self.flavour}{extra}")

    @property
    def parent(self) -> "Software | None":
        """The software whose image this one's is built on: TensorFlow with its default Keras."""
        parent = Software(self.environment.with_default_keras(), self.cuda)
        if self.pins and not self._has_the_usual_tensorflow():
            return None
        return None if parent == self else parent

    def _has_the_usual_tensorflow(self) -> bool:
        name = "tensorflow" if self.cuda else "tensorflow-cpu"
        own = [entry for entry in self.pins if name_and_version(entry)[0] == name]
        is_from_the_index = bool(own) and wheels.find(hashes(own[0])) is None
        return is_from_the_index and self.environment.series in SERIES

    @property
    def nearest(self) -> "Software | None":
        """The software whose versions this one keeps where it can, so that few packages differ."""
        if self.parent is None and self.environment.python:
            return Software(replace(self.environment, python=None), self.cuda)
        return self.parent

    def requirements(self) -> list[str]:
        lines = (assets.LOCKS / "cell.in").read_text().splitlines()
        common = [line for line in lines if line and not line.startswith("#")]
        return [*self.environment.requirements(self.cuda), *common, *self.extra]


def lock_for(software: Software, log: Path) -> str:
    """The committed lock if there is one, or else one that is resolved once and then cached."""
    machine = platform.machine()
    announce_other_build(software.environment.series, machine)
    if software.pins:
        return "\n".join(software.pins) + "\n"
    software = replace(software, extra=_with_cached_wheels(software))
    shipped = assets.LOCKS / f"{software.name}.txt"
    if shipped.exists() and (text := shipped.read_text()).startswith(_header(software, machine)):
        return text
    preferred = lock_for(software.nearest, log) if software.nearest else ""
    key = assets.digest([_header(software, machine), preferred])[:12]
    cached = assets.cache_dir() / "locks" / f"{software.name}-{key}.txt"
    cached.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{cached}.lock"):
        if not cached.exists():
            write_atomically(cached, resolve_lock(software, machine, preferred, log))
        cached.touch()  # `gpu-matrix cache` reads this as its last use.
    return cached.read_text()


def entries(lock: str) -> list[str]:
    """Each requirement of a lock, with its hashes."""
    return re.findall(r"^[^#\s].*(?:\n[ \t]+--hash.*)*", lock, re.MULTILINE)


def name_and_version(entry: str) -> tuple[NormalizedName, str]:
    name, _, version = entry.split()[0].partition("==")
    return canonicalize_name(name), version


def hashes(entry: str) -> list[str]:
    return re.findall(r"--hash=(\S+)", entry)


def added_to(parent_lock: str, lock: str) -> list[str]:
    """The entries of `lock` that an installation of `parent_lock` does not satisfy."""
    installed = {each for entry in entries(parent_lock) for each in hashes(entry)}
    return [entry for entry in entries(lock) if installed.isdisjoint(hashes(entry))]


def _with_cached_wheels(software: Software) -> tuple[str, ...]:
    """A workload's requirements, with each URL replaced by that of a cached wheel."""
    found = []
    try:
        for text in software.extra:
            (line,) = requirements.read("The workload's requirement", text)
            if not wheels.names_a_location(line):
                found.append(text)
            elif fetched := wheels.fetch(line, software.python, Indexes()):
                found.append(fetched[0].text)
    except InputError as error:  # Only this workload's cells fail, and the run goes on.
        raise BuildError(str(error)) from None
    return tuple(found)


def _header(software: Software, machine: str) -> str:
    wanted = " ".join(software.requirements())
    return f"# Generated for Python {software.python} on {machine} from: {wanted}\n"


def resolve_lock(software: Software, machine: str, preferred: str, log: Path) -> str:
    """Resolve a lock that keeps the versions in the lock `preferred` where it can."""
    with tempfile.TemporaryDirectory() as scratch:
        wanted, output = Path(scratch, "requirements.in"), Path(scratch, "requirements.txt")
        lines, options = software.requirements(), ["--generate-hashes", "--only-binary=:all:"]
        if not software.cuda and builds.has_a_cpu_build(machine):
            # Both builds are resolved, as other packages depend on TensorFlow by its usual name.
            lines.append(f"tensorflow-cpu=={software.environment.tensorflow}")
            options.append("--no-emit-package=tensorflow")
        wanted.write_text("\n".join(lines))
        output.write_text(preferred)  # uv starts from the versions in its output file.
        command = solving.compile_arguments(software.python, machine)
        installers.uv([*command, wanted, "--output-file", output, "--no-annotate", *options], log)
        # A cached wheel is listed by its version and hash, like any other.
        lock = re.sub(r" @ file:\S+/[^/-]+-([^/-]+)-[^/\s]+\.whl", r"==\1", output.read_text())
        return _header(software, machine) + "\n".join(entries(unquote(lock))) + "\n"


def install(lock: str, folder: Path, log: Path) -> None:
    """Install a lock into the empty virtual environment in `folder`."""
    lines = []
    for entry in entries(lock):
        wheel = wheels.find(hashes(entry))
        cached = wheel and f"{name_and_version(entry)[0]} @ {wheel.as_uri()}"
        lines.append(wheels.with_hashes(cached, hashes(entry)) if cached else entry)
    listed = folder / "requirements.txt"
    listed.write_text("\n".join(lines))
    command = ["pip", "install", "--no-deps", "--require-hashes", f"--requirement={listed}"]
    installers.uv([*command, "--python", folder / "bin" / "python"], log)
    if wrong := wrongly_installed(lock, folder):
        raise BuildError(f"{folder} does not have the requested versions of {', '.join(wrong)}.")
    compile_environment(folder, log)


def wrongly_installed(lock: str, folder: Path) -> list[str]:
    """The packages in which a virtual environment differs from a lock."""
    paths = [str(each) for each in folder.glob("lib/python*/site-packages")]
    installed = {
        (canonicalize_name(each.name), canonicalize_version(each.version))
        for each in metadata.distributions(path=paths)
    }
    locked = map(name_and_version, entries(lock))
    requested = {(name, canonicalize_version(version)) for name, version in locked}
    return sorted({name for name, _ in installed ^ requested})
