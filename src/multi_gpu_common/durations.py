"""Time limits as people write them."""

import re
from contextlib import suppress

NUMBER = r"\d+\.?\d*(?:e[-+]?\d{1,2})?|\.\d+"
DEFAULT_WORKER_TIMEOUT = 120.0

_LONGEST_WORKER_TIMEOUT = 1e6
_SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hr": 3600, "hour": 3600}


def parse_seconds(value: object) -> float:
    """Read 90, 90s, 20m or 1h 30min, or raise a ValueError."""
    text = str(value).strip().lower().removeprefix("+")
    part = rf"({NUMBER})\s*([a-z]*)\s*"
    parts = re.findall(part, text) if len(text) < 40 else []
    if parts and not re.sub(part, "", text) and (len(parts) == 1 or all(u for _, u in parts)):
        units = [unit.removesuffix("s") if len(unit) > 2 else unit or "s" for _, unit in parts]
        if all(unit in _SECONDS for unit in units):
            total = sum(float(n) * _SECONDS[u] for (n, _), u in zip(parts, units, strict=True))
            if total > 0:
                return total
    raise ValueError(f"{value!r} is not a time limit. Write one such as 90s, 20m or 2h.")


def worker_timeout(text: str | None) -> float:
    """The seconds within which a lost worker ends a job. The error's text lacks its subject."""
    with suppress(ValueError):
        if (seconds := parse_seconds(text or DEFAULT_WORKER_TIMEOUT)) < _LONGEST_WORKER_TIMEOUT:
            return seconds
    raise ValueError(f"must be seconds, above 0 and below a million, not {text!r}.")
