"""The history site: runs that have been published, and an index of them.

SITE/index.html      the trends
SITE/history.json    what the trends need of each run; rebuilt from runs/ if it is lost
SITE/runs/NAME/      one run's summary, reports and logs, never changed once it is there
"""

import hashlib
import json
import shutil
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from gpu_matrix.environments.status import Status
from gpu_matrix.errors import HostError, InputError
from gpu_matrix.files import write_atomically
from gpu_matrix.matrix import report
from gpu_matrix.matrix.records import SUMMARY_FILE, CellResult, Summary, load_summary
from gpu_matrix.matrix.report import layout, privacy, text
from gpu_matrix.matrix.report.history_records import (
    RUNS_FOLDER,
    Conditions,
    Entry,
    History,
    Point,
    Series,
)
from gpu_matrix.matrix.verdict import comparison
from gpu_matrix.stored import UnreadableError, load, save

INDEX_FILE = "history.json"
MAX_LOG_BYTES = 256 * 1024
_FILE_LOCK = ".lock"
_WAIT_SECONDS = 600


def is_site(folder: Path) -> bool:
    return (folder / INDEX_FILE).exists() or bool(_run_folders(folder))


def _run_folders(site: Path) -> list[Path]:
    return [path.parent for path in (site / RUNS_FOLDER).glob(f"[!.]*/{SUMMARY_FILE}")]


def publish(summary: Summary, run_dir: Path, site: Path) -> Path:
    """Add a run to the site, and return its folder there. Publishing it again changes nothing."""
    from gpu_matrix.matrix.report import trends

    if (site / "index.html").exists() and not is_site(site):
        raise InputError(f"{site} holds another site's index.html. Choose another folder.")
    (site / RUNS_FOLDER).mkdir(parents=True, exist_ok=True)
    folder = site / RUNS_FOLDER / run_name(summary)
    try:
        with FileLock(site / _FILE_LOCK, timeout=_WAIT_SECONDS):
            read(site)  # Refuses a newer format before anything is written.
            if not folder.exists():
                _copy_run(summary, run_dir, folder)
            history = read(site)
            save(history, site / INDEX_FILE)
            write_atomically(site / "index.html", trends.render(text.printable_copy(history)))
            (site / ".nojekyll").touch()  # Tells GitHub Pages to serve the files as they are.
    except Timeout:
        raise HostError(f"Another process has held {site} for {_WAIT_SECONDS} s.") from None
    return folder


def run_name(summary: Summary) -> str:
    """The name holds a hash of the summary, so a resumed run never replaces a published one."""
    content = summary.model_dump_json(exclude_defaults=True)
    digest = hashlib.sha256(content.encode()).hexdigest()
    return f"{_utc(summary.run.started):%Y%m%dT%H%M%SZ}-{digest[:10]}"


def read(site: Path) -> History:
    """The runs under runs/. The index only saves reading each of them again."""
    known: dict[str, Entry] = {}
    with suppress(UnreadableError):
        known = {entry.name: entry for entry in load(History, site / INDEX_FILE).runs}
    runs = [
        known.get(run.name) or _entry(run.name, load_summary(run)) for run in _run_folders(site)
    ]
    return History(runs=sorted(runs, key=lambda entry: (entry.started, entry.name)))


def reference_for(summary: Summary, site: Path) -> Path | None:
    """The latest earlier run that passed, preferring one with the same workload and hardware."""
    this = _entry(run_name(summary), summary)
    keys = {series.conditions.key for series in this.series}
    earlier = [
        entry
        for entry in read(site).runs
        if entry.verdict == "pass" and entry.started < this.started
    ]
    alike = [entry for entry in earlier if any(s.conditions.key in keys for s in entry.series)]
    return site / RUNS_FOLDER / (alike or earlier)[-1].name if earlier else None


def _copy_run(summary: Summary, run_dir: Path, folder: Path) -> None:
    """Fill a hidden folder and rename it, so that a run is on the site whole or not at all."""
    partial = folder.with_name(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        linked = [path for entry in layout.entries(summary) for path in entry.cell.logs.values()]
        linked += [finding.path for finding in layout.findings(summary) if finding.path]
        for name in linked:
            _copy_log(run_dir, name, partial)
        report.write_reports(summary, partial)
        save(privacy.public_copy(summary), partial / SUMMARY_FILE)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _copy_log(run_dir: Path, name: str, folder: Path) -> None:
    """The site is public, so nothing outside the run's own folder may reach it."""
    if not name.isprintable():
        return
    root = run_dir.resolve()
    source = (root / name).resolve()
    if not source.is_relative_to(root) or not source.is_file():
        return
    target = folder / source.relative_to(root)
    target.parent.mkdir(parents=True, exist_ok=True)
    cut = source.stat().st_size - MAX_LOG_BYTES
    is_cut = cut > 0 and source.suffix not in (".json", ".xml")  # These must stay whole.
    with source.open("rb") as log:
        log.seek(cut if is_cut else 0)
        content = log.read().decode(errors="replace")
    if is_cut:  # The first line may start in the middle of a path.
        content = f"[the first {cut:,} bytes are left out]\n" + content.split("\n", 1)[-1]
    target.write_text(privacy.without_host(content), encoding="utf-8")


def _entry(name: str, summary: Summary) -> Entry:
    series: dict[str, Series] = {}
    for cell in (entry.cell for entry in layout.entries(summary)):
        if cell.status is Status.PASSED:
            conditions = _conditions(cell, summary.run.profile)
            point = Point(
                cell=cell.id,
                environment=cell.environment,
                devices=text.devices(cell),
                epoch_seconds=cell.median_epoch_seconds,
                metric_value=cell.metric_value,
            )
            series.setdefault(conditions.key, Series(conditions=conditions, points=[]))
            series[conditions.key].points.append(point)
    return Entry(
        name=name,
        started=_utc(summary.run.started),
        verdict=summary.verdict,
        profile=summary.run.profile,
        commit=summary.run.commit,
        dirty=summary.run.dirty,
        simulated=text.is_simulated(summary),
        cells=len(summary.cells),
        series=list(series.values()),
    )


def _conditions(cell: CellResult, profile: str) -> Conditions:
    hardware = comparison.hardware_facts(cell)
    # The shard count is ignored, so that a baseline is plotted with its cells.
    facts = comparison.workload_facts(cell, profile) | hardware | {"shards": None}
    return Conditions(
        workload=cell.workload,
        metric=cell.metric,
        simulated=cell.simulated,
        hardware=str((hardware["CPU"] or "an unknown CPU") if cell.simulated else hardware["GPU"]),
        key=hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16],
    )


def _utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
