"""Works out how to start a program: a script, a notebook, a module or a project's command."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpu_matrix.decoding import decode
from gpu_matrix.environments import project, script_variables
from gpu_matrix.environments.commits import Tree
from gpu_matrix.errors import InputError
from gpu_matrix.protocol import NotebookCell, ScriptSpec

MODULE_FLAG = "-m "
_MOST_NOTEBOOK_BYTES = 256 * 2**20
_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.\w[\w-]*)*")


def locate(
    program: str, folder: Path, projects: Sequence[Path] = (), tree: Tree | None = None
) -> ScriptSpec:
    """`program` is a path from `folder`, "-m MODULE" or a command. `projects` are editable."""
    paths = script_variables.import_paths()
    if tree:
        if not is_no_file(program, folder):
            program = str(tree.at((folder / program).resolve()))
        folder, paths = tree.at(folder), list(map(tree.at, paths))
    paths += [each for path in projects for each in (path, path / "src")]
    try:
        spec = _located(program, folder, paths)
    except InputError as error:
        if tree is None:
            raise
        raise InputError(f"At {tree.name}: {str(error).replace(f'{tree.folder}/', '')}") from None
    return replace(spec, import_paths=[*dict.fromkeys([*spec.import_paths, *map(str, paths)])])


def _located(program: str, folder: Path, import_paths: Sequence[Path]) -> ScriptSpec:
    root = project.find_root(folder) or folder
    roots = [*import_paths, root, root / "src"]
    if program.startswith(MODULE_FLAG):
        name = program.removeprefix(MODULE_FLAG).strip()
        return replace(_module(name, folder, [folder, *roots], "__main__"), module=name)
    if is_no_file(program, folder):
        entry = _entry_point(program, root)
        module = entry.partition(":")[0].strip()
        return replace(_module(module, folder, roots, "__init__"), command=program, entry=entry)
    file = (folder / program).resolve()
    if file.suffix.lower() == ".ipynb":  # Jupyter starts a notebook in its own folder.
        home = str(file.parent)
        return ScriptSpec(str(file), home, import_paths=[home], cells=_cells(file, program))
    levels = _levels_above(_parse(file, program))
    tops = (each for each in file.parents[levels:] if not (each / "__init__.py").exists())
    top = next(tops, file.parent)
    if not levels:
        return ScriptSpec(str(file), str(folder), import_paths=[str(file.parent), str(top)])
    module = ".".join(file.relative_to(top).with_suffix("").parts)
    return ScriptSpec(
        str(file), str(folder), import_paths=[*map(str, (top, folder, file.parent))], module=module
    )


def packages_for(program: str) -> tuple[str, ...]:
    """What an environment needs in order to start the program."""
    return ("ipython",) if program.lower().endswith(".ipynb") else ()


def is_no_file(program: str, folder: Path) -> bool:
    """Whether it is a module or a command."""
    is_a_name = re.fullmatch(r"[\w.-]{1,200}", program) and not program.endswith((".py", ".ipynb"))
    return program.startswith(MODULE_FLAG) or (bool(is_a_name) and not (folder / program).is_file())


def literals(spec: ScriptSpec) -> Iterator[str]:
    """The strings in the program, and in those of the user's modules that it imports."""
    files = [Path(spec.path)] if spec.path else []
    seen = set(files)
    for file in files:
        for node in (node for tree in _trees(file, spec) for node in ast.walk(tree)):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
            elif isinstance(node, ast.Import | ast.ImportFrom):
                source = getattr(node, "module", None) or ""
                names = {source, *(f"{source}.{each.name}".strip(".") for each in node.names)}
                roots = [*file.parents[: getattr(node, "level", 0)], *map(Path, spec.import_paths)]
                modules = {
                    root / f"{name.replace('.', '/')}.py" for root in roots for name in names
                }
                files += modules - seen
                seen |= modules


