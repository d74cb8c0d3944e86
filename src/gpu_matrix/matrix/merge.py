"""Join the runs of separate CI jobs into one run with one verdict."""

import hashlib
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from rich.console import Console

from gpu_matrix.environments.status import Status
from gpu_matrix.errors import InputError
from gpu_matrix.matrix import report
from gpu_matrix.matrix.cells import Cell, Selection, select
from gpu_matrix.matrix.file import find_matrix
from gpu_matrix.matrix.records import (
    SUMMARY_FILE,
    CellResult,
    Check,
    RunInfo,
    Summary,
    load_summary,
)
from gpu_matrix.matrix.replays.gathering import Gatherer
from gpu_matrix.matrix.run import run_folder
from gpu_matrix.matrix.run.expected import criteria_of, placeholder
from gpu_matrix.matrix.run.host import MatrixHost, open_host
from gpu_matrix.matrix.run.options import RunOptions
from gpu_matrix.matrix.verdict.computation import ReplayResults
from gpu_matrix.matrix.verdict.judging import judge


@dataclass(frozen=True)
class Part:
    folder: Path
    summary: Summary


def merge(paths: Sequence[Path], options: RunOptions, console: Console) -> int:
    """Judge the parts' results together, against the cells that the matrix expects."""
    matrix = find_matrix(options.matrix)
    selection = select(matrix, options.profile, options.only)
    found = {path: _summaries_in(path, options.out) for path in paths}
    files = dict.fromkeys(file.resolve() for files in found.values() for file in files)
    parts = [Part(file.parent, load_summary(file)) for file in files]
    _check_belong_together(parts, selection, options.require_gpu)
    _check_same_work(parts)

    run = _run_info(parts, options.profile)
    run.rows_left_out = list(selection.rows_left_out)
    expected = (*selection.baselines, *selection.cells)
    sources, results = {}, {}
    for part, result in _choose(parts, expected):
        sources[result.id], results[result.id] = part, result
    for cell in (cell for cell in expected if cell.id not in results):
        reason = "no part holds its result"
        results[cell.id] = placeholder(cell, run.backend, run.simulated, Status.MISSING, reason)
    # --require-gpu is about the parts. The replays that run here need no GPU.
    with open_host(replace(options, require_gpu=False), matrix) as host:
        _collect(sources, parts, options.out)
        replayed = _replay(host, parts, expected, results)
        in_order = (results[cell.id] for cell in expected)
        summary = judge(run, in_order, criteria_of(expected), replayed)
        for judged in summary.cells:  # Each part measured its own speed-ups on one machine.
            for name in ("speedup", "speedup_interval", "efficiency"):
                setattr(judged, name, getattr(results[judged.id], name))
        for path in (path for path, files in found.items() if not files):
            _fail(summary, f"The part {path} is missing: there is no {SUMMARY_FILE} in it")
        return report.conclude(summary, options.out, console)


def _replay(
    host: MatrixHost, parts: Sequence[Part], cells: Sequence[Cell], results: dict[str, CellResult]
) -> ReplayResults | None:
    """Replay the pairs that no part held together. Parts without any replay give None."""
    checks = [c for part in parts for c in part.summary.checks if c.kind == "computation"]
    if not checks:
        return None
    found = (check.finding for check in checks if check.finding)
    findings = {(finding.cell_a, finding.cell_b): finding for finding in found}
    replayed = ReplayResults(findings, host.matrix.accept)
    host.run_untimed(Gatherer(host, cells, results, replayed, print).lanes())
    return replayed


def _summaries_in(path: Path, out: Path) -> list[Path]:
    """The summaries under `path`, which is a summary, a run's folder, or a folder of runs."""
    for file in (path, path / SUMMARY_FILE):
        if file.is_file():
            return [file]
    files = sorted(path.glob(f"*/{SUMMARY_FILE}"))
    return [file for file in files if file.parent.resolve() != out.resolve()]


def _check_belong_together(parts: Sequence[Part], selection: Selection, require_gpu: bool) -> None:
    profile, shards = selection.cells[0].profile, selection.cells[0].shards
    for part in parts:
        run, first = part.summary.run, parts[0].summary.run
        if run.profile != profile:
            raise InputError(
                f"{part.folder} ran the profile {run.profile!r}, not {profile!r}. "
                "Give `merge` the --profile that its parts ran."
            )
        if any(cell.shards != shards for cell in part.summary.cells):
            raise InputError(f"{part.folder} ran another matrix: it did not use {shards} shards.")
        if require_gpu and run.simulated:
            raise InputError(f"{part.folder} ran on simulated devices, and --require-gpu is given.")
        for fact in ("commit", "simulated", "tool_version"):
            if getattr(run, fact) != getattr(first, fact):
                raise InputError(
                    f"{parts[0].folder} and {part.folder} are not parts of one run: "
                    f"their `{fact}` is {getattr(first, fact)} and {getattr(run, fact)}."
                )


