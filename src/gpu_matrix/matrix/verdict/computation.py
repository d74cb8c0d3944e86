"""The checks `computation` and `spread`, and the notes that go with them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpu_matrix.matrix.records import Acceptance, CellResult, Check, Finding
from gpu_matrix.matrix.verdict.pairs import WRAPPER, Pair
from gpu_matrix.replay import accepting
from gpu_matrix.replay.explanation import Kind

UNEXPLAINED = "unexplained"
_NOT_REPLAYED = "not replayed"


@dataclass
class ReplayResults:
    """What the replays found, and the differences that the user has accepted."""

    findings: dict[tuple[str, str], Finding] = field(default_factory=dict)  # by the pair's ids
    accept: Sequence[Acceptance] = ()


def computes_the_same(pair: Pair, findings: Mapping[tuple[str, str], Finding]) -> bool:
    finding = findings.get(pair.ids)
    return finding is not None and finding.kind not in (Kind.COMPUTATION, UNEXPLAINED)


def computation_checks(pair: Pair, replayed: ReplayResults) -> Iterator[Check]:
    """A check for each cause of a difference, so that each can be accepted on its own."""
    finding = replayed.findings.get(pair.ids)
    subject = f"{pair.a.workload}, {_versions(pair)}"
    check = Check(
        kind="computation", passed=False, message="", cells=list(pair.ids), finding=finding
    )
    exact = Acceptance(
        workload=pair.a.workload, between=pair.between, reason=accepting.ASK_FOR_A_REASON
    )
    if finding is None or finding.kind == UNEXPLAINED:
        why = finding.headline if finding else "The run stopped before the replay."
        check.message = f"{subject}: the computation could not be compared. {why}"
        exact.cause = _NOT_REPLAYED
        yield _decide(check, exact, replayed.accept) if finding else check
    elif finding.kind != Kind.COMPUTATION:
        yield check.model_copy(update={"passed": True, "message": f"{subject}: {finding.kind}"})
    for each in finding.differences if finding else ():
        message = f"{subject}: different computation in {each.source}. {each.text}"
        yield _decide(
            check.model_copy(update={"message": message}),
            exact.model_copy(update={"cause": each.source, "at": each.places, "up_to": each.size}),
            replayed.accept,
        )


def spread_check(result: CellResult, entries: Sequence[Acceptance]) -> Iterator[Check]:
    if result.spread is None:
        return
    cause, detail = result.spread.cause, result.spread.detail
    outcome = f"ran on one of its {result.devices} devices" if cause else "used its devices"
    message = f"{result.id} {outcome}. {detail}".strip()
    check = Check(kind="spread", passed=not cause, message=message, cells=[result.id])
    exact = Acceptance(
        check="spread",
        workload=result.workload,
        between=[result.environment, WRAPPER],
        cause=cause,
        reason=accepting.ASK_FOR_A_REASON,
    )
    check = _decide(check, exact, entries) if cause else check
    if check.to_accept:  # The suggested entry then holds for every version.
        check.to_accept.between = []
    yield check


def notes_on(
    results: Sequence[CellResult],
    pairs: Sequence[Pair],
    checks: Sequence[Check],
    replayed: ReplayResults,
) -> list[str]:
    notes = [
        f"Accepted ({check.accepted.reason}): {check.message}" for check in checks if check.accepted
    ]
    for entry in replayed.accept:
        if not any(check.accepted == entry for check in checks):
            tried = any(accepting.is_about(entry, p.a.workload, p.between) for p in pairs)
            why = "no longer matches" if tried else "matches nothing that this run compared"
            notes.append(
                f"The accept entry for {accepting.describe(entry)} {why} ({entry.reason})."
            )
    for pair in (pair for pair in pairs if pair.ids in replayed.findings):
        notes += (
            f"Not compared in {pair.a.workload}, {_versions(pair)}: {what}."
            for what in replayed.findings[pair.ids].not_compared
        )
    notes += dict.fromkeys(f"{r.workload}: {note}" for r in results for note in r.notes)
    partly = (r for r in results if r.spread and r.spread.detail and not r.spread.cause)
    return notes + [f"In {r.id}, {r.spread.detail}" for r in partly if r.spread]


def _versions(pair: Pair) -> str:
    a, b = (f"Keras {cell.keras} on TensorFlow {cell.tensorflow}" for cell in pair)
    if pair.b.plain:
        return f"{a} against {b}"
    if pair.b.own_strategy:
        return f"{a}, under the script's strategy on 1 against {pair.b.gpus} device(s)"
    return f"plain {a} against the wrapper on {pair.b.gpus} device(s)"


def _decide(check: Check, exact: Acceptance, entries: Sequence[Acceptance]) -> Check:
    """Pass a failed `check` if an entry covers all of it. Otherwise attach one that would."""
    if entry := accepting.covering(exact, entries):
        return check.model_copy(update={"passed": True, "accepted": entry})
    return check.model_copy(update={"to_accept": accepting.entry_for(exact)})
