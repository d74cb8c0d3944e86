"""Reads YAML within fixed limits, and finds the line of any value.

The nodes come from ruamel's composer, before its constructors would give them types. So every
scalar stays text, an unquoted 2.20 is never the number 2.2, and the schema decides what it means.
"""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from gpu_matrix.errors import MatrixFileError
from gpu_matrix.matrix.file import typography

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000
MAX_CHARACTERS = 2_000

Location = tuple[str | int, ...]

_NULLS = ("", "~", "null", "Null", "NULL")
_STANDARD_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")


class DocumentError(Exception):
    """A problem at a line of the file, or in the file as a whole when `line` is None."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def canonical_key(key: str) -> str:
    """Batch-Size, batch size and batch_size are one key."""
    return re.sub(r"[-\s]+", "_", key.strip().lower())


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        advice = "`gpu-matrix init` writes a starter matrix."
        raise MatrixFileError(f"{path}: no such file. {advice}") from None
    except OSError as error:
        raise MatrixFileError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        limit = f"{MAX_BYTES // 1024} KiB"
        raise MatrixFileError(f"{path}: the file is larger than the limit of {limit}.")
    return content


def parse(text: str) -> Node | None:
    """The root of the file's one document, or None if the file is empty."""
    yaml: Any = YAML(typ="base", pure=True)
    yaml.Composer = _LimitedComposer
    try:
        roots: list[Node] = [root for root in yaml.compose_all(text) if not _is_null(root)]
    except MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except (YAMLError, AssertionError) as error:  # The parser asserts on a %YAML directive.
        raise DocumentError(f"not a YAML text file ({str(error).splitlines()[0]}).") from None
    if len(roots) > 1:
        raise DocumentError("a second YAML document starts here; keep one.", line_of(roots[1]))
    return roots[0] if roots else None


def content_of(node: Node | None) -> Any:
    """The node as dicts, lists, strings and None."""
    if isinstance(node, MappingNode):
        return {key.value: content_of(value) for key, value in _entries(node).values()}
    if isinstance(node, SequenceNode):
        return [content_of(item) for item in node.value]
    return None if node is None or _is_null(node) else node.value


def line_of(node: Node | None, location: Sequence[str | int] = ()) -> int:
    """The line of the deepest key or list item on the way to `location`.

    Steps that the file leaves out, such as the list around a single value, are skipped.
    """
    found = node
    for step in location:
        if isinstance(node, SequenceNode) and isinstance(step, int) and step < len(node.value):
            found = node = node.value[step]
        elif isinstance(node, MappingNode) and isinstance(step, str):
            found, node = _entries(node).get(canonical_key(step), (found, node))
    return found.start_mark.line + 1 if found else 1


class _LimitedComposer(Composer):
    """Stops at the first value past a limit, so that a huge file costs little time."""

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False
        self._values = 0

    def compose_node(self, parent: Node | None, index: object) -> Any:
        event = self.parser.peek_event()
        line = event.start_mark.line + 1
        if isinstance(event, AliasEvent):
            target = self.anchors.get(event.anchor)
            if target is None or target.end_mark is None:
                raise DocumentError(f"*{event.anchor} names no finished anchor above it.", line)
            self._count(target, self.depth, line)
            return super().compose_node(parent, index)
        if event.tag is not None and not _STANDARD_TAG.fullmatch(str(event.tag)):
            raise DocumentError(f"the tag {event.tag} is not allowed; remove it.", line)
        self._count(None, self.depth, line)
        node = super().compose_node(parent, index)
        if isinstance(node, ScalarNode):
            _check_scalar(node)
        return node

    def _count(self, aliased: Node | None, depth: int, line: int) -> None:
        """Count one value. An alias counts as everything that it stands for."""
        self._values += 1
        if depth > MAX_DEPTH:
            raise DocumentError(f"nested deeper than the limit of {MAX_DEPTH} levels.", line)
        if self._values > MAX_VALUES:
            raise DocumentError(
                f"more than the limit of {MAX_VALUES:,} values, with aliases expanded.", line
            )
        if isinstance(aliased, MappingNode | SequenceNode):
            is_list = isinstance(aliased, SequenceNode)
            for child in aliased.value if is_list else chain.from_iterable(aliased.value):
                self._count(child, depth + 1, line)


def _check_scalar(node: ScalarNode) -> None:
    if len(node.value) > MAX_CHARACTERS:
        message = f"a value is longer than the limit of {MAX_CHARACTERS:,} characters."
        raise DocumentError(message, line_of(node))
    if not node.style and typography.looks_like_syntax(node.value):
        message = f"{node.value!r} has a typographic space or quote. Put it in quotes."
        raise DocumentError(message, line_of(node))


def _is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style and node.value in _NULLS


def _entries(mapping: MappingNode) -> dict[str, tuple[Node, Node]]:
    """The keys and values by `canonical_key`, with those that `<<` merges in."""
    own: dict[str, tuple[Node, Node]] = {}
    for key, value in mapping.value:
        if not isinstance(key, ScalarNode) or _is_null(key):
            raise DocumentError("a key must be a word.", line_of(key))
        if (name := canonical_key(key.value)) in own:
            raise DocumentError(
                f"the key {key.value!r} is repeated; it is first set on line "
                f"{line_of(own[name][0])}. Keep one of the two.",
                line_of(key),
            )
        own[name] = key, value
    if "<<" not in own:
        return own
    key, value = own.pop("<<")
    merged: dict[str, tuple[Node, Node]] = {}
    for source in value.value if isinstance(value, SequenceNode) else [value]:
        if not isinstance(source, MappingNode):
            raise DocumentError("`<<` merges only mappings.", line_of(key))
        for name, entry in _entries(source).items():
            merged.setdefault(name, entry)
    return {name: entry for name, entry in merged.items() if name not in own} | own


def _syntax_error(error: MarkedYAMLError, text: str) -> DocumentError:
    mark = error.problem_mark or error.context_mark
    if mark is None:
        return DocumentError(f"not valid YAML: {error.problem}.")
    message = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != mark.line:
        message += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    if re.match(r" *\t", "".join(text.splitlines()[mark.line : mark.line + 1])):
        message += ". Indent with spaces, not tabs"
    return DocumentError(f"{message}.", mark.line + 1)
