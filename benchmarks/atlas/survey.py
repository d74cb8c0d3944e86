"""Checks each conformance model across each step from one minor release of Keras to the next."""

import ast
import json
import shutil
import time
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from packaging.version import Version

from benchmarks import warm_start
from benchmarks.atlas import wording
from gpu_matrix.check.comparing import Checker
from gpu_matrix.check.preparing import Side
from gpu_matrix.check.records import load_check
from gpu_matrix.environments import programs, resolving, script_files
from gpu_matrix.environments.backends.base import Job, run_jobs
from gpu_matrix.environments.host import Host, scratch_for
from gpu_matrix.environments.indexes import Indexes
from gpu_matrix.environments.options import HostOptions
from gpu_matrix.environments.requirements import Line
from gpu_matrix.environments.wanted import gather
from gpu_matrix.errors import GpuMatrixError
from gpu_matrix.files import write_atomically
from gpu_matrix.protocol import Limits
from gpu_matrix.stored import save

CONFORMANCE = Path(__file__).parents[2] / "tests" / "multi_gpu" / "conformance"
SCRIPT = Path(__file__).with_name("conformance_script.py")
MORE_MODELS = SCRIPT.with_name("more_models.py")
PROGRAMS = SCRIPT.with_name("programs.py")
OLDEST = Version("2.15")
# The one TensorFlow that installs with every Keras 3, so that only Keras changes.
TENSORFLOW_FOR_KERAS_3 = "2.16.2"
SAME_DIGEST = 1e-5
# The models are tiny, so this only ends a job that hangs. No step is left out for lack of time.
JOB_SECONDS = 1800


def minor_releases():
    """The last patch of each."""
    found = (each for each in resolving.releases("keras", Indexes()) if each >= OLDEST)
    return [str(each) for each in {each.release[:2]: each for each in found}.values()]


@cache
def environment(release):
    tensorflow = "2.15.1" if release.startswith("2.") else TENSORFLOW_FOR_KERAS_3
    lines = [Line(f"keras=={release}"), Line(f"tensorflow=={tensorflow}")]
    return resolving.resolve(gather([lines]))


@cache
def case_names():
    """From the source, as the models themselves need TensorFlow."""
    files = [*CONFORMANCE.glob("models/*.py"), MORE_MODELS]
    nodes = (node for file in files for node in ast.parse(file.read_bytes()).body)
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    return {f.name for f in functions if any("case(" in ast.unparse(d) for d in f.decorator_list)}


@cache
def program_names():
    functions = (n for n in ast.parse(PROGRAMS.read_bytes()).body if isinstance(n, ast.FunctionDef))
    return {each.name for each in functions if not each.name.startswith("_")}


def digests_file(out, release):
    return out / "digests" / f"{release}.json"


def result_file(out, pair, case):
    return out / "checks" / "_".join(pair) / f"{case}.json"


def in_both(old, new):
    return [n for n, each in old["cases"].items() if runs(each) and runs(new["cases"].get(n))]


def to_check(old, new):
    """The models whose digests differ, and every program."""
    models = [n for n in in_both(old, new) if not same_digest(old["cases"][n], new["cases"][n])]
    return [*models, *sorted(program_names())]


def runs(digest):
    return isinstance(digest, list)


def same_digest(a, b):
    a, b = np.array(a), np.array(b)
    return a.shape == b.shape and bool((np.abs(a - b) <= SAME_DIGEST * a[:, :1]).all())


def survey(out, releases, only=()):
    """Does what is not in `out` yet."""
    options = HostOptions(backend="venv", out=out)
    with scratch_for(out) as scratch, closing(Host(options, scratch)) as host:
        script = _copy_script(scratch / "models")
        digests = {release: _digests(host, script, release, only) for release in releases}
        warm_start.install()
        files = script_files.find_files(programs.locate(script.name, script.parent), out)
        limits = Limits(JOB_SECONDS)
        checker = Checker(
            host, script.name, host.out / "logs", limits, JOB_SECONDS, tries_files=False
        )
        for pair in reversed(list(pairwise(releases))):
            old, new = (digests[release] for release in pair)
            hidden = sorted({*old["parts"]} ^ {*new["parts"]})
            for case in to_check(old, new)[::-1]:
                if (not only or case in only) and not result_file(out, pair, case).exists():
                    _check(checker, files, pair, case, hidden, new["parts"])


def _copy_script(folder):
    """Puts the script beside the modules that it imports."""
    shutil.copytree(CONFORMANCE, folder / "conformance")
    for module in (MORE_MODELS, PROGRAMS):
        shutil.copy(module, folder)
    return Path(shutil.copy(SCRIPT, folder))


def _digests(host, script, release, only):
    stored = digests_file(host.out, release)
    known = json.loads(stored.read_bytes())["cases"] if stored.exists() else {}
    wanted = case_names().intersection(only) if only else case_names()
    if not (stored.exists() and known.keys() >= wanted):
        print(f"Keras {release}: running the models", flush=True)
        software, log = environment(release).software, host.out / "logs" / f"{release}.log"
        host.prepare(software)
        for folder in (stored.parent, log.parent):
            folder.mkdir(exist_ok=True)
        arguments = [str(script), "--digests", str(stored), *(["--only", *only] if only else [])]
        variables = host.variables(onednn=False, legacy_keras=False)
        job = Job(software, arguments, variables, script.parent, log, JOB_SECONDS)
        if reason := run_jobs(host.backend, [job]).reason:
            raise SystemExit(f"Keras {release}: {reason}. See {log}.")
    return json.loads(stored.read_bytes())


def stored_check(file):
    """It is None if the case was not run, or could not be checked."""
    if not file.exists() or "error" in json.loads(file.read_bytes()):
        return None
    return load_check(file)


def _check(checker, files, pair, case, hidden, stock):
    started, title = time.monotonic(), f"{' -> '.join(pair)} {case}"
    file = result_file(checker.host.out, pair, case)
    oldest_minor = max(Version(pair[0]), Version("3.0")).minor
    arguments = ["--case", case, f"--oldest-minor={oldest_minor}", "--hide", *hidden]
    files = replace(files, spec=replace(files.spec, arguments=arguments))
    names = tuple(f"{'_'.join(pair)}/{case}-{release}" for release in pair)
    earlier = filter(None, map(stored_check, file.parent.glob("*.json")))
    confirmed = {wording.entry_of(c, stock) for e in earlier for c in e.changes if c.reproducer}
    try:
        check = checker.compare(
            *(Side(environment(release), files) for release in pair),
            names,
            reproduces=lambda change: wording.entry_of(change, stock) not in {None, *confirmed},
        )
    except GpuMatrixError as error:
        write_atomically(file, json.dumps({"error": str(error)}))
        print(f"{title}: {error}", flush=True)
        return
    save(check, file)
    found = [f"{each.source}{'' if each.reproducer else ' (?)'}" for each in check.changes]
    nothing = "unknown" if check.is_unknown else "same"
    print(f"{title}, {time.monotonic() - started:.0f} s: {found or nothing}", flush=True)
