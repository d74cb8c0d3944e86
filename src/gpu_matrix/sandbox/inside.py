"""What a process needs in order to run the user's program in the sandbox that it is in."""

import functools
import json
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, quote_plus
from xml.sax.saxutils import escape

from gpu_matrix.protocol import GENERATED, ScriptSpec

VIEW_VARIABLE = "GPU_MATRIX_VIEW"
NETWORK_REFUSAL = (
    "The script tried to reach the network. If it needs to, give --network, or `network: true` in "
    "a matrix."
)
# Libraries that are set offline fail without trying to connect.
_OFFLINE_ERROR = re.compile(
    "offline|couldn't connect|couldn't reach|LocalEntryNotFound|outgoing traffic", re.IGNORECASE
)
# A shorter value, such as "1" or "train", is in many texts by chance.
_SHORTEST_VALUE, _SHORTEST_SECRET = 8, 4
_SECRET_NAME = re.compile("(TOKEN|SECRET|PASS|PASSWORD|PASSWD|PWD|KEY|AUTH|PIN)$", re.IGNORECASE)


class HiddenValues:
    """Replaces the values of variables with `${NAME}`, however a message quotes them."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._names = {
            form: name for name, value in variables.items() for form in _forms(name, value)
        }
        longest_first = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def hide(self, text: str) -> str:
        return self._pattern.sub(lambda found: f"${{{self._names[found[0]]}}}", text)


def _forms(name: str, value: str) -> Iterator[str]:
    is_secret = _SECRET_NAME.search(name) and value.lower() not in ("true", "false")
    shortest = _SHORTEST_SECRET if is_secret else _SHORTEST_VALUE
    parts = [each.strip() for each in (value, *value.splitlines())]
    passwords = re.findall(rf"://[^/@:]*:([^/@]{{{_SHORTEST_SECRET},}})@", value)
    for part in [*(each for each in parts if len(each) >= shortest), *passwords]:
        raw = os.fsencode(part)
        yield from (part, repr(part)[1:-1], repr(raw)[2:-1], json.dumps(part)[1:-1])
        yield from (quote(raw), quote_plus(raw), escape(part), escape(part, {'"': "&quot;"}))


@dataclass(frozen=True)
class Paths:
    """How the paths in a sandbox differ from the user's own."""

    root: str = ""  # comes before each path, where the kernel cannot show the view in its place
    places: list[str] = field(default_factory=list)
    originals: dict[str, str] = field(default_factory=dict)  # the user's name for each prefix

    def argument(self, word: str) -> str:
        """An absolute path into one of the places leads into the view."""
        flag, equals, value = word.partition("=")
        if word.startswith("/") or not equals:
            flag, equals, value = "", "", word
        inside = any(Path(value).is_relative_to(place) for place in self.places)
        return f"{flag}{equals}{self.root}{value}" if inside else word

    def as_the_user_knows(self, text: str) -> str:
        for prefix in sorted(self.originals, key=len, reverse=True):
            text = text.replace(prefix, self.originals[prefix])
        return text


@functools.cache
def _told() -> tuple[Paths, HiddenValues, Path | None]:
    """It is read once, before the program can change the variables."""
    if VIEW_VARIABLE not in os.environ:
        return Paths(), HiddenValues({}), None
    told = json.loads(os.environ[VIEW_VARIABLE])
    paths = Paths(**told["paths"])
    values = {name: paths.as_the_user_knows(os.environ.get(name, "")) for name in told["hidden"]}
    return paths, HiddenValues(values), Path(told["refusals"])


def path(original: str) -> Path:
    """Where the program finds what the user calls `original`."""
    return Path(_told()[0].root + original)


def enter(spec: ScriptSpec) -> Path:
    """Set the folder, arguments and import paths as `python SCRIPT` would. Returns the script."""
    script, roots = path(spec.path), list(map(path, spec.import_paths))
    sys.path[:0] = map(str, roots)
    sys.argv = [spec.command or str(script), *map(_told()[0].argument, spec.arguments)]
    os.chdir(path(spec.folder))
    os.environ["PWD"] = str(Path.cwd())
    for added in Path(sysconfig.get_path("platlib")).glob(f"*.dist-info/{GENERATED}/*"):
        for package in filter(Path.is_dir, (root / added.name for root in roots)):
            shutil.copytree(added, package, copy_function=shutil.copyfile, dirs_exist_ok=True)
    return script


def for_the_user(text: str) -> str:
    """With the user's own paths, and without the values of the shell's variables.

    Call it before the text is shortened, as half a value is not recognised.
    """
    paths, values, _ = _told()
    return values.hide(paths.as_the_user_knows(text))


def refusals(error: str) -> str:
    """Sentences on what the sandbox last refused, which may be why the program failed."""
    file = _told()[2]
    refused = file.read_text(errors="replace").splitlines() if file and file.exists() else []
    if os.environ.get("HF_HUB_OFFLINE") and _OFFLINE_ERROR.search(error):
        refused.append(NETWORK_REFUSAL)
    writes = [each for each in refused if each != NETWORK_REFUSAL]
    return " ".join([*writes[-1:], *{NETWORK_REFUSAL}.intersection(refused)])
