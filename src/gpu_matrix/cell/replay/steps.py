"""One step of either side: the leader sends its values, and the follower compares and takes them.

The messages of a step are its event, the probed values, the variables before it, and those after.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpu_matrix.cell.inventory import PROGRAM, UNPAIRED, VariableEntry
from gpu_matrix.cell.replay import examining, replicas, rounding
from gpu_matrix.cell.replay.channel import Message
from gpu_matrix.cell.replay.observations import REDRAWS, Pair
from gpu_matrix.cell.replay.probes import Trace
from gpu_matrix.cell.replay.rows import Randomness, RowComparison
from gpu_matrix.cell.replay.side import Call, Sample, Side
from gpu_matrix.cell.replay.sites import LOSS, Activity, Site, Stage, Values
from gpu_matrix.cell.replay.snapshot import Snapshot, assign
from gpu_matrix.cell.replay.state import Paired, State, Touched
from gpu_matrix.protocol import LoneVariable, Report, Unpaired
from multi_gpu.compat import backing_variable, execution, keras
from multi_gpu_rounding import FLOAT32_EPSILON

STEP = "takes a step"
_LARGE_ENTRIES = 2**18
_IN_A_STEP = (Stage.LAYER, Stage.LOSS, Stage.GRADIENT, Stage.UPDATE, Stage.STATE)


@dataclass
class Setting:
    """Where in the program a step is taken."""

    side: Side
    state: State
    call: Call
    activity: Activity = Activity.OWN
    model: keras.Model | None = None  # the model whose loop takes the step
    between_steps: str = PROGRAM  # what may have changed variables since the step before
    batch: Any = None  # of the loop
    is_counted: bool = True  # A validation step is not.
    randomness: Randomness = field(default_factory=Randomness)  # of the step's inputs
    metrics: dict[int, keras.metrics.Metric] = field(default_factory=dict)  # the program's own


class Step:
    """A subclass says how the step runs again."""

    draws = False
    can_run_again = True
    has_kernel_streams = False  # It has random ops whose state no snapshot can restore.

    def __init__(self, setting: Setting, traces: Sequence[Trace]) -> None:
        self.setting, self.traces = setting, traces
        self.start = Snapshot()
        self.theirs: Values = {}
        self.sites: dict[str, Site] = {}
        self.header: Message = {}
        self.seed_handles: set[int] = set()
        self._side, self._state, self._call = setting.side, setting.state, setting.call
        self._number = self._call.steps + setting.is_counted
        self._random = np.random.default_rng(self._call.steps)
        self._reruns = 0
        self._variables: dict[str, VariableEntry] = {}
        self._sent: Values = {}  # the leader's values, as its own replicas have them

    def _run(self, offers: Values, redraws: bool) -> Values:
        raise NotImplementedError

    def pair(self) -> None:
        """Pair what the step has touched so far with the leader's."""
        self.touched = Touched()
        if self.setting.model is not None:
            self.touched.add_layer(self.setting.model)
        for trace in self.traces:
            self.touched.add(trace.touched)
        self.paired: Paired = self._state.pair(self.touched, self.header.get("facts"))

    def name(self, site: Site) -> Site | None:
        """The site under the key that both sides give it. It is None if its owner is unknown."""
        inventory, activity = self.paired.inventory, self.setting.activity
        named = replace(
            site, key=f"{activity}: {site.key}", label=site.label + activity.label_suffix
        )
        if site.of_weight:
            if (entry := inventory.weight(site.owner)) is None:
                return None
            named.key += f" of {entry.facts.key}"
            named.label, named.makers = f"gradient of {entry.facts.label}", [entry.facts.maker]
        elif site.owner is not None:
            if (key := inventory.layer_key(site.owner)) is None:
                return None
            named.key += f" of {key}"
        return named

    def name_probes(self, probes: Sequence[Any]) -> dict[str, Any]:
        """Fill `sites`, and return the probes by their keys."""
        named: dict[Site, Site] = {}
        by_key = {}
        for probe in probes:
            if site := self.name(probe.site):
                while site.key in by_key:
                    site.key += "'"
                site.inputs = [named[each] for each in site.inputs if each in named]
                # What a layer of this side alone has done shows only after the next one.
                unpaired = (each for each in site.inputs if f" of {UNPAIRED}" in each.key)
                site.makers = list(
                    dict.fromkeys([*(m for s in unpaired for m in s.makers), *site.makers])
                )
                named[probe.site], by_key[site.key], self.sites[site.key] = site, probe, site
        return by_key

    def read_metrics(self, handles: Collection[int]) -> Values:
        """The results of those metrics of the program's own that this step has updated."""
        values = {}
        for number, metric in self.setting.metrics.items():
            variables = map(execution.handles_of, map(backing_variable, metric.variables))
            if any(id(handle) in handles for each in variables for handle in each):
                for at, result in enumerate(tf.nest.flatten(metric.result())):
                    key, name = f"metric {number} {at}", f"metric {metric.name}"
                    self.sites[key] = Site(key, Stage.METRIC, f"result of {name}", [name])
                    self.sites[key].others, self.sites[key].is_a_result = self.loss_makers, True
                    values[key] = execution.view(tf.convert_to_tensor(result))
        return values

    @property
    def loss_makers(self) -> list[str]:
        return [LOSS, *(maker for trace in self.traces for maker in trace.penalised)]

    def lead(self, values: Values) -> None:
        """The step has run, from the variables in `start`."""
        side, state, call = self._side, self._state, self._call
        count = call.steps_by_activity[self.setting.activity]
        self.header = side.event(
            STEP,
            **state.describe(self.paired, sends_all=not count),
            epsilon=self._epsilon(),
            masked=[key for key, site in self.sites.items() if site.masked],
            waits=count < examining.MOST_RANKED_STEPS,
        )
        side.channel.send_arrays(values.items())
        by_row = (
            each for key, each in values.items() if each.ndim and not self.sites[key].of_weight
        )
        call.row_bytes = max(call.row_bytes, sum(each[:1].nbytes for each in by_row))
        self.agree_before()
        end = Snapshot(self.start.handles)
        for _ in state.exchange(self.paired.inventory, end, False, with_new_slots=True):
            pass
        if self.header["waits"]:
            self._serve_the_follower(values, end)
        self._count()

    def receive(self) -> None:
        """The follower calls this before the step runs."""
        self.header = self._side.event(STEP)
        if "error" not in self.header:
            self.theirs = self._sent = dict(self._side.channel.receive_arrays())

    @property
    def may_work_otherwise(self) -> bool:
        """Such a step first runs without the leader's values, which may not fit its own."""
        return self._side.request.may_work_otherwise

    def agree_before(self) -> bool:
        inventory, maker = self.paired.inventory, self.setting.between_steps
        return self._state.agree_on(self._call, inventory, self.start, self.header, maker)

    def follow(self, ours: Values) -> None:
        """The step has run from the leader's variables and on the leader's data."""
        observations = self._call.observations
        self._epsilon_of_both = max(self.header["epsilon"], self._epsilon())
        end = Snapshot(self.start.handles)
        variables: Iterable[Pair] = self._variable_pairs(end)
        self._take_up(ours)
        pairs = self._pairs(ours)
        observations.keep_order([pair.site for pair in pairs])
        self._compare_inputs([pair for pair in pairs if pair.site.stage is Stage.BATCH])
        if self.may_work_otherwise and self.can_run_again:
            is_regrouped = self._has_other_replicas(ours)
            results = [pair for pair in pairs if self._is_a_result(pair.site, is_regrouped)]
            if self._ends_alike([*results, *variables]):
                pairs, variables = [], []
            else:
                ours |= self._run_with_offers(ours)
                end = Snapshot(self.start.handles)
                pairs, variables = self._pairs(ours), self._variable_pairs(end, is_known=True)
        pairs = [pair for pair in pairs if pair.site.stage is not Stage.BATCH]
        is_far = {id(pair): not observations.settle(pair) for pair in pairs}
        changed = [pair for pair in variables if not observations.settle(pair)]
        suspects = [pair for pair in pairs if is_far[id(pair)]] + changed
        always_new = self._examine(suspects, pairs + changed, end)
        for site in (pair.site for pair in suspects):
            if self._has_other_replicas(ours):
                if observations.differs_without_a_reason(site):
                    why = replicas.why_it_differs(site, self.theirs, ours, self.sites)
                    if why:
                        observations.explain(site, why)
            elif site.masked != (site.key in self.header["masked"]):
                observations.explain(site, "gives the layer a mask", "b" if site.masked else "a")
        if self.header["waits"]:
            self._ask_the_leader(always_new)
        self._note_what_is_unpaired(ours)
        self._keep_sample(ours)
        self._count()
        self._side.keep_host_informed(self._call)

    def _pairs(self, ours: Values) -> list[Pair]:
        return [
            Pair(site, self._number, theirs, ours[key], self._epsilon_of_both)
            for key, site in self.sites.items()
            if (theirs := self._their_value(site, ours[key])) is not None
        ]

    def _has_other_replicas(self, ours: Mapping[str, object]) -> bool:
        return self.may_work_otherwise and replicas.count(self._sent) != replicas.count(ours)

    def _take_up(self, ours: Values, rows_only: bool = False) -> None:
        """Give the leader's values the layout of `ours`."""
        is_other = self._has_other_replicas(ours)
        self.theirs = (
            replicas.regroup(self._sent, ours, self.sites, rows_only) if is_other else self._sent
        )

    @property
    def their_data(self) -> Values:
        """Those of the leader's values that the step has not computed itself."""
        data = (key for key, site in self.sites.items() if site.stage is Stage.BATCH)
        return {key: self.theirs[key] for key in data if key in self.theirs}

    def _is_a_result(self, site: Site, is_regrouped: bool) -> bool:
        """Whether the value counts however the step has reached it."""
        if site.is_a_result or site.stage is Stage.BATCH:
            return site.is_a_result
        if self.touched.optimizers:  # A small rate could hide another gradient in the update.
            return site.of_weight and not is_regrouped
        return site.owner is None or any(site.owner is each for each in self.touched.roots)

    def _ends_alike(self, results: Sequence[Pair]) -> bool:
        """Whether the step's own way has led to the leader's variables and results."""
        observations = self._call.observations
        if not all(pair.fits for pair in results):
            return False
        far = [pair for pair in results if not pair.is_near(pair.theirs, pair.ours)]
        # Other random numbers, or a change that is known, are no rounding.
        if far and (self.has_kernel_streams or observations.differs_in(*_IN_A_STEP)):
            return False
        theirs, self.theirs = self.theirs, self.their_data
        is_alike = not examining.beyond_rounding(self, far, observations)
        self.theirs = theirs
        for pair in results if is_alike else ():
            observations.rounds(pair)
        return is_alike

    def _run_with_offers(self, ours: Values) -> Values:
        """A sum's parts are known only once the step has run with the leader's rows."""
        if self._has_other_replicas(ours):
            self._take_up(ours, rows_only=True)
            ours = ours | self.run_again(ours.keys() - self.their_data.keys())
            self._take_up(ours)
        return self.run_again(ours.keys() - self.their_data.keys())

    def _compare_inputs(self, pairs: Sequence[Pair]) -> None:
        if pairs:
            new = RowComparison(self._call.observations, self.setting.randomness)
            data = self._call.data.setdefault("inputs", new)
            data.randomness = self.setting.randomness
            data.add(pairs)

    def nudges(self, about: Collection[Site] = ()) -> Values:
        epsilon, found = self._epsilon_of_both, {}

        def is_wanted(value: np.ndarray, label: str, maker: str) -> bool:
            is_near = any(label in site.label or maker in site.makers for site in about)
            return is_near or not about or value.size < _LARGE_ENTRIES

        for entry in (each for each in self.paired.inventory.weights if each.facts.trainable):
            if is_wanted(
                value := self.start.value(entry.variable), entry.facts.label, entry.facts.maker
            ):
                found[entry.facts.key] = rounding.nudge(value, epsilon, self._random)
        for key, site in self.sites.items():
            if site.stage in (Stage.BATCH, Stage.LAYER, Stage.GRADIENT) and key in self.theirs:
                if site.of_weight and not is_wanted(
                    self.theirs[key], site.label.removeprefix("gradient of "), ""
                ):
                    continue
                # The optimizer gets its gradients exactly, and works in the weights' precision.
                own = FLOAT32_EPSILON if site.of_weight else epsilon
                found[key] = rounding.nudge(self.theirs[key], own, self._random, summed=site.sparse)
        return {key: np.array(change) for key, change in found.items() if change is not None}

    def run_again(
        self, keys: Collection[str], reseed: bool = False, nudges: Values | None = None
    ) -> Values:
        self._reruns += 1
        self.start.restore(self._random if reseed else None, self.seed_handles)
        offers, variables = dict(self.theirs), self.paired.inventory.variables
        for key, change in (nudges or {}).items():
            if key in variables:
                assign(variables[key].variable, self.start.value(variables[key].variable) + change)
            else:
                offers[key] = (offers[key] + change).astype(offers[key].dtype)
        values, now = self._run(offers, reseed), Snapshot()
        for key in (key for key in keys if key in self._variables):
            entry = self._variables[key]
            values[key] = now.value(entry.variable)
            if nudges and entry.facts.key in nudges:  # Only the response to it counts.
                before = self.start.value(entry.variable)
                values[key] = values[key] - ((before + nudges[entry.facts.key]) - before)
        return {key: values[key] for key in keys}

    def _their_value(self, site: Site, ours: np.ndarray) -> np.ndarray | None:
        """A penalty that the leader does not have is zero there."""
        is_penalty = site.stage is Stage.LOSS and site.owner is not None
        return self.theirs.get(site.key, np.zeros_like(ours) if is_penalty else None)

    def _variable_pairs(self, end: Snapshot, is_known: bool = False) -> Iterator[Pair]:
        inventory = self.paired.inventory
        for entry, theirs, ours, _ in self._state.exchange(inventory, end, False, True, is_known):
            site = self._variable_site(entry)
            self._variables[site.key] = entry
            before = self.start.value(entry.variable)
            before = before.reshape(theirs.shape) if before.size == theirs.size else theirs
            # Only a layer's own state is computed in the layer's precision.
            by_layer = site.stage is Stage.STATE and inventory.weight(entry.variable)
            epsilon = self._epsilon_of_both if by_layer else FLOAT32_EPSILON
            yield Pair(site, self._number, theirs, ours, epsilon, before)

    def _variable_site(self, entry: VariableEntry) -> Site:
        facts, inventory = entry.facts, self.paired.inventory
        key = f"{self.setting.activity}: {facts.key}"
        if not facts.trainable or facts.key in self.paired.frozen_there:
            return Site(key, Stage.STATE, facts.label, [facts.maker])
        makers = [
            label
            for name, (label, _) in inventory.optimizers.items()
            if f"{name} for {facts.key}" in self.paired.slot_groups
        ] or [label for label, _ in inventory.optimizers.values()]
        if any(id(entry.variable) in trace.without_gradient for trace in self.traces):
            makers = [facts.maker]
        return Site(
            key, Stage.UPDATE, f"update of {facts.label}", makers or [self.setting.activity.code]
        )

    def _examine(self, suspects: list[Pair], pairs: list[Pair], end: Snapshot) -> list[Pair]:
        if not self.can_run_again:
            if suspects:
                what = f"{suspects[0].site.label} at {self._call.where}"
                why = "the step reads its data itself, so it cannot run again to rule out rounding"
                self._side.report(Report(not_compared=f"the {what} differs, but {why}"))
            return []
        always_new = examining.examine(self, suspects, pairs, self._call.observations)
        if self._reruns:
            end.restore()
        return always_new

    def _ask_the_leader(self, always_new: Sequence[Pair]) -> None:
        """One step cannot show a distribution, but it can show that only one side draws at all."""
        keys = [pair.site.key for pair in always_new]
        reruns = self._reruns if self.has_kernel_streams else 0
        self._side.answer(keys=keys, reruns=reruns, has_changed=self._call.observations.has_change)
        steady = self._side.event("runs the step again")["steady"] if keys else ()
        for site in (pair.site for pair in always_new if pair.site.key in steady):
            self._call.observations.explain(site, "draws random numbers here", "b")

    def _serve_the_follower(self, values: Values, end: Snapshot) -> None:
        """The leader repeats the follower's reruns, so that their random ops stay in step."""
        asked = self._side.answer()
        self._call.has_changed = asked["has_changed"]
        steady = [key for key in asked["keys"] if key in values and self.can_run_again]
        reruns = max(asked["reruns"] if self.has_kernel_streams else 0, REDRAWS if steady else 0)
        for _ in range(reruns if self.draws and self.can_run_again else 0):
            again = self.run_again(steady, reseed=True)
            steady = [key for key in steady if np.array_equal(again[key], values[key])]
        if self._reruns:
            end.restore()
        if asked["keys"]:
            self._side.event("runs the step again", steady=steady)

    def _note_what_is_unpaired(self, ours: Values) -> None:
        observations, paired = self._call.observations, self.paired
        if observations.paired is paired:
            return
        observations.paired = paired
        inventory = paired.inventory
        own_layers = [entry.facts for entry in inventory.layers]
        own = own_layers, [entry.facts for entry in inventory.variables.values()], ours
        theirs = paired.their_layers, paired.their_variables, self._sent
        for side, (layers, variables, values), other in (("b", own, theirs), ("a", theirs, own)):
            other_layers, other_variables, other_values = other
            keys = {each.key for each in other_layers} | {each.key for each in other_variables}
            for facts in (facts for facts in variables if facts.key not in keys):
                lone = LoneVariable(facts.label, facts.maker, facts.trainable)
                observations.lone_variables[side][lone] = None
            if names := [facts.name for facts in layers if facts.key not in keys][:5]:
                observations.unpaired[Unpaired(side, f"has the layers {', '.join(names)}")] = None
            logs = values.keys() - other_values.keys()
            if names := sorted(key.partition(": log ")[2] for key in logs if ": log " in key):
                observations.unpaired[Unpaired(side, f"logs {', '.join(names)}")] = None

    def _keep_sample(self, ours: Values) -> None:
        call, activity = self._call, self.setting.activity
        may_be_new = self.header["waits"] or call.observations.has_news
        if activity in call.samples or not (may_be_new and call.observations.differs_in(*Stage)):
            return
        losses = []
        for loss, sites in (each for trace in self.traces for each in trace.loss_calls):
            named = (self.name(site) for site in sites)
            values = [ours[site.key] for site in named if site and site.key in ours]
            losses += [(loss, values[0], values[1])] if len(values) == 2 else []
        layer_calls = [each for trace in self.traces for each in trace.layer_calls]
        sample = Sample(activity, self.paired.inventory, layer_calls, losses, self.setting.batch)
        call.samples[activity] = sample

    def _count(self) -> None:
        call = self._call
        call.steps_by_activity[self.setting.activity] += 1
        if self.setting.is_counted:
            call.steps += 1
            call.trains |= bool(self.touched.optimizers)
            if self._side.leads:
                call.updates.note(self.touched.optimizers)

    def _epsilon(self) -> float:
        """The relative spacing of the coarsest numbers that the step computes with."""
        dtypes = {probe.dtype.name for trace in self.traces for probe in trace.probes}
        dtypes |= {entry.layer.compute_dtype for entry in self.paired.inventory.layers}
        return rounding.epsilon_of(dtypes)
