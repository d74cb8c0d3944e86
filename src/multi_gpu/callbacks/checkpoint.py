"""The checkpoint format: a NumPy .npz archive with a JSON manifest and no pickle.

The archive's comment, which is the last 64 bytes of the file, is the SHA-256 of all before it.
"""

import dataclasses
import hashlib
import io
import json
import zipfile
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

FORMAT_VERSION = 2
_MANIFEST = "manifest.json"
_DIGEST_LENGTH = 64


class CheckpointError(RuntimeError):
    """Training cannot go on from the checkpoints that are there."""


class ResumeWarning(UserWarning):
    """Training goes on, but not from the latest checkpoint, or not to the same bits."""


class Position(NamedTuple):
    """How much training is done."""

    epoch: int
    """Whole epochs."""
    step_in_epoch: int
    """Steps of the epoch that is under way."""
    step: int
    """Steps over all epochs."""


@dataclass(frozen=True)
class Checkpoint:
    position: Position
    settings: dict[str, Any]  # These settings must not change on resume.
    seed: int | None
    variables: dict[str, np.ndarray]
    callbacks: dict[str, dict[str, Any]]  # A state holds JSON values and arrays.
    # Version 1 lacks the next two fields, and holds only the optimizers that are attributes of the
    # model. The first describes the run as it began, and the second the optimizers as they are now.
    description: dict[str, Any] = dataclasses.field(default_factory=dict)
    optimizers_now: dict[str, Any] = dataclasses.field(default_factory=dict)


def encode(checkpoint: Checkpoint) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:

        def store_array(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            name = f"{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(value), allow_pickle=False)
            return {"$array": name}

        fields = vars(checkpoint) | {"version": FORMAT_VERSION}
        fields["position"] = checkpoint.position._asdict()
        archive.writestr(_MANIFEST, json.dumps(fields, default=store_array))
        archive.comment = bytes(_DIGEST_LENGTH)
    with buffer.getbuffer() as content:
        content[-_DIGEST_LENGTH:] = _digest(content)
    return buffer.getvalue()


def verify(content: bytes) -> None:
    if content[-_DIGEST_LENGTH:] != _digest(memoryview(content)):
        raise CheckpointError("its contents do not match its checksum")


def decode(content: bytes) -> Checkpoint:
    verify(content)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        manifest = archive.read(_MANIFEST)
        if (version := json.loads(manifest)["version"]) not in range(1, FORMAT_VERSION + 1):
            raise CheckpointError(
                f"The checkpoint has format version {version}, and this release of "
                f"keras-multi-gpu reads up to version {FORMAT_VERSION}. Upgrade it."
            )

        def load_array(entry: dict[str, Any]) -> Any:
            if "$array" not in entry:
                return entry
            with archive.open(entry["$array"]) as member:
                return np.lib.format.read_array(member, allow_pickle=False)

        fields = json.loads(manifest, object_hook=load_array)
    fields["position"] = Position(**fields["position"])
    known = {f.name for f in dataclasses.fields(Checkpoint)}
    return Checkpoint(**{name: value for name, value in fields.items() if name in known})


def _digest(content: memoryview) -> bytes:
    return hashlib.sha256(content[:-_DIGEST_LENGTH]).hexdigest().encode()
