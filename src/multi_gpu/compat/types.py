"""Names for what the wrapper passes around. Keras 2 and 3 share no classes for most of them."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Nest: TypeAlias = Any
"""Tuples, lists and dicts of tensors, as `tf.nest` walks them: a batch, arguments or outputs."""
NestSpec: TypeAlias = Any
"""The same structure with a `tf.TypeSpec` for each tensor."""
Batches: TypeAlias = Any
"""What Keras hands a step function: an iterator, or a list of batches."""
Logs: TypeAlias = Mapping[str, Any]
Layer: TypeAlias = Any
Weight: TypeAlias = Any
"""A variable as Keras holds it, which may or may not be a `tf.Variable`."""
Optimizer: TypeAlias = Any
Callback: TypeAlias = Any
ConcreteFunction: TypeAlias = Any
FunctionDef: TypeAlias = Any
GraphDef: TypeAlias = Any
NodeDef: TypeAlias = Any
TensorProperties: TypeAlias = Any
"""The type and shape that Grappler infers for a tensor."""
Gradient: TypeAlias = Any
"""A tensor, a `tf.IndexedSlices`, or None where nothing connects the source to the target."""
