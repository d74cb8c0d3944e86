"""What a run records about itself and the code that it was started on."""

import secrets
import shlex
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from gpu_matrix.matrix.cells import Cell, Selection
from gpu_matrix.matrix.records import RunInfo
from gpu_matrix.matrix.run.host import MatrixHost
from gpu_matrix.matrix.run.options import RunOptions
from gpu_matrix.matrix.run.run_folder import INITIAL_WEIGHTS


def describe_run(host: MatrixHost, selection: Selection) -> RunInfo:
    started = datetime.now(UTC)
    commit, dirty = git_state(host.matrix.path.resolve().parent, host.out)
    return RunInfo(
        id=f"{started:%Y%m%dT%H%M%SZ}-{secrets.token_hex(3)}",
        started=started,
        profile=host.options.profile,
        backend=host.backend.name,
        backend_reason=host.backend_reason,
        simulated=host.simulated,
        commit=commit,
        dirty=dirty,
        tool_version=metadata.version("keras-multi-gpu"),
        command=shlex.join([*_command(host), *_selection(host.options)]),
        rows_left_out=list(selection.rows_left_out),
    )


def reproduce_command(host: MatrixHost, cell: Cell) -> str:
    """A command that runs this cell and its plain Keras baseline."""
    # The matrix file does not have the newest releases' cells, so no id selects them.
    selection = _selection(host.options) if host.options.newest else ["--only", cell.id]
    words = [*_command(host), *selection]
    if not cell.workload.builtin:  # Another version of Keras may have drawn its initial weights.
        words += ["--initial-weights", _as_typed_here(host.options.out / INITIAL_WEIGHTS)]
    return shlex.join(words)


def git_state(folder: Path, out: Path) -> tuple[str | None, bool | None]:
    """The commit that `folder` is at, and whether anything but the results differs from it."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()

    try:
        top = Path(git("rev-parse", "--show-toplevel"))
        inside = out != top and out.is_relative_to(top)
        results = [f":(top,exclude,literal){out.relative_to(top)}"] if inside else []
        return git("rev-parse", "HEAD"), bool(git("status", "--porcelain", "--", ":/", *results))
    except (OSError, subprocess.CalledProcessError):
        return None, None


def _as_typed_here(path: Path) -> str:
    """The path, relative if possible, since reports leave out this machine's absolute paths."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _selection(options: RunOptions) -> list[str]:
    words = [word for glob in options.only for word in ("--only", glob)]
    return [*words, "--newest"] if options.newest else words


def _command(host: MatrixHost) -> list[str]:
    options = host.options
    backend = host.backend.name if options.backend == "auto" else options.backend
    words = ["gpu-matrix", "run", "--profile", options.profile, "--backend", backend]
    for option, path in (("--matrix", options.matrix), ("--data", options.data)):
        words += [option, _as_typed_here(path)] if path else []
    return words if host.simulated else [*words, "--require-gpu"]