def _levels_above(node: ast.AST) -> int:
    """How far up its relative imports go. One in a `try` or an `if` may have an alternative."""
    if isinstance(node, ast.Try | ast.If | ast.expr):
        return 0
    own = node.level if isinstance(node, ast.ImportFrom) else 0
    return max([own, *map(_levels_above, ast.iter_child_nodes(node))])


def _trees(file: Path, spec: ScriptSpec) -> Iterator[ast.AST]:
    if spec.cells is None or str(file) != spec.path:
        with suppress(InputError):
            yield _parse(file, file.name)
        return
    for cell in spec.cells:
        with suppress(SyntaxError, ValueError):
            yield ast.parse(re.sub(r"(?m)^(\s*)[%!].*", r"\1pass", cell.source))


def _parse(file: Path, name: str) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), file.name)
    except OSError as error:
        raise InputError(f"Cannot read the script {name}: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{name} is not a Python script: {error}.") from None


def _module(name: str, folder: Path, roots: Sequence[Path], of_a_package: str) -> ScriptSpec:
    """Its path is empty if the module is none of the user's own, but may be an installed one."""
    if not _DOTTED_NAME.fullmatch(name.replace("-", "_")) or name.endswith(".py"):
        raise InputError(f"{name!r} is not the name of a module, such as package.train.")
    stem, top = name.replace(".", "/"), name.partition(".")[0]
    files = (root / each for root in roots for each in (f"{stem}/{of_a_package}.py", f"{stem}.py"))
    file = next(filter(Path.is_file, files), None)
    if file:
        _parse(file, name)
    elif any((root / top / "__init__.py").exists() for root in roots):
        raise InputError(f"The package {top} has no module {name} that can be run.")
    return ScriptSpec(str(file or ""), str(folder), import_paths=list(map(str, roots)))


def _entry_point(command: str, root: Path) -> str:
    """A setup.py names its commands only once it is installed, so the name itself stands in."""
    listed = project.table(root, "tool.poetry.scripts") | project.table(root, "project.scripts")
    if isinstance(entry := listed.get(command), str):
        return entry.partition("[")[0].replace(" ", "")
    if listed or not any((root / name).is_file() for name in ("setup.py", "setup.cfg")):
        known = f" It has: {', '.join(listed)}." if listed else ""
        raise InputError(f"{command} is neither a file nor a command of [project.scripts].{known}")
    return command


def _cells(file: Path, name: str) -> list[NotebookCell]:
    import nbformat  # It is slow to import, and most programs are no notebooks.

    try:
        if file.stat().st_size > _MOST_NOTEBOOK_BYTES:
            raise InputError(
                f"{name} is over {_MOST_NOTEBOOK_BYTES // 2**20} MiB. Clear its outputs."
            )
        text = json.dumps(json.loads(decode(file.read_bytes())))  # Its errors give the line.
        notebook = nbformat.convert(nbformat.reader.reads(text), 4)
        if odd := {cell.cell_type for cell in notebook.cells} - {"code", "markdown", "raw"}:
            raise ValueError(f"it has a cell of the unknown type {odd.pop()!r}")
        language = notebook.metadata.get("kernelspec", {}).get("language") or "python"
        cells = [
            NotebookCell(number, re.sub(r"\r\n?", "\n", cell.source), "raises-exception" in tags)
            for number, cell in enumerate(notebook.cells, start=1)
            for tags in [cell.get("metadata", {}).get("tags", ())]
            if cell.cell_type == "code" and "skip-execution" not in tags
        ]
    except OSError as error:
        raise InputError(f"Cannot read the notebook {name}: {error.strerror}.") from None
    except InputError:
        raise
    except Exception as error:  # nbformat fails in many ways on JSON that is no notebook.
        reason = str(error).partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"{name} is a damaged notebook: {reason}") from None
    if not str(language).lower().startswith("python"):
        raise InputError(f"{name} is a notebook in {language}, and only Python is supported.")
    return cells
