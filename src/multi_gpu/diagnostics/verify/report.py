"""What `verify` found."""

from dataclasses import dataclass, field

STAGES = ("outputs", "loss", "gradients", "weights", "state")


@dataclass(frozen=True)
class CountResult:
    """The wrapped model on one number of devices, against the plain model."""

    n_gpus: int
    """The number of devices."""
    differences: dict[str, float] = field(default_factory=dict)
    """The largest absolute difference in each stage that the model has."""
    first_layer: str | None = None
    """The first layer that differs by more than rounding, such as `encoder/dense_1`."""
    problem: str | None = None
    """What went wrong, in words, or None."""

    @property
    def ok(self) -> bool:
        """Whether nothing differs by more than rounding."""
        return self.problem is None


@dataclass(frozen=True, repr=False)
class VerificationReport:
    """What `verify` found. Print it for a table; it is true only if it is `ok`."""

    model_name: str
    rows: int
    """How many rows the checked batch had."""
    simulated: bool
    """Whether logical CPU devices stood in for GPUs."""
    results: tuple[CountResult, ...]
    """One result for each device count."""
    notes: tuple[str, ...] = ()
    """Work that ran on one device, and the limits of this check."""

    @property
    def ok(self) -> bool:
        """Whether, on every count, nothing differs by more than rounding."""
        return all(result.ok for result in self.results)

    @property
    def first_layer(self) -> str | None:
        """The first layer that differs, on the first count where one does."""
        return next((result.first_layer for result in self.results if result.first_layer), None)

    def __bool__(self) -> bool:
        """So that `assert verify(...)` cannot pass by accident."""
        return self.ok

    def __repr__(self) -> str:
        verdict = "same as one device" if self.ok else "DIFFERS from one device"
        devices = "simulated devices" if self.simulated else "GPUs"
        lines = [
            f"{self.model_name}: {verdict} ({self.rows} rows, {devices})",
            "Largest absolute differences from the plain model:",
            _row(["devices", *STAGES, "result"]),
        ]
        for result in self.results:
            sizes = [
                f"{result.differences[stage]:.1e}" if stage in result.differences else "-"
                for stage in STAGES
            ]
            lines.append(_row([str(result.n_gpus), *sizes, "ok" if result.ok else "DIFFERS"]))
        lines += [f"With n_gpus={r.n_gpus}, {r.problem}" for r in self.results if not r.ok]
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join(lines)


def _row(cells: list[str]) -> str:
    return "".join(f"{cell:>11}" for cell in cells)
