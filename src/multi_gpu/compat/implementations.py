"""Functions that come in one version for each kind of device, as Keras 2's GRU and LSTM do.

A graph calls one version and only registers the others, and Grappler swaps the call once it is
placed. A version's forward function returns intermediates after its results, and its backward
function takes them after the results' gradients.
"""

from dataclasses import dataclass

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.compat.types import FunctionDef

_API, _DEVICE = "api_implements", "api_preferred_device"
# A forward function names its backward one, and the other way round.
_ROLES = {
    (False, False): "plain",
    (True, False): "forward",
    (False, True): "backward",
}


@dataclass(frozen=True)
class Version:
    """The function that should run in place of the one that an op calls."""

    api: str
    name: str
    is_backward: bool
    result_count: int
    input_types: list[tf.DType]
    output_types: list[tf.DType]


def version_for(op: tf.Operation, device_type: str) -> Version | None:
    """Another version of the function that `op` calls, if there is one for this kind of device."""
    called = graphs.definition(op.graph, op.get_attr("f").name)
    api, role = _text(called, _API), _role(called)
    if not api or role is None or _text(called, _DEVICE) == device_type:
        return None
    by_role = {
        _role(function): function
        for function in graphs.definitions(op.graph)
        if (_text(function, _API), _text(function, _DEVICE)) == (api, device_type)
    }
    if role not in by_role or "plain" not in by_role:
        return None
    signature = by_role[role].signature
    return Version(
        api,
        signature.name,
        is_backward=role == "backward",
        result_count=len(by_role["plain"].signature.output_arg),
        input_types=[tf.as_dtype(argument.type) for argument in signature.input_arg],
        output_types=[tf.as_dtype(argument.type) for argument in signature.output_arg],
    )


def _text(function: FunctionDef, attr: str) -> str:
    return function.attr[attr].s.decode() if attr in function.attr else ""


def _role(function: FunctionDef) -> str | None:
    """The function's role.

    One of a second derivative is both forward and backward, and has none.
    """
    attrs = function.attr
    return _ROLES.get(("backward_function_name" in attrs, "forward_function_name" in attrs))
