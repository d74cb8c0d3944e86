"""A step of eager code. It begins with a tape or a layer's call, and ends when the next begins."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from gpu_matrix.cell.inventory import PROGRAM
from gpu_matrix.cell.replay.eager_ops import OpLog
from gpu_matrix.cell.replay.graph_step import result_sites
from gpu_matrix.cell.replay.probes import EagerProbe, Trace
from gpu_matrix.cell.replay.sites import INPUT_DATA, Site, Stage, Values
from gpu_matrix.cell.replay.steps import Setting, Step
from multi_gpu.compat import backing_variable, execution, graphs
from multi_gpu.compat.types import Weight

# A tape that is never asked for a gradient must not make one step of a whole loop.
_MOST_PROBES = 4096


class EagerStep(Step):
    """The follower learns which variables the step uses only as it runs.

    So it runs first from its own. If those were not the leader's, its recorded ops run again.
    """

    def __init__(self, setting: Setting) -> None:
        self.trace = Trace(None, setting.activity, self._place)
        super().__init__(setting, [self.trace])
        self.has_tape = self.has_gradients = False
        if not setting.side.leads:
            self.receive()
        self._is_paired = False
        self._results: dict[str, EagerProbe] = {}
        metrics = [*setting.metrics.values(), *getattr(setting.model, "metrics", ())]
        self.log = OpLog(self.start)
        self.watch(variable for metric in metrics for variable in metric.variables)

    @property
    def draws(self) -> bool:  # type: ignore[override]
        return self.log.draws

    @property
    def is_finished(self) -> bool:
        """Whether the next tape or call of a layer begins another step."""
        is_done = self.has_gradients and not graphs.tape_is_recording()
        return is_done or not self.log.takes_new_inputs or len(self.trace.probes) > _MOST_PROBES

    def finish(self) -> None:
        self.log.takes_new_inputs = False

    def watch(self, variables: Iterable[Weight]) -> None:
        """Note the values of variables that the step may change before it reads them."""
        self.watch_handles(
            h for each in variables for h in execution.handles_of(backing_variable(each))
        )

    def watch_handles(self, handles: Iterable[tf.Tensor]) -> None:
        with self.log.paused(), graphs.unrecorded():
            self.start.watch(handles)

    def close(self, outputs: Any = None) -> None:
        """`outputs` are those of a step of one of Keras's loops."""
        for site, tensor in result_sites(self, outputs):
            self._results[site.key] = probe = EagerProbe(site, tensor.dtype, tensor)
            self.log.add_probe(probe, tensor, tensor)
        self.log.close()
        self.trace.place = None
        self.pair()
        self._probes = self.name_probes(self.trace.probes) | self._results
        self.sites |= {key: probe.site for key, probe in self._results.items()}
        if self.setting.side.leads:
            self.lead(self._values())
        else:
            is_stale = self.agree_before()
            if is_stale:
                self.start.restore()
            offers = self.their_data if self.may_work_otherwise else self.theirs
            self.follow(self._run(offers, redraws=False) if is_stale else self._values())

    def _place(self, trace: Trace, site: Site, tensor: tf.Tensor) -> tf.Tensor:
        if site.stage is Stage.LAYER and site.makers == [PROGRAM] and not self.log.has_made(tensor):
            site.stage, site.makers = Stage.BATCH, [INPUT_DATA]
        probe = EagerProbe(site, tensor.dtype, tensor)
        trace.probes.append(probe)
        with self.log.paused(), graphs.unrecorded():
            result = tf.identity(_chosen(self._offer_for(site), tensor))
        self.log.add_probe(probe, tensor, result)
        return result

    def _offer_for(self, site: Site) -> np.ndarray | None:
        if not self.theirs or (self.may_work_otherwise and site.stage is not Stage.BATCH):
            return None
        named = self.name(site) if self._is_paired else None
        if named is None:  # The step has touched more since it was last paired.
            self.pair()
            self._is_paired, named = True, self.name(site)
        return self.theirs.get(named.key) if named else None

    def _run(self, offers: Values, redraws: bool) -> Values:
        keys = {probe: key for key, probe in self._probes.items()}

        def exchange(probe: EagerProbe, tensor: tf.Tensor) -> tf.Tensor:
            probe.value = tensor
            return _chosen(offers.get(keys.get(probe, "")), tensor)

        self.log.run_again(exchange, redraws)
        return self._values()

    def _values(self) -> Values:
        values = {key: execution.view(probe.value) for key, probe in self._probes.items()}
        return values | self.read_metrics(self.log.used_handles)


def _chosen(offer: np.ndarray | None, tensor: tf.Tensor) -> tf.Tensor:
    if offer is None or offer.size != tensor.shape.num_elements():
        return tensor
    return tf.constant(offer.reshape(tensor.shape).astype(tensor.dtype.as_numpy_dtype, copy=False))
