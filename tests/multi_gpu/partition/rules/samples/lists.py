"""Tensor lists and optionals, used as loops and branches use them but in straight-line code."""

import tensorflow as tf

from .parts import CUBE, IMAGES, size

raw = tf.raw_ops


def arrays(x):
    given = tf.TensorArray(x.dtype, size(x, 0)).unstack(x)
    # The middle item stays unset, so its zeros take the shape that the reader states.
    written = tf.TensorArray(x.dtype, 3)
    written = written.write(0, given.read(1) * 2).write(2, given.read(0))
    return [written.stack(), given.write(1, tf.cos(x[2])).stack()]


def unset_items(x):
    options = {"element_shape": tf.shape(x), "element_dtype": x.dtype}
    unset = raw.TensorListReserve(num_elements=2, **options)
    return [
        x + raw.TensorListGetItem(input_handle=unset, index=1, **options),
        x + raw.TensorListStack(input_handle=unset, num_elements=2, **options),
    ]


def pushed(*items, shape):
    stack = raw.EmptyTensorList(
        element_shape=shape, max_num_elements=-1, element_dtype=items[0].dtype
    )
    for item in items:
        stack = raw.TensorListPushBack(input_handle=stack, tensor=item)
    return stack


def popped(stack, shape, dtype):
    return raw.TensorListPopBack(input_handle=stack, element_shape=shape, element_dtype=dtype)


def stacks(x):
    rest, last = popped(pushed(x, tf.cos(x), shape=tf.shape(x)), tf.shape(x), x.dtype)
    return [
        last,
        popped(rest, tf.shape(x), x.dtype).tensor,
        raw.TensorListLength(input_handle=rest),
    ]


def sums_of_lists(x):
    first, second = (
        raw.TensorListFromTensor(tensor=each, element_shape=tf.shape(x)[1:]) for each in (x, x * x)
    )
    total = raw.AddN(inputs=[first, second, raw.ZerosLike(x=first)])
    return raw.TensorListStack(
        input_handle=total, element_shape=tf.shape(x)[1:], element_dtype=x.dtype
    )


def held(optional, like):
    (item,) = raw.OptionalGetValue(
        optional=optional, output_types=[like.dtype], output_shapes=[like.shape]
    )
    return item


def optionals(x):
    optional = raw.OptionalFromValue(components=[x])
    return [held(optional, x), raw.OptionalHasValue(optional=raw.OptionalNone())]


def nested(x):
    """A list in a list and in an optional, as a loop within a loop or a branch leaves them."""
    inner = pushed(tf.stop_gradient(x), shape=tf.shape(x))
    from_list = popped(pushed(inner, shape=-1), -1, tf.variant).tensor
    from_optional = held(raw.OptionalFromValue(components=[inner]), inner)
    return [popped(each, tf.shape(x), x.dtype).tensor for each in (from_list, from_optional)]


SAMPLES = {
    "TensorListFromTensor TensorListGetItem TensorListSetItem TensorListStack": (arrays, IMAGES),
    "TensorListReserve TensorListGetItem TensorListStack": (unset_items, CUBE),
    "EmptyTensorList TensorListPushBack TensorListPopBack TensorListLength": (stacks, CUBE),
    "AddN ZerosLike: of lists": (sums_of_lists, IMAGES),
    "OptionalFromValue OptionalGetValue OptionalNone": (optionals, CUBE),
    "TensorListPushBack TensorListPopBack OptionalFromValue OptionalGetValue: nested": (
        nested,
        CUBE,
    ),
}