def _check_same_work(parts: Sequence[Part]) -> None:
    """Compare the workloads' hashes, as equal commits say nothing about uncommitted changes."""
    seen: dict[str, tuple[str, Part]] = {}
    for part in parts:
        for cell in part.summary.cells:
            if digest := cell.provenance.benchmark_sha256:
                first_digest, first = seen.setdefault(cell.workload, (digest, part))
                if digest != first_digest:
                    raise InputError(
                        f"{first.folder} and {part.folder} are not parts of one run: the code or "
                        f"settings of the workload {cell.workload!r} changed between them."
                    )


def _run_info(parts: Sequence[Part], profile: str) -> RunInfo:
    runs = [part.summary.run for part in parts]
    if not runs:
        now = datetime.now(UTC)
        name = f"{now:%Y%m%dT%H%M%SZ}-empty"
        return RunInfo(id=name, started=now, profile=profile, backend="docker", simulated=False)
    started = min(run.started for run in runs)
    ended = max(run.started + timedelta(seconds=run.seconds or 0) for run in runs)
    digest = hashlib.sha256(" ".join(sorted(run.id for run in runs)).encode()).hexdigest()
    return runs[0].model_copy(
        update={
            "id": f"{started:%Y%m%dT%H%M%SZ}-{digest[:6]}",
            "started": started,
            "seconds": (ended - started).total_seconds(),
            "dirty": any(run.dirty for run in runs) or runs[0].dirty,
            "backend_reason": f"merged from {len(runs)} parts",
            "command": "",
        }
    )


def _choose(parts: Sequence[Part], expected: Sequence[Cell]) -> Iterator[tuple[Part, CellResult]]:
    """The result of each cell that some part holds, with that part."""
    candidates = defaultdict(list)
    for part in parts:
        for result in _results(part.summary):
            candidates[result.id].append((part, result))
    for cell in (cell for cell in expected if cell.id in candidates):
        ran = [pair for pair in candidates[cell.id] if pair[1].status is not Status.SKIPPED]
        if len(ran) > 1 and not cell.baseline:
            raise InputError(
                f"{cell.id} is in both {ran[0][0].folder} and {ran[1][0].folder}. Leave one out."
            )
        # Every job runs its own baseline. If any of them failed, that one is reported.
        ran.sort(key=lambda pair: not _failed_in(*pair))
        yield (ran or candidates[cell.id])[0]


def _results(summary: Summary) -> Iterator[CellResult]:
    """A part's results. If its runner was too small for all its cells, they count as missing."""
    did_nothing = all(cell.status is Status.SKIPPED for cell in summary.cells)
    for cell in summary.cells:
        yield cell.model_copy(update={"status": Status.MISSING}) if did_nothing else cell
    yield from summary.baselines


def _failed_in(part: Part, result: CellResult) -> bool:
    return any(not check.passed and result.id in check.cells for check in part.summary.checks)


def _fail(summary: Summary, message: str) -> None:
    summary.reasons = [message, *(summary.reasons if summary.verdict == "fail" else ())]
    summary.verdict = "fail"
    summary.checks.append(Check(kind="ran", passed=False, message=message))


def _collect(sources: dict[str, Part], parts: Sequence[Part], out: Path) -> None:
    names = [SUMMARY_FILE, *report.FILES, *run_folder.written_folders(out), *sources]
    root = out.resolve()
    for part in (part for part in parts if part.folder.is_relative_to(root)):
        inside = part.folder.relative_to(root).parts
        if not inside or inside[0] in names:
            raise InputError(f"--out {out} would replace the part {part.folder}. Choose another.")
    run_folder.set_aside(out, names)
    copies = [(part, name) for part in parts for name in run_folder.SHARED_FOLDERS]
    copies += [(part, cell_id) for cell_id, part in sources.items()]
    for part, name in copies:
        if (part.folder / name).is_dir():
            shutil.copytree(part.folder / name, out / name, symlinks=True, dirs_exist_ok=True)
