"""Writes the edit that puts `to_multi_gpu` in the place of a strategy's scope, as a diff."""

import ast
import difflib
import linecache
from collections.abc import Iterator, Sequence
from types import FrameType

from gpu_matrix.cell import frames

_USES_OF_A_MODEL = {"fit", "evaluate", "predict", "train_on_batch", "run"}


def diff(frame: FrameType, line: int, models: Sequence[str], count: int) -> str | None:
    """`models` are the names that the scope at this line of the frame has given to models."""
    before = linecache.getlines(frame.f_code.co_filename)
    try:
        nodes = list(ast.walk(ast.parse("".join(before))))
    except SyntaxError:  # The file has changed since it was imported.
        return None
    scope = next((n for n in nodes if isinstance(n, ast.With) and n.lineno == line), None)
    if scope is None or len(scope.items) > 1 or scope.body[0].lineno == line or not models:
        return None
    after = dict(enumerate(before, start=1))
    indent = before[line - 1][: scope.col_offset]
    _take_out_of(scope, after)
    added = [f"{name} = to_multi_gpu({name}, n_gpus={count})" for name in models]
    added.insert(0, "from multi_gpu import to_multi_gpu")
    # The models are whole by the time that the scope first uses one, or else when it ends.
    at = next(
        (each.lineno - 1 for each in scope.body if _uses_a_model(each)), scope.end_lineno or 0
    )
    ending = "\n" if after[at] and not after[at].endswith("\n") else ""
    after[at] += ending + "".join(f"{indent}{each}\n" for each in added)
    for call in _strategies(nodes):
        # With TensorFlow's default strategy, the program's other uses of its own change nothing.
        last = call.end_lineno or call.lineno
        start = before[call.lineno - 1].encode()[: call.col_offset].decode()
        end = before[last - 1].encode()[call.end_col_offset :].decode()
        module = ast.unparse(call.func).rpartition("distribute.")[0]
        after |= dict.fromkeys(range(call.lineno, last + 1), "")
        after[last] = f"{start}{module or 'tf.'}distribute.get_strategy(){end}"
    name = frames.path_of(frame)
    edited = "".join(after.values()).splitlines(keepends=True)
    return "".join(difflib.unified_diff(before, edited, f"a/{name}", f"b/{name}", n=1))


def _take_out_of(scope: ast.With, lines: dict[int, str]) -> None:
    texts = (n for n in ast.walk(scope) if isinstance(n, ast.Constant | ast.JoinedStr))
    inside_a_text = {at for n in texts for at in range(n.lineno + 1, (n.end_lineno or 0) + 1)}
    first = scope.body[0]
    inner, outer = (lines[n.lineno][: n.col_offset] for n in (first, scope))
    header_end = scope.items[0].context_expr.end_lineno or scope.lineno
    for at in range(scope.lineno, (scope.end_lineno or 0) + 1):
        if at <= header_end:
            lines[at] = ""
        elif at not in inside_a_text and lines[at].startswith(inner):
            lines[at] = outer + lines[at].removeprefix(inner)


def _uses_a_model(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return False
    calls = (n.func for n in ast.walk(statement) if isinstance(n, ast.Call))
    is_used = any(isinstance(f, ast.Attribute) and f.attr in _USES_OF_A_MODEL for f in calls)
    return is_used or isinstance(statement, ast.Return)


def _strategies(nodes: Sequence[ast.AST]) -> Iterator[ast.Call]:
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("MirroredStrategy"):
            yield node
