"""The wrapper's errors and warnings."""


class DeviceError(ValueError):
    """The devices that were asked for are not there, or cannot reach each other."""


class UnsplitWarning(UserWarning):
    """Heavy work runs on one device. The result is still right."""


class RetraceWarning(UserWarning):
    """Tracing for another batch size costs much time, or restarts a random stream."""


class UntestedVersionWarning(UserWarning):
    """TensorFlow or Keras is newer than any that the wrapper was tested with."""
