"""Lets two versions of a program go on together where one has moved, added or dropped a call.

That works for calls that change no weight. A side runs such a call alone, and at the end the
results are compared with those of the other side's lone calls.
"""

from dataclasses import dataclass
from typing import Any

from gpu_matrix.cell import frames
from gpu_matrix.cell.inventory import PROGRAM
from gpu_matrix.cell.replay.results import take_results
from gpu_matrix.cell.replay.side import Side
from gpu_matrix.cell.replay.sites import Site, Stage
from gpu_matrix.cell.replay.state import State
from gpu_matrix.cell.replay.steps import Setting
from gpu_matrix.protocol import Gap, Report
from multi_gpu.compat import keras

# Of two such calls, the earlier one in this list runs alone. A file is tried only if neither does.
_CAN_RUN_ALONE = ("predict", "predict_on_batch", "evaluate", "test_on_batch", "save")


@dataclass(frozen=True)
class _LoneCall:
    kind: str
    where: str | None
    model: keras.Model | None
    result: Any


class Order:
    def __init__(self, side: Side, state: State) -> None:
        self._side, self._state = side, state
        self._lone: list[_LoneCall] = []

    def is_alone(self, kind: str) -> bool:
        """Both sides ask before each call. It waits while the other side makes calls alone."""
        side = self._side
        while side.request.other_code:
            kinds = (
                side.event("makes another call", next=kind)["next"],
                side.answer(next=kind)["next"],
            )
            alone = next((each for each in _CAN_RUN_ALONE if each in kinds), None)
            if alone is None or kinds[0] == kinds[1]:
                break
            if alone == kind:
                return True
        return False

    def keep(self, kind: str, model: keras.Model | None, result: Any) -> None:
        self._lone.append(_LoneCall(kind, frames.where(), model, result))

    def compare(self) -> None:
        """Call this when the program has ended."""
        side = self._side
        if not side.request.other_code:
            return
        self.is_alone("end")
        own = [(each.kind, each.where) for each in self._lone]
        theirs, ours = side.event("ends", calls=own)["calls"], side.answer(calls=own)["calls"]
        left = dict(enumerate(ours))
        for position, (kind, where) in enumerate(theirs):
            call = side.call_at(kind, where, "alone")
            call.count += 1
            match = next((at for at, other in left.items() if other[0] == kind), None)
            if match is None:
                site = Site("call", Stage.FIT, f"number of calls of {kind}", [PROGRAM])
                call.observations.note(site, Gap(0, None, 0, f"makes the one at {where}", "a"))
                continue
            moved_to, lone = left.pop(match)[1], self._lone[position if side.leads else match]
            if lone.result is not None:
                setting = Setting(side, self._state, call, model=lone.model)
                take_results(setting, lone.result, f"what {kind} returns", kind)
            else:
                side.report(Report(note=f"The file of the {kind} at {moved_to} was not tried."))
        for kind, where in left.values():
            side.report(Report(note=f"Only the new side calls {kind} at {where}."))
