"""Replays two cells of a matrix, and keeps the explanation."""

from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

from gpu_matrix.environments.backends.base import Job
from gpu_matrix.environments.backends.gpus import Gpu
from gpu_matrix.errors import ReplayFailedError
from gpu_matrix.files import write_atomically
from gpu_matrix.matrix.cells import Cell
from gpu_matrix.matrix.records import Finding
from gpu_matrix.matrix.run.host import MatrixHost
from gpu_matrix.matrix.run.run_folder import EXPLANATIONS
from gpu_matrix.protocol import Ending, Limits, Outcome, Request
from gpu_matrix.replay import wording
from gpu_matrix.replay.diagnosis import diagnose
from gpu_matrix.replay.explanation import EXPLANATION_FILE, Explanation
from gpu_matrix.replay.sides import LEADER, Replay, replay
from gpu_matrix.stored import save

TEXT_FILE = "explanation.txt"
# A script may need the checkpoint of a late epoch, so it goes on for one step an epoch.
_EXTRA_STEPS_OF_A_SCRIPT = 200


def replay_cells(
    host: MatrixHost, a: Cell, b: Cell, steps: int, step_bytes: int, fingerprint: str = ""
) -> Generator[None, None, Explanation]:
    """Yields whenever it is waiting. The explanation and the logs go to `folder_for` the cells."""
    script = host.staged(a).script
    extra = _EXTRA_STEPS_OF_A_SCRIPT if script else 0
    limits = Limits(steps=steps, extra_steps=extra, step_bytes=step_bytes)
    folder = folder_for(host, a, b)
    with host.lease(max(a.gpus, b.gpus)) as gpus:
        roles = zip((a, b), ("leader", "follower"), strict=True)
        jobs = [job_for(host, cell, folder / f"{role}.log", gpus) for cell, role in roles]
        request = Request("", limits=limits, script=script.spec if script else None)
        request = replace(request, other_devices=a.gpus != b.gpus and script is not None)
        # On several workers, the wrapper takes the place of a script's strategy.
        requests = [replace(request, keeps_strategy=cell.workers == 1) for cell in (a, b)]
        found = yield from replay(host.backend, jobs, requests)
    why = _why_it_stopped(found, (a, b), jobs)
    parts = [found.calls[number].comparison for number in sorted(found.calls)]
    explanation = diagnose(a.id, b.id, parts, *found.packages)
    explanation.simulated = host.simulated
    explanation.not_compared += found.not_compared
    if why:
        explanation.not_compared.append(f"the rest of the script, as {why}")
    for cell in (cell for cell in (a, b) if cell.workers > 1):
        explanation.not_compared.append(f"the exchange between the workers of {cell.id}")
    explanation.fingerprint = fingerprint
    save(explanation, folder / EXPLANATION_FILE)
    write_atomically(folder / TEXT_FILE, wording.as_text(explanation) + "\n")
    return explanation


def job_for(host: MatrixHost, cell: Cell, log: Path, gpus: list[Gpu]) -> Job:
    """A job for a `Worker`, which takes the place of all the cell's workers."""
    host.prepare(host.software(cell))
    return host.job(replace(cell, workers=1), (), host.scratch / "replays", log, gpus[: cell.gpus])


def _why_it_stopped(found: Replay, cells: tuple[Cell, Cell], jobs: list[Job]) -> str | None:
    """Raises a ReplayFailedError unless the program ended, or only the limit on steps ended it."""
    if found.has_ended and found.calls:
        return None
    side, ending = found.stopper or (LEADER, Ending(Outcome.FAILED, text="it compared too little"))
    why, at = ending.text.rstrip("."), f" at {ending.where}" if ending.where else ""
    if ending.outcome is Outcome.STOPPED:
        return f"its own loop{at} was stopped"
    if ending.outcome is Outcome.CRASHED and ending.has_shortened and side == LEADER:
        return f"with its training shortened it stops{at} with {why}"
    if ending.outcome is Outcome.PARTED:
        why = f"it {ending.text} where {cells[LEADER].id} {ending.other}"
    log = jobs[side].log
    raise ReplayFailedError(f"The replay stopped in {cells[side].id}{at}: {why}. See {log}.")


def finding_of(explanation: Explanation, folder: Path, out: Path) -> Finding:
    return Finding(
        cell_a=explanation.cell_a,
        cell_b=explanation.cell_b,
        kind=explanation.kind,
        headline=wording.headline(explanation),
        details=wording.details(explanation),
        path=(folder / TEXT_FILE).resolve().relative_to(out.resolve()).as_posix(),
        differences=wording.differences(explanation),
        not_compared=explanation.not_compared,
    )


def folder_for(host: MatrixHost, cell_a: Cell, cell_b: Cell) -> Path:
    return host.out / EXPLANATIONS / f"{cell_a.id}_{cell_b.id}"
