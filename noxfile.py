"""`nox -l` lists the sessions. Arguments after `--` go to the session's command."""

import re
import runpy
import shutil
from pathlib import Path

import nox

ROOT = Path(__file__).parent
uv_variables = runpy.run_path(str(ROOT / "src/gpu_matrix/environments/index_settings.py"))[
    "uv_variables"
]
# A pytest process that has run out of tests takes some of another's.
BALANCED = "--dist=worksteal"
REHEARSAL_TESTS = ["pytest", "benchmarks/rehearsal"]
# NCCL, cuDNN, XLA's random streams, and variables on several cards.
GPU_TESTS = [
    "tests/multi_gpu/partition/emit",
    "tests/multi_gpu/partition/plan/test_routes.py",
    "tests/multi_gpu/partition/read/test_compiled_calls.py",
    "tests/multi_gpu/partition/rules/test_draws.py",
    "tests/multi_gpu/model/test_nccl_check.py",
    "tests/multi_gpu/model/test_variables.py",
]

nox.needs_version = ">=2024.3.2"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_existing_virtualenvs = True
nox.options.sessions = ["lint", "tests"]


def install(session: nox.Session, *arguments: str) -> None:
    session.install(*arguments, env=uv_variables())


def install_with_tensorflow(session: nox.Session) -> None:
    """The matrix's newest TensorFlow, with both its Keras and tf-keras."""
    flavour = "cuda" if shutil.which("nvidia-smi") else "cpu"
    lock = max(ROOT.glob(f"ci/locks/tf*-tfkeras-{flavour}.txt"))
    install(session, "--no-deps", "-r", str(lock))
    install(session, "-e", ".[test]")


@nox.session
def gpu_matrix(session: nox.Session) -> None:
    """Run the matrix: `gpu-matrix run ARGS`."""
    install(session, "-e", ".")
    # nox changes to the repository; paths in the arguments mean what they meant in the shell.
    with session.chdir(session.invoked_from):
        named = any(argument.startswith("--matrix") for argument in session.posargs)
        here = named or Path.cwd() == ROOT.resolve()
        matrix = [] if here else ["--matrix", str(ROOT.resolve() / "matrix.yaml")]
        session.run("gpu-matrix", "run", *matrix, *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Those that need Docker or GPUs skip where there are none."""
    install_with_tensorflow(session)
    session.run("pytest", BALANCED, *(session.posargs or ["-n", "2", "-m", "not slow"]))


@nox.session
def unit(session: nox.Session) -> None:
    """Run the quick tests, which need no container and build no environment."""
    install_with_tensorflow(session)
    session.run("pytest", BALANCED, "-m", "unit", *(session.posargs or ["-n", "2"]))


def run_fast_tests(session: nox.Session, lock: Path) -> None:
    install(session, "--no-deps", "-r", str(lock), "-e", ".")
    session.run("pytest", "tests/multi_gpu", *(session.posargs or ["-m", "fast"]))


@nox.session(python="3.11")  # the newest that it has wheels for
def oldest(session: nox.Session) -> None:
    """Run the wrapper's fast tests on the matrix's oldest TensorFlow, which has Keras 2."""
    run_fast_tests(session, min(ROOT.glob("ci/locks/tf*-cpu.txt")))


@nox.session
def older_keras(session: nox.Session) -> None:
    """Run the wrapper's fast tests on the newest TensorFlow with an earlier Keras 3."""
    run_fast_tests(session, max(ROOT.glob("ci/locks/tf*-keras3.*-cpu.txt")))


@nox.session(python="3.11", venv_backend="uv")  # The oldest wheels need this Python.
def lower_bounds(session: nox.Session) -> None:
    """Run the suite's unit tests on the oldest release that is allowed of each dependency."""
    install(session, "--resolution=lowest-direct", "--only-binary=:all:", "-e", ".")
    install(session, "-e", ".[test]")
    folders = [f"tests/gpu_matrix/{name}" for name in ("cli", "environments", "matrix")]
    session.run("pytest", "-m", "unit", *(session.posargs or folders))


@nox.session
def keras_hub(session: nox.Session) -> None:
    """Test keras-hub's models, and the example that downloads and fine-tunes distilgpt2."""
    # keras-hub 0.32 fails with later releases of Keras and of tokenizers.
    hub = ["keras-hub==0.32.0", "keras<3.16", "tokenizers<1", "huggingface_hub", "safetensors"]
    install(session, *hub, "-e", ".[test]")
    example = "tests/test_examples.py::test_distilgpt2_lora"
    tiny_models = "tests/multi_gpu/conformance/test_keras_hub.py"
    session.run("pytest", *(session.posargs or [tiny_models, example]))


@nox.session
def rehearse(session: nox.Session) -> None:
    """Trace steps for GPUs that are not there. With arguments, print figures for whole models."""
    lock = max(ROOT.glob("ci/locks/tf*-tfkeras-cuda.txt")).read_text()
    # The CUDA build holds the registry of GPU kernels, and imports without NVIDIA's libraries.
    install(session, "--no-deps", *re.findall(r"^(?!nvidia-)[\w.-]+==\S+", lock, re.MULTILINE))
    install(session, "--no-deps", "-e", ".")
    for legacy in "01":
        command = ["benchmarks.rehearsal", *session.posargs] if session.posargs else REHEARSAL_TESTS
        session.run("python", "-m", *command, env={"TF_USE_LEGACY_KERAS": legacy})


@nox.session
def gpu_check(session: nox.Session) -> None:
    """On two or more GPUs: measure what the rehearsal estimates, and test what only they show."""
    install_with_tensorflow(session)
    session.run("python", "-m", "benchmarks.rehearsal.measure", *session.posargs)
    session.run("pytest", "-m", "fast", "tests/multi_gpu")
    session.run("pytest", "-m", "not slow", *GPU_TESTS)


@nox.session
def speed(session: nox.Session) -> None:
    """Time the wrapper against plain Keras and MirroredStrategy."""
    install_with_tensorflow(session)
    session.run("pytest", "benchmarks/speed", *session.posargs)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Compare 10,000 random programs, wrapped and plain. It goes on where it was stopped."""
    install_with_tensorflow(session)
    session.run("python", "-m", "benchmarks.fuzz.run", *session.posargs)


@nox.session
def atlas(session: nox.Session) -> None:
    """Find what each minor release of Keras changed. It goes on where it was stopped."""
    install(session, "-e", ".[lint]")
    session.run("python", "-m", "benchmarks.atlas", *session.posargs)
    session.run("ruff", "format", "--quiet", "docs/reference/atlas")


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting, types, declared dependencies and the layers of the packages."""
    install(session, "-e", ".[lint]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("deptry", "src")
    session.run("lint-imports", "--no-cache")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual and the API reference in build/docs. A broken link or anchor fails it."""
    install(session, "-e", ".[docs]")
    session.run("mkdocs", *(session.posargs or ["build"]))


@nox.session
def lock(session: nox.Session) -> None:
    """Refresh the hash-locked requirements under ci/locks. --only-new keeps those that exist."""
    install(session, "-e", ".")
    session.run("python", "-m", "gpu_matrix.matrix.shipped_locks", *session.posargs)
