"""The places in a run where the two sides are compared."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from gpu_matrix.cell.inventory import PROGRAM

Values = dict[str, np.ndarray]  # by the key of a site

LOSS = "the loss"
INPUT_DATA = "the input data"


class Activity(StrEnum):
    """What a step does. The values of the first three are Keras's own names."""

    TRAIN = "train"
    TEST = "test"
    PREDICT = "predict"
    OWN = "own"  # code of the program's own, outside Keras's loops

    @property
    def label_suffix(self) -> str:
        return {Activity.TEST: " in evaluate", Activity.PREDICT: " in predict"}.get(self, "")

    @property
    def code(self) -> str:
        """What is to blame for a value that no layer made."""
        return PROGRAM if self is Activity.OWN else f"{self}_step"


class Stage(StrEnum):
    INITIAL = "initial weights"
    BATCH = "input batch"
    LAYER = "layer output"
    LOSS = "loss"
    GRADIENT = "gradient"
    UPDATE = "update"
    STATE = "state"
    METRIC = "metric"
    RESULT = "result"
    FIT = "fit"


@dataclass(eq=False)
class Site:
    """One of `makers` computed the value.

    `others` had a hand in it too, and account for a difference if they are known to differ.
    The sides agree on a layer's key only when a step runs, so until then a site holds the layer
    or weight as its `owner`, and its `key` is only the part after the owner's.
    """

    key: str
    stage: Stage
    label: str
    makers: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    owner: Any = None
    self_contained: bool = False  # the output of a layer with no probe inside it
    sparse: bool = False  # a gradient that the optimizer gets as slices
    of_weight: bool = False  # a weight's gradient, which is a sum over the whole batch
    is_differentiated: bool = False  # a loss whose gradient the step takes
    is_a_result: bool = False  # a value that the step hands to the program
    masked: bool = False  # the output of a layer that was given a mask
    inputs: list["Site"] = field(default_factory=list)  # what the layer read to make this output
