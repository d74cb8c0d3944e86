"""Names the release behind a finding that the atlas lists, and how to get the old result back.

The verdict never depends on this list, which `nox -s atlas` writes.
"""

import json
import re
from functools import cache
from pathlib import Path

from packaging.version import Version

from gpu_matrix.check.records import Change, UpgradeCheck
from gpu_matrix.environments.resolving import Resolved
from gpu_matrix.replay.explanation import Cause

FILE = Path(__file__).with_name("known_changes.json")
PENALTY = "penalty"
_KERAS_2 = "Keep Keras 2: install tf-keras, set TF_USE_LEGACY_KERAS=1 and use `tensorflow.keras`"
_SHORT_BATCH = "by the batch size, and drop a short last batch"
# By the release, and a pattern for the part's name and for what differs in it.
_REMEDIES = {
    ("3.14", f".* {PENALTY}"): f"Multiply the activity regularizer's factor {_SHORT_BATCH}",
    ("3.0", f".* {PENALTY}"): f"Divide the activity regularizer's factor {_SHORT_BATCH}",
    ("3.0", "ConvLSTM.D output"): (
        "Pass `recurrent_activation=lambda x: keras.ops.clip(0.2 * x + 0.5, 0, 1)`"
    ),
}


def aspect_of(is_a_layer: bool, cause: Cause) -> str:
    """What differs in one of Keras's parts, in a word or two."""
    if is_a_layer and cause.stage == "state":
        return cause.site.partition(" of ")[0].rpartition("/")[2]
    if cause.stage == "loss":
        return PENALTY if is_a_layer else "value"
    return {"layer output": "output", "fit": "learning rate"}.get(cause.stage, cause.stage)


def name_them(check: UpgradeCheck, old: Resolved, new: Resolved) -> None:
    """Fill in `known` for each finding that matches a change between the two releases of Keras."""
    first, last = (
        (2, 15) if label.startswith("tf-keras") else Version(str(side.version("keras"))).release[:2]
        for label, side in ((check.old, old), (check.new, new))
    )
    between = [each for each in _entries() if first < Version(each["release"]).release <= last]
    for change in check.changes:
        # If more than the packages differs, only a reproducer shows that Keras is the cause.
        if change.reproducer or not check.settings:
            matches = {each["release"]: each for each in between if _matches(each, change)}
            # Keras 3.14 has undone what 3.0 did to the penalty, so both together explain nothing.
            if len(matches) == 1 or (matches and matches[min(matches)]["aspect"] != PENALTY):
                change.known = _advice(matches[min(matches, key=Version)])


@cache
def _entries() -> list[dict[str, str]]:
    found: list[dict[str, str]] = json.loads(FILE.read_bytes())
    return found


def _matches(entry: dict[str, str], change: Change) -> bool:
    if (
        not change.cause
        or aspect_of(change.source.startswith("layer "), change.cause) != entry["aspect"]
    ):
        return False
    boundary = change.boundary
    if boundary and (boundary.package, boundary.after and Version(boundary.after).release[:2]) != (
        "keras",
        Version(entry["release"]).release,
    ):
        return False
    # Any layer can have an activity regularizer.
    return entry["aspect"] == PENALTY or entry["part"] in re.findall(r"\w+", change.source)


def _advice(entry: dict[str, str]) -> str:
    release, subject = entry["release"], f"{entry['part']} {entry['aspect']}"
    own = (
        way
        for (at, part), way in _REMEDIES.items()
        if at == release and re.fullmatch(part, subject)
    )
    remedy = next(own, _KERAS_2 if release == "3.0" else f"Keep `keras<{release}`")
    part = "an activity regularizer" if entry["aspect"] == PENALTY else entry["part"]
    what = "" if entry["aspect"] == PENALTY else f" {entry['what']}"
    known = f"This matches a known change of {part} in Keras {release}.{what}"
    return f"{known} For the old result, {remedy[0].lower()}{remedy[1:]}."
