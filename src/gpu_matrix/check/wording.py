"""The result of `check` or `bisect` in words."""

from collections.abc import Iterable, Iterator, Sequence

from gpu_matrix.check.judging import without_numbers
from gpu_matrix.check.records import Boundary, Change, CheckedCall, Timing, UpgradeCheck
from gpu_matrix.protocol import OWN_CODE, Progress
from gpu_matrix.replay import wording
from gpu_matrix.replay.explanation import Explanation, Kind

EDIT = "With this edit the wrapper divides the work, and any number of devices trains as one does:"
_MOST_NAMES = 3
_SAVED_FILE = {
    "same": "loads in the new one, and predicts the same",
    "loads": "loads in the new one. Its predictions are random or missing, and were not compared",
    "not tried": "was not compared, as it cannot be read back there either: {detail}",
}


def as_text(check: UpgradeCheck) -> str:
    lines = [title(check), ""]
    for calls in _alike(check):
        numbers = {call.number for call in calls}
        lines += _call_lines(calls, [each for each in check.changes if each.call in numbers])
    for change in (change for change in check.changes if change.call is None):
        lines += [f"{change.source}.", *change_lines(change)]
    if check.edit:
        lines += ["", EDIT, *(f"  {line}" for line in check.edit.splitlines())]
    return "\n".join([*lines, "", *remarks(check), verdict(check)])


def title(check: UpgradeCheck) -> str:
    on_cpu = " (CPU)" if check.on_cpu and "devices" not in check.settings else ""
    return f"{check.script}: {check.old} against {check.new}{on_cpu}"


def remarks(check: UpgradeCheck) -> Iterator[str]:
    yield from (f"Not compared: {what.rstrip('.')}." for what in check.not_compared)
    yield from check.notes
    if check.timing:
        yield from _timing_lines(check.timing, check.simulated and "devices" in check.settings)
    if check.simulated:
        yield "Simulated: logical CPU devices stood in for GPUs, so no GPU was tested."
    yield wording.package_changes(check.packages)
    if check.environments_tried is not None:
        yield f"Environments tried between the two: {check.environments_tried}."


def _timing_lines(timing: Timing, is_overhead: bool) -> Iterator[str]:
    def both(values: tuple[float, float], unit: str, size: float = 1) -> str:
        return " -> ".join(f"{float(f'{each / size:.3g}'):g}" for each in values) + f" {unit}"

    (low, high), step = timing.interval, both(timing.step_seconds, "ms", 1e-3)
    ratio = f"{timing.ratio:.2f}× ({low:.2f} to {high:.2f})"
    overhead = (
        " The simulated devices share the same cores, so this is overhead." if is_overhead else ""
    )
    yield f"Time of a step of {timing.kind} at {timing.where}: {ratio}, {step}.{overhead}"
    on_gpus = (
        f", and {both(timing.gpu_peak_bytes, 'GB', 1e9)} on a GPU"
        if any(timing.gpu_peak_bytes)
        else ""
    )
    yield (
        f"Time to the first step: {both(timing.first_step_seconds, 's')}. "
        f"Peak memory: {both(timing.peak_bytes, 'GB', 1e9)}{on_gpus}."
    )


def verdict(check: UpgradeCheck) -> str:
    if changes := check.open_changes:
        found = f"CHANGED ({wording.counted(len(changes), 'finding')})"
    elif check.is_unknown:
        differed = "nothing else differed" if check.changes else "nothing differed"
        found = f"UNKNOWN ({differed}, but a part was not compared)"
    elif check.changes:
        found = f"ACCEPTED ({wording.counted(len(check.changes), 'reviewed finding')})"
    elif not (check.packages or check.settings):
        found = "SAME (the two sides are the same in everything, so no upgrade was tested)"
    else:
        found = f"SAME ({each.kind if (each := _most_serious(check.fits)) else Kind.IDENTICAL})"
    if check.schema_version == 1:
        return f"Verdict: {found}."
    calls, steps = (sum(getattr(call, name) for call in check.fits) for name in ("count", "steps"))
    planned = [call.planned_steps for call in check.fits]
    total = f"{sum(filter(None, planned)):,}" if None not in planned else "an unknown number of"
    end = "and the script's end" if check.ended else "but not the script's end"
    seen = f"{wording.counted(calls, 'call')}, {steps:,} of {total} steps, {end}"
    return f"Verdict: {found}. Seen: {seen}."


