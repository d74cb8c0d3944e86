"""Write a matrix.yaml and a workload.py that run as they are."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from gpu_matrix.errors import ExitCode, InputError
from gpu_matrix.matrix.file import json_schema, schema_for_editors

_STARTER = Path(__file__).parent.parent / "matrix" / "starter"
_FILES = ("matrix.yaml", "workload.py")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: this one")


def main(args: Namespace) -> int:
    folder: Path = args.folder
    if taken := [str(folder / name) for name in _FILES if (folder / name).exists()]:
        raise InputError(f"Nothing was written: init would overwrite {' and '.join(taken)}.")
    folder.mkdir(parents=True, exist_ok=True)
    for name in _FILES:
        (folder / name).write_bytes((_STARTER / name).read_bytes())
        print(f"Wrote {folder / name}")
    if not (for_editors := folder / json_schema.FILE_NAME).exists():
        for_editors.write_text(schema_for_editors())
        print(f"Wrote {for_editors}")
    elsewhere = [] if folder == Path() else ["--matrix", str(folder / "matrix.yaml")]
    print(f"Run it with: {shlex.join(['gpu-matrix', 'run', *elsewhere])}")
    return ExitCode.OK
