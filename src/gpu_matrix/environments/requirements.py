"""Collects the lines of `--old` and `--new`, so that single ones can be replaced and named.

uv decides what a line means and whether it is valid. This module only decodes the files, follows
their includes, and finds the name of the package or the option that a line starts with.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

import requests
from packaging.markers import Marker
from packaging.utils import canonicalize_name

from gpu_matrix.decoding import decode
from gpu_matrix.environments import redaction
from gpu_matrix.environments.index_settings import uv_variables
from gpu_matrix.errors import InputError

MAX_BYTES = 4 * 2**20
ARCHIVES = (".whl", ".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_START = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:\[([^\]]*)\])?\s*(?=[=<>!~@;(]|$)")
_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[\s=]*(.*)")
_HASH = re.compile(r"\s+--hash[\s=]+(\S+)")
_LONG_NAMES = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable"}
_LONG_NAMES |= {"-i": "--index-url", "-f": "--find-links"}


@dataclass(frozen=True)
class Line:
    """A requirement, a constraint or an option. For an option, `text` is its value."""

    text: str = field(repr=False)  # It may hold a secret, so messages use `str(line)`.
    origin: str = ""  # Such as "old.txt, line 3 (keras==3.8.0)".
    option: str = ""
    hashes: tuple[str, ...] = ()
    constrains: bool = False

    def __str__(self) -> str:
        return redaction.redact(self.origin or self.text)

    @property
    def name(self) -> str:
        """The package's normalized name, or "" if the line does not start with one."""
        start = None if self.option else _START.match(self.text)
        return canonicalize_name(start[1]) if start and not start[1].endswith(ARCHIVES) else ""

    @property
    def extras(self) -> frozenset[str]:
        start = _START.match(self.text)
        return frozenset(re.findall(r"[\w.-]+", start[2] or "") if start else ())

    @property
    def rest(self) -> str:
        """What follows the name and the extras: versions or a URL, and a marker."""
        return _START.sub("", self.text, count=1) if self.name else self.text

    def applies_to(self, values: dict[str, str]) -> bool:
        """Whether its marker holds for a Python with these values."""
        marker = self.rest.partition(";")[2]
        return not marker or Marker(marker).evaluate(values)

    def asking_for(self, name: str, extras: frozenset[str], rest: str) -> "Line":
        """Another requirement, which messages still trace to this line."""
        listed = f"[{','.join(sorted(extras))}]" if extras else ""
        return replace(self, text=f"{name}{listed} {rest}".strip(), option="")


def read(flag: str, given: str) -> list[Line]:
    """`given` is a requirements file, or one line of such a file."""
    if os.path.isfile(given) and not given.endswith(ARCHIVES):  # noqa: PTH113 (it may be long)
        lines = list(_file_lines(given, flag, False, set()))
    elif re.fullmatch(r"[^=<>@:]*\.(txt|in|lock|pip|toml|ya?ml)", given):
        raise InputError(f"{flag}: there is no requirements file {given}.")
    else:
        lines = parse(given, flag)
    if not lines:
        raise InputError(f"{flag}: {redaction.redact(given)} names no requirement.")
    return lines


def parse(content: str, origin: str) -> list[Line]:
    """The lines of a text that is in no file of the user's."""
    return list(_lines(content, "", origin, False, set()))


def _file_lines(
    file: str, named_at: str, constrains: bool, seen: set[tuple[str, bool]]
) -> Iterator[Line]:
    key = (file if "://" in file else os.path.realpath(file), constrains)
    if key in seen:
        return
    seen.add(key)
    try:
        content = _first_bytes(file, MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(redaction.redact(f"{named_at}: cannot read {file}: {reason}.")) from None
    if len(content) > MAX_BYTES:
        shown = redaction.redact(file)
        raise InputError(f"{shown} is larger than the limit of {MAX_BYTES // 2**20} MiB.")
    yield from _lines(decode(content), file, named_at, constrains, seen)


def _first_bytes(file: str, count: int) -> bytes:
    if "://" not in file:
        with Path(file).open("rb") as opened:
            return opened.read(count)
    settings = {**os.environ, **uv_variables()}
    roots, proxy = settings.get("SSL_CERT_FILE") or True, uv_variables().get("HTTPS_PROXY")
    proxies = {"https": proxy} if proxy else None
    with requests.get(file, stream=True, timeout=60, verify=roots, proxies=proxies) as reply:
        reply.raise_for_status()
        content = bytearray()
        for chunk in reply.iter_content(2**16):
            content += chunk
            if len(content) >= count:
                break
        return bytes(content)


def _lines(
    content: str, file: str, named_at: str, constrains: bool, seen: set[tuple[str, bool]]
) -> Iterator[Line]:
    for number, typed in _joined(content):
        place = f"{redaction.redact(file)}, line {number}" if file else named_at
        try:
            text = redaction.expand(typed)
        except KeyError as error:
            raise InputError(f"{place}: the variable {error.args[0]} is not set.") from None
        origin = f"{place} ({redaction.redact(_HASH.sub('', typed))[:200]})"
        if not text.startswith("-"):
            hashes = tuple(_HASH.findall(text))
            yield Line(_HASH.sub("", text), origin, hashes=hashes, constrains=constrains)
            continue
        for part in re.split(r" (?=--?[a-z])", text):
            found = _OPTION.fullmatch(part)
            option = _LONG_NAMES.get(found[1], found[1]) if found else part
            value = found[2].strip("\"'") if found else ""
            if option in ("--requirement", "--constraint"):
                only_limits = constrains or option == "--constraint"
                yield from _file_lines(_beside(file, value), place, only_limits, seen)
            elif option == "--find-links":
                yield Line(_links_url(file, value, origin), origin, option)
            else:
                yield Line(value, origin, option)


def _joined(content: str) -> Iterator[tuple[int, str]]:
    """Each line's number and text, with continuations joined and comments taken out."""
    pending: list[str] = []
    for number, raw in enumerate([*content.splitlines(), ""], start=1):
        pending.append(re.sub(r"(^|\s)#.*", "", re.sub("[\ufeff\u200b]", "", raw)).rstrip())
        if not pending[-1].endswith("\\"):
            if line := " ".join("".join(part.removesuffix("\\") for part in pending).split()):
                yield number - len(pending) + 1, line
            pending.clear()


def local_path(target: str) -> Path | None:
    """The path that a path or a file: URL stands for, and None for any other URL."""
    if target.startswith("file:"):
        return Path(unquote(urlsplit(target).path))
    return None if "://" in target else Path(os.path.expanduser(target.replace("\\", "/")))  # noqa: PTH111


def _beside(file: str, target: str) -> str:
    if "://" in file and not target.startswith("file:"):
        return urljoin(file, target)
    path = local_path(target)
    return str(Path(file).parent / path) if path else target


def _links_url(file: str, target: str, origin: str) -> str:
    """Like pip, this looks for a folder beside the file first, and then in the current folder."""
    if (path := local_path(target)) is None:
        return target
    for each in (Path(file).parent / path, path):
        if os.path.exists(each):  # noqa: PTH110
            return each.resolve().as_uri()
    raise InputError(f"{origin}: there is no such folder.")
