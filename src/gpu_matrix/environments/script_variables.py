"""Which of the shell's environment variables a script gets, and which are set for it."""

import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from gpu_matrix.errors import InputError

# These would lead a cell to another Python, other devices or a cluster, or steer our own code.
_WITHHELD = re.compile(
    r"PYTHON(HOME|PATH|STARTUP|INSPECT|USERBASE|PLATLIBDIR|EXECUTABLE|PYCACHEPREFIX)|VIRTUAL_ENV"
    r"|TF_CONFIG|CUDA_VISIBLE_DEVICES|NVIDIA_VISIBLE_DEVICES|TMP|TEMP|TMPDIR|HOME|PWD|OLDPWD|_"
    r"|DISPLAY|WAYLAND_DISPLAY|(GPU_MATRIX|MULTI_GPU|PYTEST|BASH_FUNC)_.*"
)
# These say where the host's own programs are, and a container has others.
_OF_THE_HOST = re.compile(
    r"PATH|LD_.*|NVIDIA_.*|CUDA_(HOME|PATH)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
)
# Their values are no part of a script's configuration, and are in many texts by chance.
_OF_THE_SESSION = re.compile(
    r"USER|LOGNAME|SHELL|TERM|LANG|LANGUAGE|LC_.*|XDG_.*|KERAS_BACKEND"
    r"|CONDA_DEFAULT_ENV|VIRTUAL_ENV_PROMPT|PYENV_VERSION"
)
_NO_TRACKING = {
    "WANDB_MODE": "offline",
    "MLFLOW_TRACKING_URI": "file:./mlruns",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
}
# Without these, libraries try again for minutes before they use what they have, or fail.
_NO_WAITING = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "TRANSFORMERS_OFFLINE": "1",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "GCS_RETRY_CONFIG_MAX_RETRIES": "0",
    "NO_GCE_CHECK": "true",
}


def for_a_script(network: bool) -> dict[str, str]:
    shell = {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}
    return shell | {"MPLBACKEND": "Agg"} | _NO_TRACKING | ({} if network else _NO_WAITING)


def for_a_container(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _OF_THE_HOST.fullmatch(name)}


def parse(flag: str, text: str) -> tuple[str, str]:
    """The name and the value in NAME=VALUE."""
    name, equals, value = text.partition("=")
    if not (equals and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)):
        raise InputError(f"{flag} takes NAME=VALUE, such as TF_ENABLE_ONEDNN_OPTS=0.")
    if _WITHHELD.fullmatch(name) or name in ("PATH", "LD_LIBRARY_PATH", *_NO_TRACKING):
        advice = " Choose devices with --old-gpus and --new-gpus." if "DEVICES" in name else ""
        raise InputError(f"{flag} cannot set {name}, which the check sets itself.{advice}")
    return name, value


def to_hide(
    variables: Mapping[str, str], own: Collection[str], shown: Collection[Path]
) -> list[str]:
    """The shell's and a side's `own`, but for parts of a path which messages must show."""
    return sorted(
        name
        for name, value in variables.items()
        if (name in own or os.environ.get(name) == value)
        and not _OF_THE_SESSION.fullmatch(name)
        and not any(value.rstrip("/") in str(path) for path in shown)
    )


def import_paths() -> list[Path]:
    """PYTHONPATH, without folders of installed packages, which would replace those to compare."""
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = (Path(each).resolve() for each in entries)
    return [each for each in folders if each.is_dir() and not any(each.glob("*.dist-info"))]


def keras_home() -> Path:
    return _folder("KERAS_HOME") or Path.home() / ".keras"


def download_folders() -> list[Path]:
    """Where libraries other than Keras have put the data sets and weights that they fetched."""
    home = Path.home()
    cache = _folder("XDG_CACHE_HOME") or home / ".cache"
    usual = [cache / "huggingface", home / ".cache/kagglehub", home / "tensorflow_datasets"]
    names = ["HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE"]
    names += ["TRANSFORMERS_CACHE", "TFDS_DATA_DIR", "TFHUB_CACHE_DIR", "KAGGLEHUB_CACHE"]
    return [*usual, *filter(None, map(_folder, names))]


def require_tensorflow_backend() -> None:
    if backend := os.environ.get("KERAS_BACKEND"):
        source = "KERAS_BACKEND in your shell"
    else:
        source = str(keras_home() / "keras.json")
        with suppress(OSError, ValueError, AttributeError):
            backend = json.loads(Path(source).read_bytes()).get("backend")
    if backend and backend != "tensorflow":
        raise InputError(
            f"{source} chooses the backend {backend!r}. Only TensorFlow is supported. If the "
            "script runs on it, set KERAS_BACKEND=tensorflow."
        )


def _folder(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value).expanduser().absolute() if value else None
