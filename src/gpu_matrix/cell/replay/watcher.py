"""Knows where the program stands, and so which step, if any, a hook belongs to."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest import mock

import tensorflow as tf

from gpu_matrix.cell import frames
from gpu_matrix.cell.inventory import PROGRAM
from gpu_matrix.cell.replay.eager_step import EagerStep
from gpu_matrix.cell.replay.graph_step import TRACE_ATTRIBUTE, Graph, GraphStep
from gpu_matrix.cell.replay.probes import GraphProbe, Trace, handles_for_a_run
from gpu_matrix.cell.replay.reordering import Order
from gpu_matrix.cell.replay.rows import Randomness
from gpu_matrix.cell.replay.side import Call, Side
from gpu_matrix.cell.replay.sites import Activity, Site, Stage
from gpu_matrix.cell.replay.state import State
from gpu_matrix.cell.replay.steps import Setting
from gpu_matrix.protocol import OWN_CODE, Report
from multi_gpu.compat import calls, execution, graphs, probing
from multi_gpu.compat.types import Layer, Nest

_FROM_THE_PROGRAM = "_gpu_matrix_from_the_program"


class _Position(threading.local):
    def __init__(self) -> None:
        self.callers: list[Layer] = []  # the layers whose `call` is running, outermost first
        self.is_muted = False  # Hooks do nothing, since Keras or we are at work.


class Watcher:
    def __init__(self, side: Side, patches: ExitStack) -> None:
        self.side, self.state, self.patches = side, State(side), patches
        self.position, self.order = _Position(), Order(side, self.state)
        self._has_asked = False  # whether the next call runs alone
        self.stepping: Setting | None = None  # It is set while one of Keras's loops takes a step.
        self.eager: EagerStep | None = None
        self.keras_has_drawn = False  # Keras has drawn random numbers that no probe has seen.
        self.metrics: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.last_inputs: weakref.WeakKeyDictionary[Layer, Nest] = weakref.WeakKeyDictionary()
        self._model_numbers: weakref.WeakKeyDictionary[Layer, object] = weakref.WeakKeyDictionary()
        self._thread: int | None = threading.get_ident()
        self._function_calls = 0
        os.register_at_fork(after_in_child=lambda: setattr(self, "_thread", None))
        self.hook(execution.Function, "__call__", self._call_function)
        self.hook(execution.ConcreteFunction, execution.RUN_METHOD, self._run_graph)

    def hook(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """`replacement` gets the original before its own arguments."""
        original = getattr(owner, name)
        hooked = self.guarded(functools.partial(replacement, self.of_the_program(original)))
        self.patches.enter_context(
            mock.patch.object(owner, name, functools.wraps(original)(hooked))
        )

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """An error in `function` is ours, unless it comes out of `of_the_program`."""

        @probing.transparent_to_autograph
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if hasattr(error, _FROM_THE_PROGRAM) or self._thread is None:
                    raise
                self.side.fail(error)

        return run

    @staticmethod
    def of_the_program(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                setattr(error, _FROM_THE_PROGRAM, True)
                raise

        return run

    @property
    def is_on_the_programs_thread(self) -> bool:
        in_replica = self._thread is not None and execution.replica_number() is not None
        return threading.get_ident() == self._thread or in_replica

    @property
    def follows(self) -> bool:
        return self.is_on_the_programs_thread and not self.position.is_muted

    @contextmanager
    def muted(self, is_muted: bool = True) -> Iterator[None]:
        before, self.position.is_muted = self.position.is_muted, is_muted
        try:
            yield
        finally:
            self.position.is_muted = before

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For work of our own, which neither the hooks nor the program's tapes may see."""
        with self.muted(), graphs.unrecorded():
            yield

    def leave_out(self, what: str) -> None:
        at = f" at {where}" if (where := frames.where()) else ""
        self.side.report(Report(not_compared=what.format(at=at)))

    def begin(self, kind: str, model: Layer | None = None, variant: Hashable = None) -> Call:
        """The event of a call. The calls on one model from one line are counted together."""
        if not self._has_asked:
            self.runs_alone(kind)
        self._has_asked = False
        subject = model is not None and self._model_numbers.setdefault(model, object())
        return self.side.begin(kind, (subject, variant))

    def runs_alone(self, kind: str) -> bool:
        """Whether the other side makes no such call here. If it does, `begin` must follow."""
        self.close_eager_step()
        self._has_asked = not self.order.is_alone(kind)
        return not self._has_asked

    def end(self) -> NoReturn:
        """The program has run to its end."""
        self.guarded(self.close_eager_step)()
        with self.muted():
            self.guarded(self.order.compare)()
        self.side.finish()

    def close_eager_step(self, outputs: Any = None) -> None:
        step, self.eager = self.eager, None
        if step:
            with self.aside():
                step.close(outputs)

    def trace(self, may_begin: bool = False) -> Trace | None:
        """The trace that a hook adds to here. With `may_begin`, a finished eager step is closed."""
        if not self.follows or calls.is_managed_call():
            return None
        if not tf.executing_eagerly():
            return self._graph_trace()
        if execution.is_tracing():
            return None
        if execution.replica_number() is not None:
            self.leave_out("the step{at} runs under a strategy without a tf.function")
            return None
        if self.eager and may_begin and self.eager.is_finished and not self.stepping:
            self.close_eager_step()
        if self.eager is None:
            with self.aside():
                self.eager = EagerStep(self.stepping or self._own_setting())
        return self.eager.trace

    def _own_setting(self) -> Setting:
        call = self.begin(OWN_CODE)
        call.planned_steps = call.count
        randomness = Randomness(draws=self.keras_has_drawn)
        return Setting(
            self.side, self.state, call, randomness=randomness, metrics=dict(self.metrics)
        )

    def _graph_trace(self) -> Trace | None:
        around = list(execution.enclosing_graphs())
        if not around or any(map(execution.is_side_graph, around)):
            return None
        home = next((each for each in around if not execution.is_control_flow(each)), around[-1])
        if not hasattr(home, TRACE_ATTRIBUTE):
            # A graph that is traced but not called may be for an export, and must stay plain.
            is_called = self._function_calls or self.stepping
            activity = self.stepping.activity if self.stepping else Activity.OWN
            setattr(
                home, TRACE_ATTRIBUTE, Trace(home, activity, self._place if is_called else None)
            )
        return getattr(home, TRACE_ATTRIBUTE)

    def _place(self, trace: Trace, site: Site, tensor: tf.Tensor) -> tf.Tensor:
        trace.probes.append(probe := GraphProbe(site, tensor.dtype, trace))
        return probe.exchange(tensor, takes_offers=not self.side.leads)

    def _call_function(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.follows:
            return original(*args, **kwargs)
        self._function_calls += 1
        try:
            return original(*args, **kwargs)
        finally:
            self._function_calls -= 1

    def _run_graph(
        self,
        original: Callable[..., Any],
        function: Any,
        tensor_inputs: Sequence[tf.Tensor],
        captured_inputs: Sequence[tf.Tensor],
        cancellation_manager: Any = None,  # Releases before 2.14 pass this, and Keras sets none.
    ) -> Any:
        def run(inputs: Sequence[tf.Tensor]) -> Any:
            is_run = tf.executing_eagerly()
            return original(
                function, inputs, handles_for_a_run(captured_inputs) if is_run else captured_inputs
            )

        graph = Graph.of(function, captured_inputs) if self.follows else None
        if graph is None:
            return run(tensor_inputs)
        if not tf.executing_eagerly():
            self._note_inner_graph(graph)
            return run(tensor_inputs)
        is_inside = self.position.callers or graphs.tape_is_recording()
        if is_inside or (self.stepping and self.eager):
            return self._run_as_one_op(graph, tensor_inputs, run)
        setting = self.stepping or self._own_setting()
        with self.muted():
            return GraphStep(setting, graph, tensor_inputs, run).run()

    def _note_inner_graph(self, graph: Graph) -> None:
        outer = self.trace()
        in_loop = any(map(execution.is_control_flow, execution.enclosing_graphs()))
        for inner in graph.traces if outer else ():
            assert outer
            outer.touched.add(inner.touched)
            inner.is_repeated |= bool(outer.count(inner)) or in_loop

    def _run_as_one_op(
        self, graph: Graph, inputs: Sequence[tf.Tensor], run: Callable[..., Any]
    ) -> Any:
        """A graph inside an eager step is probed only from the outside."""
        trace = self.trace()
        if trace is None or self.eager is None:
            return run(inputs)
        for inner in graph.traces:
            trace.touched.add(inner.touched)
        self.eager.watch_handles([*graph.handles, *graph.probe_handles])
        self.eager.log.draws |= bool(graph.random_ops)
        key, maker = f"function {trace.count('function')}", PROGRAM
        given = Site(f"{key} input", Stage.LAYER, "input of a tf.function", [maker])
        outputs = run(trace.intercept_all(given, list(inputs), maker))
        if self.position.callers:  # The layer's own output is probed.
            return outputs
        made = Site(f"{key} output", Stage.LAYER, "output of a tf.function", [maker])
        return trace.intercept_all(made, outputs, maker)
