"""Binary search in a row of versions, some of which cannot be tried."""

from collections.abc import Callable


def first_with(count: int, has: Callable[[int], bool | None]) -> tuple[int, int]:
    """The last position that is known to lack the change, and the first that is known to have it.

    Position 0 lacks it and `count - 1` has it. `has` gives None if it cannot tell.
    """
    low, high = 0, count - 1
    unusable: set[int] = set()
    while left := [at for at in range(low + 1, high) if at not in unusable]:
        middle = left[len(left) // 2]
        answer = has(middle)
        if answer is None:
            unusable.add(middle)
        elif answer:
            high = middle
        else:
            low = middle
    return low, high
