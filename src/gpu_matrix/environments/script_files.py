"""Finds a script's own files, and describes the sandbox in which it gets a private view of them."""

import os
import re
import tempfile
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from gpu_matrix import assets
from gpu_matrix.environments import programs, script_variables
from gpu_matrix.environments.backends.base import Sandbox
from gpu_matrix.environments.out_folder import CHECK, EARLIER
from gpu_matrix.environments.project import is_shared
from gpu_matrix.errors import InputError
from gpu_matrix.protocol import ScriptSpec, is_tool_folder
from gpu_matrix.sandbox.plan import SYSTEM_FOLDERS, Plan, outermost

MOST_FILES = 500_000
_MOST_LINK_ENDS = 100
_LONGEST_PATH = 300
_CELL_FOLDERS = {"alive", "input", "kernels", "log", "output"}  # a container's own


@dataclass(frozen=True)
class ScriptFiles:
    spec: ScriptSpec  # for the cell
    sandbox: Sandbox  # for its job

    def sha256(self, but: Path) -> str:
        """Of the code and the variables that it names. For data, size and age stand in."""
        plan = self.sandbox.plan
        places, left_out = [*map(Path, plan.places)], [*map(Path, plan.left_out)]
        entries = (Path(each) for place in places for each in _listed(place, left_out))
        files = [each for each in (*places, *entries) if each.is_file() and each != but]
        named = sorted({*programs.literals(self.spec)} & {*self.sandbox.variables})
        parts: list[object] = [(name, self.sandbox.variables[name]) for name in named]
        for file in files:
            facts = file.stat()
            parts += [
                str(file),
                file if file.suffix == ".py" else (facts.st_size, facts.st_mtime_ns),
            ]
        return assets.digest(parts)


def find_files(
    spec: ScriptSpec,
    out: Path,
    also: Sequence[Path] = (),
    network: bool = False,
    own_variables: Mapping[str, str] = {},
) -> ScriptFiles:
    """The program's folder, the one it starts in, and the paths that it or its arguments name."""
    script_variables.require_tensorflow_backend()
    folder, home, arguments = Path(spec.folder), Path.home().resolve(), spec.arguments
    script = Path(spec.path or folder / "__main__.py")
    variables = script_variables.for_a_script(network) | dict(own_variables)
    import_paths = list(map(Path, spec.import_paths))
    literals = {*programs.literals(spec)}
    words = [*(word.partition("=")[2] for word in arguments), *arguments, *literals]
    words += [variables[name] for name in literals & {*variables}]
    named = [*_paths([*words, *own_variables.values()], [folder, script.parent])]
    repositories = (each for each in script.parents if (each / ".git").exists())
    optional = [folder, *islice(repositories, 1), *filter(Path.exists, import_paths), *named]
    wanted = [*_code(script), *also, *filter(_is_the_users, optional)]
    out, left_out = out.resolve(), [assets.cache_dir(), Path(tempfile.gettempdir())]
    out_is_in_use = any(each.is_relative_to(out) for each in (folder, script, *named))
    left_out += [out / CHECK, out / EARLIER] if out_is_in_use else [out]
    places = outermost([*wanted, *_link_ends(outermost(wanted), left_out)])
    caches = [script_variables.keras_home(), *script_variables.download_folders()]
    plan = Plan(
        folder=str(folder),
        home=str(home),
        places=[*map(str, places)],
        downloads=[str(each) for each in _downloads(caches, home)],
        left_out=[*map(str, left_out)],
        hidden=script_variables.to_hide(
            variables, own_variables, shown=(script, folder, home, out)
        ),
        network=network,
    )
    return ScriptFiles(spec, Sandbox(plan, variables))


def _downloads(caches: Iterable[Path], home: Path) -> list[Path]:
    """Those that exist, and what they link to, since large downloads are often moved away."""
    # A script's HOME is the user's with its links resolved.
    given = Path.home()
    found = [home / c.relative_to(given) if c.is_relative_to(given) else c for c in caches]
    found = [each for each in found if os.access(each, os.R_OK | os.X_OK)]
    found += [each.resolve() for cache in found for each in cache.glob("*") if each.is_symlink()]
    return outermost(each for each in found if each.is_dir() and not is_shared(each.resolve()))


def _link_ends(places: Sequence[Path], left_out: Collection[Path]) -> list[Path]:
    """What symbolic links lead to outside the places."""
    links = (each for place in places for each in _listed(place, left_out) if each.is_symlink())
    ends = {Path(link).resolve() for link in links if Path(link).exists()}
    ends = {end for end in ends if not any(map(end.is_relative_to, places))}
    while len(ends) > _MOST_LINK_ENDS:  # a container needs a mount for each
        crowded, count = Counter(end.parent for end in ends).most_common(1)[0]
        wider = {end.parent for end in ends} if count == 1 else {*outermost([crowded, *ends])}
        if not all(map(_is_the_users, wider - ends)):
            break
        ends = wider
    found = [*filter(_is_the_users, ends)]
    for end in found:
        deque(_listed(end, left_out), maxlen=0)  # refuses one that is past the limit
    return found


def _listed(place: Path, left_out: Collection[Path]) -> Iterator[os.DirEntry[str]]:
    for count, entry in enumerate(_contents(place, left_out), start=1):
        if count > MOST_FILES:
            raise InputError(
                f"{place} holds more than the limit of {MOST_FILES:,} files. "
                "Run the script from a folder of its own, or on a part of its data."
            )
        yield entry


def _contents(folder: Path, left_out: Collection[Path]) -> Iterator[os.DirEntry[str]]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return
    for entry in entries:
        if not entry.is_dir(follow_symlinks=False):
            yield entry
        elif not (is_tool_folder(path := Path(entry)) or path in left_out):
            yield entry
            yield from _contents(path, left_out)


def _paths(words: Iterable[str], starts: Sequence[Path]) -> Iterator[Path]:
    """Those that exist, and absolute ones, which the script may be about to make."""
    for word in {word for word in words if len(word) < _LONGEST_PATH and word.isprintable()}:
        fixed = re.split(r"[*{]", word)[0]
        with suppress(OSError, RuntimeError):
            path = Path(fixed if fixed == word else fixed.rpartition("/")[0]).expanduser()
            for found in {(start / path).resolve() for start in starts}:
                if found.is_dir() or found.is_file() or re.fullmatch(r"/[\w./ -]+", str(path)):
                    yield found


def _is_the_users(path: Path) -> bool:
    return not is_shared(path) and path.parts[1] not in {*SYSTEM_FOLDERS, *_CELL_FOLDERS}


def _code(script: Path) -> list[Path]:
    folder = script.parent
    if not is_shared(folder):
        return [folder]
    return [script, *folder.glob("*.py"), *(mark.parent for mark in folder.glob("*/__init__.py"))]
