import sys
from dataclasses import dataclass, replace
from textwrap import dedent

import pytest

from gpu_matrix.environments.backends.base import Job, wait_for
from gpu_matrix.protocol import Limits, Request, ScriptSpec, Suspect
from gpu_matrix.replay import sides
from gpu_matrix.replay.diagnosis import diagnose
from gpu_matrix.replay.explanation import Explanation, Kind
from tests.gpu_matrix.forking import ForkingBackend

# NEW tells a program which side it is. OFF is 1 on the old side, and 1.01 on the new.
HEADER = (
    "import os; os.chdir(os.environ['SIDE']); from tests.gpu_matrix.cell.replay.subjects import *\n"
)


@dataclass
class Found:
    replay: sides.Replay
    explanation: Explanation

    @property
    def causes(self):
        return [(c.kind, c.step, c.stage, c.source) for c in self.explanation.causes]

    @property
    def changes(self):
        return [cause for cause in self.explanation.causes if cause.kind is Kind.COMPUTATION]

    @property
    def blamed(self):
        return [(cause.source, cause.site) for cause in self.changes]

    @property
    def calls(self):
        return [self.replay.calls[number] for number in sorted(self.replay.calls)]


@pytest.fixture(scope="session")
def forking_backend():
    backend = ForkingBackend()
    yield backend
    backend.close()


@pytest.fixture
def replay(forking_backend, tmp_path):
    """Runs a program on two sides. It is bounded by steps, so that no test depends on the clock."""

    def run(
        source,
        steps=20,
        ends=True,
        reproduces=False,
        seconds=10**6,
        other_code=False,
        devices=(None, None),
        **limits,
    ):
        script = tmp_path / "train.py"
        script.write_text(HEADER + dedent(source).strip())
        jobs = []
        for side, count in zip(("old", "new"), devices, strict=True):
            (tmp_path / side).mkdir(exist_ok=True)
            variables = {"SIDE": side, "MULTI_GPU_SIMULATE": str(count or 0)}
            jobs.append(Job(sys.executable, (), variables, tmp_path, tmp_path / f"{side}.log", 900))
        spec = ScriptSpec(str(script), str(tmp_path), import_paths=[str(tmp_path)])
        request = Request(
            "", limits=Limits(seconds, 10**6, steps, **limits), script=spec, tries_files=True
        )

        request = replace(request, other_code=other_code, other_devices=len(set(devices)) > 1)
        requests = [replace(request, devices=count) for count in devices]

        def explained(found):
            parts = [found.calls[number].comparison for number in sorted(found.calls)]
            return Found(found, diagnose("old", "new", parts, {}, {}))

        def suspects(found):
            causes = explained(found).changes if reproduces else ()
            return [Suspect(1, c.source, c.stage, c.site, c.detail or "") for c in causes]

        found = wait_for(sides.replay(forking_backend, jobs, requests, suspects=suspects))
        logs = "\n".join(job.log.read_text()[-2500:] for job in jobs)
        assert found.has_ended == ends, f"{found.endings}\n{logs}"
        return explained(found)

    return run
