"""An explanation in words, for the terminal and for the report."""

from collections.abc import Mapping

from gpu_matrix.replay.explanation import Cause, Difference, Explanation, Kind, Place

_MOST_CAUSES = 10
_MOST_PLACES = 3
_MAIN_PACKAGES = ("tensorflow", "keras", "tf-keras", "numpy", "python")


def headline(explanation: Explanation) -> str:
    """One sentence, on the earliest of the most serious causes."""
    kind = explanation.kind.capitalize()
    for cause in explanation.causes:
        if cause.kind is explanation.kind:
            since = f" from step {cause.step}," if cause.step else ""
            return f"{kind}{since} in {cause.source}."
    steps = f" in {counted(explanation.steps, 'step')}" if explanation.steps else ""
    if explanation.kind is Kind.ROUNDING:
        return f"{kind}: nothing differs by more{steps}."
    return f"{kind}: every compared value has the same bits{steps}."


def details(explanation: Explanation) -> list[str]:
    """What follows the headline, as one paragraph for each cause and each remark."""
    causes = [" ".join(cause_lines(cause)) for cause in explanation.causes[:_MOST_CAUSES]]
    return causes + _remarks(explanation)


def as_text(explanation: Explanation) -> str:
    simulated = " (simulated devices)" if explanation.simulated else ""
    lines = [f"{explanation.cell_a} against {explanation.cell_b}{simulated}", headline(explanation)]
    for number, cause in enumerate(explanation.causes[:_MOST_CAUSES], start=1):
        first, *rest = cause_lines(cause)
        lines += ["", f"{number}. {first}", *(f"   {line}" for line in rest)]
    return "\n".join([*lines, "", *_remarks(explanation)])


def differences(explanation: Explanation) -> list[Difference]:
    """Each cause of a different computation, as the verdict shows and accepts it."""
    return [difference(cause) for cause in explanation.causes if cause.kind is Kind.COMPUTATION]


def difference(cause: Cause) -> Difference:
    places: list[Place] = [cause, *cause.also]
    sizes = [place.difference / place.scale for place in places if place.difference and place.scale]
    since = f"From step {cause.step}: " if cause.step > 1 else ""
    return Difference(
        source=cause.source,
        text=since + " ".join(cause_lines(cause)[1:]),
        places=list(dict.fromkeys(place.site for place in places)),
        size=max(sizes, default=None),
    )


def cause_lines(cause: Cause) -> list[str]:
    lines = [
        f"{f'Step {cause.step}' if cause.step else 'Outside the steps'}, {cause.stage}: "
        f"{cause.kind} in {cause.source}.",
        f"The {_size(cause)}.",
    ]
    if cause.detail and cause.difference is not None:
        lines.append(f"{cause.detail[0].upper()}{cause.detail[1:]}.")
    # Each replica has the same places.
    if others := {p.site: p.step for p in reversed(cause.also) if p.site != cause.site}:
        sites = dict.fromkeys(place.site for place in cause.also if place.site in others)
        named = [
            site + (f" (from step {others[site]})" if others[site] != cause.step else "")
            for site in list(sites)[:_MOST_PLACES]
        ]
        unnamed = len(others) - len(named)
        lines.append(f"With it: {'; '.join(named)}{f'; {unnamed} more' if unnamed else ''}.")
    return lines


def _size(place: Place) -> str:
    if place.difference is None:
        return f"{place.site} differs: {place.detail}"
    size = f"{place.site} differs by up to {place.difference:.2g}"
    return f"{size}, in values of up to {place.scale:.2g}"


def _remarks(explanation: Explanation) -> list[str]:
    remarks = []
    if (unlisted := len(explanation.causes) - _MOST_CAUSES) > 0:
        remarks.append(f"{unlisted} more causes are in explanation.json.")
    if first := explanation.first_rounding:
        remarks.append(f"First rounding, in step {first.step}: {_size(first)}.")
    remarks.append(
        f"Compared {explanation.sites} tensors over {counted(explanation.steps, 'step')}."
    )
    remarks += (f"Not compared: {what}." for what in explanation.not_compared)
    return [*remarks, package_changes(explanation.packages), *explanation.notes]


def package_changes(packages: Mapping[str, tuple[str | None, str | None]]) -> str:
    if not packages:
        return "Both sides have the same packages."
    shown = [name for name in _MAIN_PACKAGES if name in packages]
    shown = shown or list(packages)[: len(_MAIN_PACKAGES)]
    changes = [
        f"{name} {packages[name][0] or 'none'} -> {packages[name][1] or 'none'}" for name in shown
    ]
    more = f", and {len(packages) - len(shown)} more" if len(packages) > len(shown) else ""
    return f"Packages: {', '.join(changes)}{more}."


def counted(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count:,} {thing}s"
