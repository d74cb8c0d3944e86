"""A cache of wheels, named by their content, for all that the default index has no wheel for.

A path, a URL, a git commit, a source archive or a private index's package becomes a wheel here
first. Locks, virtual environments and images then refer to it only by its hash. So they hold no
URL and no secret, both backends install the same file, and other content gives another lock.
"""

import base64
import hashlib
import os
import platform
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from email import message_from_bytes
from pathlib import Path
from urllib.parse import parse_qs, unquote

from packaging.markers import InvalidMarker, Marker
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from gpu_matrix import assets
from gpu_matrix.environments import commits, installers, pythons
from gpu_matrix.environments.indexes import Indexes
from gpu_matrix.environments.requirements import ARCHIVES, Line, local_path
from gpu_matrix.errors import BuildError, GpuMatrixError, InputError
from gpu_matrix.protocol import GENERATED

# Debian 12 is the oldest system under any base image.
GLIBC_MINOR = 36
_LARGE_FILE_BYTES = 2**20
# With one fixed date in the archive, the same source gives the same wheel. Zip starts in 1980.
_BUILD_VARIABLES = {"SOURCE_DATE_EPOCH": "315532800", "GIT_OPTIONAL_LOCKS": "0"}
_GIT_CREDENTIALS = re.compile(r"git\+(https?://)([^/\s]+)@([^/\s]+)")
_CONDA_HINT = " If `pip freeze` wrote this under conda, use `pip list --format=freeze` instead."


class LocationError(InputError):
    """What a line names by a path or a URL cannot be made into a wheel."""

    def __init__(self, message: str, line: Line) -> None:
        super().__init__(message)
        self.line = line


def find(hashes: Iterable[str]) -> Path | None:
    """The cached wheel that has one of these hashes."""
    for wheel in (wheel for each in hashes for wheel in _folder(each).glob("*.whl")):
        os.utime(wheel.parent)  # `gpu-matrix cache` reads this as its last use.
        return wheel
    return None


def hash_of(wheel: Path, algorithm: str = "sha256") -> str:
    with wheel.open("rb") as file:
        return f"{algorithm}:{hashlib.file_digest(file, algorithm).hexdigest()}"


def keep(wheel: Path, key: str = "") -> Path:
    """Copy a wheel to the cache, under its own hash or under `key`."""
    kept = _folder(key or hash_of(wheel)) / wheel.name
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as scratch:
            Path(shutil.copyfile(wheel, Path(scratch, wheel.name))).replace(kept)
    return kept


def download(entries: Sequence[str], python: str, indexes: Indexes) -> list[Path]:
    """Cache the wheels of these requirements for a cell's Python and system."""
    with tempfile.TemporaryDirectory() as scratch:
        download_to(Path(scratch), entries, python, indexes, None)
        return [keep(wheel) for wheel in Path(scratch).glob("*.whl")]


def download_to(
    folder: Path, entries: Sequence[str], python: str, indexes: Indexes, log: Path | None
) -> None:
    machine = platform.machine()
    systems = [f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 4, -1)]
    target = [f"--platform={system}_{machine}" for system in (*systems, "manylinux2014", "linux")]
    arguments = ["download", "--only-binary=:all:", f"--python-version={python}", *target]
    if indexes.has_own_sources or any("://" in entry for entry in entries):
        arguments.append("--no-cache-dir")  # A file there can change under its name.
    _pip([*arguments, f"--dest={folder}"], entries, indexes.variables(), log)


def build(line: Line, python: str, indexes: Indexes, more: Mapping[str, str] = {}) -> Path:
    """Build a requirement from its source, with the cell's Python if this host has that."""
    text, variables = _without_git_credentials(line.text)
    interpreter = pythons.installed(python) or sys.executable
    chosen = [] if interpreter == Path(sys.executable) else [f"--python={interpreter}"]
    arguments = [*chosen, "wheel", "--no-cache-dir", "--ignore-requires-python"]
    arguments += [f"--no-binary={line.name}"] if line.name else []
    # Without this, pip passes the indexes and their passwords to a second pip as arguments.
    arguments.append("--use-feature=inprocess-build-deps")
    with tempfile.TemporaryDirectory() as scratch:
        variables |= {**indexes.variables(), **_BUILD_VARIABLES, **more}
        _pip([*arguments, f"--wheel-dir={scratch}"], [with_hashes(text, line.hashes)], variables)
        return keep(next(Path(scratch).glob("*.whl")))


