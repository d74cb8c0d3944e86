"""Word processors and web pages put other spaces and quotes where YAML needs its own."""

import re

_SPACES, _INVISIBLE = "\u00a0\u202f", "\u200b\ufeff"
_ODD = f"[{_SPACES}{_INVISIBLE}]"
_CURLY = "\u201c[^\u201c\u201d\\n]*\u201d|\u2018[^\u2018\u2019\\n]*\u2019"
_AS_SYNTAX = re.compile(rf"^-?{_ODD}|{_ODD}$|:{_ODD}|{_ODD}#|^(?:{_CURLY})$")

_PIECE = re.compile(
    rf"""
    (?P<block>^(?P<indent>[ ]*).*:[ ]+[|>][-+]?[ ]*(?:\n(?:(?P=indent)[ ].*|[ ]*$))+)
    | (?P<quoted>(?<![^\s:,\[{{{_INVISIBLE}])(?:"(?:[^"\\]|\\.)*"|'(?:[^']|'')*'))
    | (?P<comment>(?<!\S)\#.*)
    | (?P<curly>(?<![^\s:,\[{{])(?:{_CURLY}|[\u201c\u201d][^\u201c\u201d"\n]*["\u201c\u201d])
        (?=[\s{_INVISIBLE}]*(?:$|[,:\]}}\#])))
    | (?P<blank>^[\t {_SPACES}]+(?=\#|$))
    | (?P<gap>(?<=[^\t \n])[\t ]+|[{_SPACES}])
    | (?P<invisible>[{_INVISIBLE}])
    """,
    re.MULTILINE | re.VERBOSE,
)


def looks_like_syntax(value: str) -> bool:
    """Whether an unquoted value holds what was surely meant as an indent, a gap or its quotes."""
    return _AS_SYNTAX.search(value) is not None


def mend(text: str) -> str:
    """Plain spaces and quotes around the values. Quoted and block values stay as they are."""
    return _PIECE.sub(_mended, re.sub(r"\r\n?", "\n", text))


def _mended(piece: re.Match[str]) -> str:
    if piece["curly"]:
        quote = "'" if piece[0][0] == "\u2018" else '"'
        return quote + piece[0][1:-1] + quote
    if piece["gap"]:  # YAML allows a tab between tokens, but the parser does not.
        return " " * len(piece[0])
    return "" if piece["blank"] or piece["invisible"] else piece[0]
