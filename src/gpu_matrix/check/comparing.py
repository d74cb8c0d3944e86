"""Runs one program on the old side against any number of others."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from gpu_matrix.check import timing
from gpu_matrix.check.judging import judge
from gpu_matrix.check.preparing import Side
from gpu_matrix.check.records import Change, Reproducer, UpgradeCheck
from gpu_matrix.check.timed_run import TimedRun
from gpu_matrix.environments.backends.base import Job, wait_for
from gpu_matrix.environments.backends.gpus import Gpu
from gpu_matrix.environments.host import Host
from gpu_matrix.protocol import LEGACY_VARIABLE, Limits, Progress, Request, Suspect
from gpu_matrix.replay.sides import Replay, replay
from gpu_matrix.replay.wording import counted


@dataclass(frozen=True)
class Checker:
    """What all comparisons of one command share."""

    host: Host
    program: str  # as the user typed it
    logs: Path
    limits: Limits
    timeout_seconds: float
    gpus: Sequence[Gpu] = ()
    tries_files: bool = True
    times_steps: bool = False
    max_slowdown: float | None = None
    tell: Callable[[str], None] = lambda _: None

    def compare(
        self,
        old: Side,
        new: Side,
        names: tuple[str, str] = ("old", "new"),
        on_news: Callable[[UpgradeCheck, Progress | None], bool] = lambda *_: False,
        reproduces: Callable[[Change], bool] = lambda _: True,
    ) -> UpgradeCheck:
        """`names` are those of the logs. The comparison is given up once `on_news` returns True.

        `reproduces` chooses the changes for which a reproducer is sought.
        """
        jobs = [self._job(each, name) for each, name in zip((old, new), names, strict=True)]
        blank, started = self._blank(old, new), time.monotonic()

        def judged(found: Replay, is_final: bool = False) -> UpgradeCheck:
            sides = zip(("old", "new"), (old, new), found.packages, strict=True)
            labels = {name: self._label(side, packages) for name, side, packages in sides}
            logs = [job.log for job in jobs]
            return judge(blank.model_copy(update=labels, deep=True), found, logs, is_final)

        def sought(check: UpgradeCheck) -> list[Change]:
            # A reproducer runs on one device and is the same code on both sides.
            may_show = blank.packages or old.variables != new.variables
            return [each for each in check.changes if may_show and each.cause and reproduces(each)]

        def suspects(found: Replay) -> list[Suspect]:
            causes = [(each.call or 0, each.cause) for each in sought(judged(found)) if each.cause]
            if causes:
                self.tell("Looking for a reproducer")
            return [Suspect(call, c.source, c.stage, c.site, c.detail or "") for call, c in causes]

        request = Request(
            "",
            limits=self.limits,
            tries_files=self.tries_files,
            other_code=old.runs_other_code_than(new),
            other_devices=(old.devices or 1) != (new.devices or 1),
        )
        requests = [replace(request, script=s.files.spec, devices=s.devices) for s in (old, new)]
        with closing(TimedRun(self.host.backend, requests)) as timed_run:

            def on_reports(found: Replay) -> bool:
                if self.times_steps:
                    timed_run.start_beside(found)
                return on_news(judged(found), found.progress)

            found = wait_for(replay(self.host.backend, jobs, requests, on_reports, suspects))
            check = judged(found, is_final=True)
            changes = sought(check)
            for each in found.reproductions:
                changes[each.suspect].reproducer = Reproducer(
                    source=each.source, old_output=each.old_output, new_output=each.new_output
                )
            if self.times_steps and not on_news(check, None):
                self.tell("Timing both sides in turns")
                seconds = time.monotonic() - started
                timing.add_timing(check, timed_run, found, seconds, self.max_slowdown)
        return check

    def _blank(self, old: Side, new: Side) -> UpgradeCheck:
        settings: dict[str, tuple[str | None, str | None]] = {}
        if old.runs_other_code_than(new):
            settings["code"] = old.commit or "another folder", None
        if old.devices != new.devices:
            settings["devices"] = str(old.devices), str(new.devices)
        for name in {**old.variables, **new.variables}:
            if len({side.files.sandbox.variables.get(name) for side in (old, new)}) > 1:
                settings[f"${name}"] = _shown(old, name), _shown(new, name)
        return UpgradeCheck(
            script=self.program,
            arguments=list(map(new.files.sandbox.hide, new.files.spec.arguments)),
            old="",
            new="",
            packages=old.packages.changes_to(new.packages),
            settings=settings,
            on_cpu=not self.gpus,
            simulated=not self.gpus and bool(old.devices or new.devices),
        )

    def _job(self, side: Side, name: str) -> Job:
        """Raises a BuildError if the environment cannot be made."""
        host = self.host
        host.prepare(side.packages.software)
        is_legacy = side.wants_legacy_keras and "tf-keras" in side.packages.pins
        variables = host.variables(onednn=True, legacy_keras=is_legacy)
        # This is the shell's to set, or else TensorFlow's own choice.
        del variables["TF_ENABLE_ONEDNN_OPTS"]
        variables |= {name: v for name, v in side.variables.items() if name != LEGACY_VARIABLE}
        gpus = self.gpus[: side.devices]
        if side.devices is not None and not gpus:
            variables["MULTI_GPU_SIMULATE"] = str(side.devices or 1)
        return Job(
            software=side.packages.software,
            arguments=(),
            variables=variables,
            work_dir=host.scratch / "work",
            log=self.logs / f"{name}.log",
            timeout_seconds=self.timeout_seconds,
            mounts=[host.code],
            gpus=gpus,
            sandbox=side.files.sandbox,
        )

    def _label(self, side: Side, imported: dict[str, str]) -> str:
        name, version = "tf-keras" if "tf-keras" in imported else "Keras", side.packages.version
        parts = [f"{name} {version(name.lower())} on TensorFlow {version('tensorflow')}"]
        if side.commit:
            parts.append(f"at {side.commit}")
        if side.devices is not None:
            kind = "GPU" if self.gpus else "simulated device"
            parts.append(f"on {counted(side.devices, kind) if side.devices else 'the CPU'}")
        if side.variables:
            parts.append(f"with {' '.join(f'{n}={_shown(side, n)}' for n in side.variables)}")
        return " ".join(parts)


def _shown(side: Side, name: str) -> str | None:
    """A side's own value of a variable, unless it could be a secret."""
    value = side.variables.get(name)
    return value and (value if side.files.sandbox.hide(value) == value else "...")