def with_hashes(requirement: str, hashes: Iterable[str]) -> str:
    return " \\\n    ".join([requirement, *(f"--hash={each}" for each in hashes)])


def names_a_location(line: Line) -> bool:
    """Whether the line asks for a path or a URL, as opposed to a release on an index."""
    if line.option or line.name:
        return line.option == "--editable" or (not line.option and line.rest.startswith("@"))
    target = re.split(r"[\[;]", line.text)[0].strip()
    return "/" in target or target.startswith((".", "file:")) or target.endswith(ARCHIVES)


def fetch(line: Line, python: str, indexes: Indexes) -> tuple[Line, Path | None] | None:
    """Turn a line with a path or a URL into one that names a cached wheel.

    Also returns the folder, if the line names one. Returns None if its marker does not apply.
    """
    named = Line(line.text)  # After -e, a bare word is a folder and not a name.
    if not named.rest.startswith("@"):
        named = Line("")
    parts = re.fullmatch(
        r"(.*?)(?:\[([\w\s,.-]*)\])?(?:\s*;\s+(.*)|\s+;(.*))?", named.rest[1:] or line.text
    )
    assert parts
    target, marker = parts[1].strip(), parts[3] or parts[4]
    try:
        if marker and not Marker(marker).evaluate(pythons.marker_values(python)):
            return None
        wheel, folder = wheel_at(target, line.hashes, python, indexes)
        if folder and line.option:
            wheel = _without_sources(wheel, folder)
        name = named.name or parse_wheel_filename(wheel.name)[0]
    except (BuildError, InvalidMarker, InvalidWheelFilename, PermissionError) as error:
        raise LocationError(f"{line} cannot be installed. {error}", line) from None
    extras = named.extras | frozenset(re.findall(r"[\w.-]+", parts[2] or ""))
    return line.asking_for(name, extras, f"@ {wheel.as_uri()}"), folder


def dependencies(requirement: str) -> list[Line]:
    """What a wheel in the cache asks for, given as `name @ file:...`."""
    with zipfile.ZipFile(str(local_path(requirement.partition("@")[2].strip()))) as wheel:
        file = min((each for each in wheel.namelist() if each.endswith("-info/METADATA")), key=len)
        return [*map(Line, message_from_bytes(wheel.read(file)).get_all("Requires-Dist", []))]


def _without_sources(wheel: Path, folder: Path) -> Path:
    """An editable project is imported from its folder, so an edit needs no new environment.

    What its build has added to a package is kept apart, for the program's view of that folder.
    """
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(wheel) as whole:
        record = min((each for each in whole.namelist() if each.endswith("-info/RECORD")), key=len)
        kept = {}
        for name in (each for each in whole.namelist() if each[-1] != "/" and each != record):
            roots = [r for r in (folder, folder / "src") if (r / name.partition("/")[0]).exists()]
            if not any((root / name).exists() for root in roots):
                prefix = record.replace("/RECORD", f"/{GENERATED}/") if roots else ""
                kept[prefix + name] = whole.read(name)
        kept[record] = "".join(f'"{name}",,\n' for name in (*kept, record)).encode()
        with zipfile.ZipFile(Path(scratch, wheel.name), "w") as smaller:
            for name, content in kept.items():
                smaller.writestr(zipfile.ZipInfo(name), content)
        return keep(Path(scratch, wheel.name))


def keep_if_allowed(wheel: Path, hashes: Sequence[str]) -> Path:
    """Cache a local wheel, which must have one of the hashes if any are given."""
    algorithms = {each.partition(":")[0] for each in hashes} & {"sha256", "sha384", "sha512"}
    if hashes and {hash_of(wheel, each) for each in algorithms}.isdisjoint(hashes):
        raise BuildError(f"Its hash is {hash_of(wheel)}, which is not among those given.")
    return keep(wheel)


