"""Packages that stand in for each other, and the choice of TensorFlow's build for this host."""

import platform
import re

from gpu_matrix.environments.indexes import Indexes
from gpu_matrix.environments.requirements import Line

# The members of a family install the same modules, so an environment can have only one of them.
FAMILIES = {
    "tensorflow": ("tf-nightly", "tf-nightly-cpu", "tensorflow-cpu", "tensorflow"),
    "keras": ("keras-nightly", "keras"),
    "tf-keras": ("tf-keras-nightly", "tf-keras"),
}
CUDA_EXTRA = frozenset({"and-cuda"})
_FOR_ONE_PLATFORM = re.compile(r"tensorflow-(cpu|gpu|intel|macos|aarch64|cpu-aws)")
_FOR_GPUS = re.compile(
    r"(nvidia|cuda|cupy|tensorrt|jax-cuda\d*)(-.*)?|.*-cu\d\d(-.*)?|triton|pycuda"
)
_FOR_OTHER_SYSTEMS = {"tensorflow-metal", "pywin32", "pywinpty", "appnope", "pkg-resources"}


def family(name: str) -> str:
    """The usual name of a package, such as keras for keras-nightly."""
    if _FOR_ONE_PLATFORM.fullmatch(name):
        return "tensorflow"
    return next((usual for usual, members in FAMILIES.items() if name in members), name)


def rivals(name: str) -> list[str]:
    """The packages that cannot be installed together with this one."""
    return [each for each in FAMILIES.get(family(name), ()) if each != name]


def is_unusable(name: str, cuda: bool) -> bool:
    return name in _FOR_OTHER_SYSTEMS or (not cuda and bool(_FOR_GPUS.fullmatch(name)))


def has_a_cpu_build(machine: str = platform.machine()) -> bool:
    """tensorflow-cpu is the same code without the GPU kernels, at less than half the size."""
    return machine == "x86_64"


def for_this_host(line: Line, indexes: Indexes) -> Line:
    """Ask for TensorFlow by the name that other packages depend on, and without the CUDA extra.

    A line that asks for one file, by a hash, a URL or --no-index, keeps its name.
    """
    if family(line.name) != "tensorflow":
        return line
    wants_one_file = line.hashes or line.rest.startswith("@") or indexes.values("--no-index")
    is_renamed = _FOR_ONE_PLATFORM.fullmatch(line.name) and not wants_one_file
    name = "tensorflow" if is_renamed else line.name
    return line.asking_for(name, line.extras - CUDA_EXTRA, line.rest)