def found_line(change: Change) -> str:
    """A finding in one line, for the moment when it is found."""
    return f"Found: {heading(change)} {change.text}"


def progress_line(progress: Progress) -> str:
    step = f": step {progress.steps:,}" if progress.steps else ""
    if step and progress.kind != OWN_CODE and progress.planned_steps:
        step += f" of {progress.planned_steps:,}"
    return f"{progress.kind} at {progress.where}{step}"


def _most_serious(calls: Sequence[CheckedCall]) -> Explanation | None:
    found = (call.explanation for call in calls if call.explanation)
    return max(found, key=lambda each: each.kind.severity, default=None)


def _alike(check: UpgradeCheck) -> list[list[CheckedCall]]:
    """Calls of one kind with the same result share a line."""
    groups: dict[object, list[CheckedCall]] = {}
    for call in check.fits:
        sources = frozenset(map(without_numbers, _sources([call], Kind.COMPUTATION)))
        file = call.saved and (call.saved.file, call.saved.outcome)
        groups.setdefault((call.kind, call.problem, sources, file), []).append(call)
    return list(groups.values())


def _sources(calls: Sequence[CheckedCall], kind: Kind) -> list[str]:
    causes = (cause for call in calls if call.explanation for cause in call.explanation.causes)
    return [cause.source for cause in causes if cause.kind is kind]


def _call_lines(calls: Sequence[CheckedCall], changes: Sequence[Change]) -> Iterator[str]:
    first, count, found = calls[0], sum(call.count for call in calls), _most_serious(calls)
    times = f" ({count:,} times)" if count > 1 else ""
    steps = {"steps": sum(call.explanation.steps for call in calls if call.explanation)}
    results = [wording.headline(found.model_copy(update=steps)) if found else first.problem]
    if streams := _sources(calls, Kind.RANDOM_STREAM):
        results.append(f"Other random numbers, as with another seed, in {_listed(streams)}.")
    if saved := first.saved:
        outcome = _SAVED_FILE.get(saved.outcome, "cannot be used in the new one")
        outcome = outcome.format(detail=saved.detail.rstrip("."))
        results.append(f"{saved.file} from the old environment {outcome}.")
    # Where nothing is computed differently, these two say more than the headline.
    if (streams or (saved and first.kind == "save")) and not _sources(calls, Kind.COMPUTATION):
        del results[0]
    result, *more = results
    yield f"{first.kind} at {_listed(call.where for call in calls)}{times}: {result}"
    for change in changes:
        yield f"- {heading(change)}"
        yield from change_lines(change)
    for each in (call.explanation for call in calls if call.explanation):
        more += [*(f"Left out: {what}." for what in each.not_compared), *each.notes]
    yield from (f"- {remark}" for remark in dict.fromkeys(more))


def _listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - _MOST_NAMES} more" if len(unique) > _MOST_NAMES else ""
    return ", ".join(unique[:_MOST_NAMES]) + more


def heading(change: Change) -> str:
    return wording.cause_lines(change.cause)[0] if change.cause else f"{change.source}."


def change_lines(change: Change) -> Iterator[str]:
    yield f"  {change.text}"
    if change.accepted:
        yield f"  Accepted: {change.accepted.reason}"
    if change.known:
        yield f"  {change.known}"
    if change.boundary:
        yield from (f"  {line}" for line in _boundary_lines(change.boundary))
    if found := change.reproducer:
        yield f"  Reproducer: {found.file}"
        pairs = zip(
            *(o.splitlines()[1:] for o in (found.old_output, found.new_output)), strict=False
        )
        for old, new in [pair for pair in pairs if pair[0] != pair[1]][:1]:
            yield from (f"    old  {old}", f"    new  {new}")


def _boundary_lines(found: Boundary) -> Iterator[str]:
    yield f"It came with {found.package} {found.before or 'none'} -> {found.after or 'none'}."
    if found.skipped:
        yield f"Between them, these cannot run the script: {', '.join(found.skipped)}."
    if found.with_it:
        others = wording.package_changes(found.with_it).removeprefix("Packages: ")
        yield f"These had to change with it, and may be the cause: {others}"
