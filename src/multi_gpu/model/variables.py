"""Puts a model's variables where `variables_on` wants them, and gives workers equal values."""

from collections import Counter, defaultdict
from collections.abc import Callable

import tensorflow as tf

from multi_gpu.compat import backing_variable, graphs, keras, models, probing
from multi_gpu.compat.types import ConcreteFunction
from multi_gpu.sharding import Sharding


def place_variables(model: keras.Model, sharding: Sharding) -> None:
    """Moves the variables that exist so far. The model's step functions are then traced again."""
    places = []
    if sharding.variables_on_host:
        variables = _state_and_slots(model) | models.metric_variables(model)
        places = [(variable, sharding.host) for variable in variables.values()]
    elif sharding.owners is not None:
        places = _spread(model, sharding.devices, sharding.owners)
    moved = [models.move_variable(variable, device) for variable, device in places]
    if any(moved):  # The plain model's graphs hold on to the variables' old places.
        model.train_function = model.test_function = model.predict_function = None


def share_chief_state(model: keras.Model, sharding: Sharding) -> None:
    """Check that the workers have built the same model, and give all the chief's values."""
    if sharding.cluster is None:
        return
    variables = _state_and_slots(model)
    optimizers = [
        {key: value for key, value in optimizer.get_config().items() if key != "name"}
        for optimizer in models.optimizers(model)
    ]
    description = {
        "shards": str(sharding.fixed_shards or sharding.count),
        "variables": str([(v.dtype.name, v.shape.as_list()) for v in variables.values()]),
        "optimizer": str(optimizers),
    }
    with sharding.cluster.guard():
        sharding.cluster.agree("the model", description)
        sharding.cluster.copy_from_chief(list(variables.values()))


def trace_and_place(
    model: keras.Model, sharding: Sharding, trace: Callable[[], ConcreteFunction]
) -> ConcreteFunction:
    """Traces, and moves the weights, slots and metrics that this made on the first device."""
    if sharding.variables_on_host:
        source = trace()
        places = [(variable, sharding.host) for variable in source.graph.variables]
    elif sharding.owners is not None:
        # Variables that existed before stay in place, as other graphs may refer to them.
        settled = set(map(id, _state_and_slots(model).values()))
        source = trace()
        spread = _spread(model, sharding.devices, sharding.owners)
        places = [(variable, device) for variable, device in spread if id(variable) not in settled]
    else:
        return trace()
    captured = {id(tensor): index for index, tensor in enumerate(source.captured_inputs)}
    for variable, device in places:
        index = captured.get(id(variable.handle))
        if models.move_variable(variable, device) and index is not None:
            graphs.recapture(source, index, variable.handle)
    return source


def _spread(
    model: keras.Model, devices: tuple[str, ...], owners: dict[int, str]
) -> list[tuple[tf.Variable, str]]:
    """A device for each weight and its slots. The largest go first, each to the emptiest device."""
    weights = [w for w in models.weights_so_far(model) if backing_variable(w).dtype.is_floating]
    slots = defaultdict(list)
    for optimizer in models.optimizers(model):
        for _, weight, slot in probing.optimizer_state(optimizer, weights):
            slots[id(weight)].append(backing_variable(slot))
    # Frozen weights have no slots and no update, so they are balanced separately.
    loads: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
    trainable = set(map(id, model.trainable_weights if model.built else weights))
    places = []
    for weight in sorted(weights, key=lambda w: (id(backing_variable(w)) not in owners, -_size(w))):
        variable, load = backing_variable(weight), loads[id(weight) in trainable]
        if variable.shape.rank:
            device = owners.setdefault(id(variable), min(devices, key=load.__getitem__))
            load[device] += _size(variable)
            places += [(each, device) for each in (variable, *slots[id(weight)])]
    return places


def _state_and_slots(model: keras.Model) -> dict[str, tf.Variable]:
    return models.state_variables(model) | models.optimizer_variables(model)


def _size(weight: tf.Variable) -> int:
    return int(backing_variable(weight).shape.num_elements() or 0)
