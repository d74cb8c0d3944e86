"""The ops, each with how often it is chosen."""

WEIGHTS = {}


def op(weight):
    def register(function):
        WEIGHTS[function] = weight
        return function

    return register


def grow(writer, count):
    """Write `count` ops, and return the last one's result."""
    while count:
        (chosen,) = writer.random.choices(list(WEIGHTS), list(WEIGHTS.values()))
        count -= writer.apply(chosen, writer.recent()) is not None
    return writer.pool[-1]


def along(x, axis, value, elsewhere):
    return [value if index == axis else elsewhere for index in range(x.rank)]


def replaced(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