def wheel_at(
    target: str, hashes: tuple[str, ...], python: str, indexes: Indexes
) -> tuple[Path, Path | None]:
    """The cached wheel for a path or a URL, and the folder that it was built from, if any."""
    address, _, fragment = target.partition("#")
    path = local_path(address)
    if path is None:
        if address.partition("?")[0].endswith(".whl"):
            return download([with_hashes(target, hashes)], python, indexes)[0], None
        return build(Line(target, hashes=hashes), python, indexes), None
    if not os.path.exists(path):  # noqa: PTH110 (a name that is too long is no error of its own)
        hint = _CONDA_HINT if target.startswith("file:") else ""
        raise BuildError(f"There is no such file or folder.{hint}")
    details = parse_qs(fragment)
    if path.is_dir():
        folder = path.resolve().joinpath(*details.get("subdirectory", []))
        return _build_a_copy(folder, hashes, python, indexes), folder
    hashes = hashes or tuple(f"sha256:{each}" for each in details.get("sha256", []))
    if path.suffix == ".whl":
        return keep_if_allowed(path, hashes), None
    archive = Line(f"{path.resolve().as_uri()}#{fragment}", hashes=hashes)
    return build(archive, python, indexes), None


def _build_a_copy(folder: Path, hashes: tuple[str, ...], python: str, indexes: Indexes) -> Path:
    """A build writes into the folder that it builds, so it gets a copy."""
    with tempfile.TemporaryDirectory() as scratch:
        copy, index = Path(scratch, folder.name), Path(scratch, ".index")
        _copy_project(folder, copy)
        # `git describe --dirty`, by which some builds find their version, rewrites the index.
        if (copy / ".git").exists():
            with suppress(GpuMatrixError):  # There may be no git, or no commit yet.
                commits.git(copy, "read-tree", "HEAD", index=index)
        source = Line(copy.as_uri(), hashes=hashes)
        return build(source, python, indexes, {"GIT_INDEX_FILE": str(index)})


def _copy_project(source: Path, copy: Path, is_top: bool = True) -> None:
    """Large files and hidden folders are only linked, and earlier builds are left out."""
    copy.mkdir()
    for path in source.iterdir():
        is_built = path.suffix == ".egg-info" or (is_top and path.name == "build" and path.is_dir())
        if is_built or path.name == "__pycache__" or path == copy.parent:
            continue
        if path.is_dir() and not (path.is_symlink() or path.name.startswith(".")):
            if os.access(path, os.R_OK | os.X_OK) and not (path / "pyvenv.cfg").exists():
                _copy_project(path, copy / path.name, is_top=False)
        elif (
            path.is_file() and path.stat().st_size < _LARGE_FILE_BYTES and os.access(path, os.R_OK)
        ):
            shutil.copy(path, copy)
        else:
            (copy / path.name).symlink_to(path)


def _without_git_credentials(text: str) -> tuple[str, dict[str, str]]:
    """pip would put them on git's command line, so git gets them as a header from a variable."""
    found = _GIT_CREDENTIALS.search(text)
    if found is None:
        return text, {}
    scheme, credentials, server = found.groups()
    user, _, password = unquote(credentials).partition(":")
    encoded = base64.b64encode(f"{user}:{password}".encode()).decode()
    index = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    return text.replace(found[0], f"git+{scheme}{server}"), {
        "GIT_CONFIG_COUNT": str(index + 1),
        f"GIT_CONFIG_KEY_{index}": f"http.{scheme}{server}/.extraHeader",
        f"GIT_CONFIG_VALUE_{index}": f"Authorization: Basic {encoded}",
    }


def _pip(
    arguments: Sequence[str],
    entries: Sequence[str],
    variables: dict[str, str],
    log: Path | None = None,
) -> None:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", errors="replace") as listed:
        listed.write("\n".join(entries))
        listed.flush()
        rest = ["--no-deps", "--progress-bar=off", f"--requirement={listed.name}"]
        installers.pip([*arguments, *rest], log, variables | {"GIT_TERMINAL_PROMPT": "0"})


def _folder(key: str) -> Path:
    return assets.cache_dir() / "wheels" / re.sub(r"\W", "-", key)
