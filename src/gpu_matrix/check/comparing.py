"""Runs one script in the old environment against any number of others."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpu_matrix.check.judging import judge
from gpu_matrix.check.records import Change, Reproducer, UpgradeCheck
from gpu_matrix.environments.backends.base import Job, wait_for
from gpu_matrix.environments.backends.gpus import Gpu
from gpu_matrix.environments.host import Host
from gpu_matrix.environments.resolving import Resolved
from gpu_matrix.environments.script_files import ScriptFiles
from gpu_matrix.protocol import Limits, Progress, Request, Suspect
from gpu_matrix.replay.sides import Replay, replay


@dataclass(frozen=True)
class Checker:
    """What all comparisons of one command share."""

    host: Host
    files: ScriptFiles
    script: str  # as the user typed it
    logs: Path
    limits: Limits
    timeout_seconds: float
    gpus: Sequence[Gpu] = ()
    tries_files: bool = True
    tell: Callable[[str], None] = lambda _: None

    def compare(
        self,
        old: Resolved,
        new: Resolved,
        names: tuple[str, str] = ("old", "new"),
        on_news: Callable[[UpgradeCheck, Progress | None], bool] = lambda *_: False,
        reproduces: Callable[[Change], bool] = lambda _: True,
    ) -> UpgradeCheck:
        """`names` are those of the logs. The comparison is given up once `on_news` returns True.

        `reproduces` chooses the changes for which a reproducer is sought.
        """
        jobs = [self._job(each, name) for each, name in zip((old, new), names, strict=True)]
        blank = UpgradeCheck(
            script=self.script,
            arguments=list(map(self.files.sandbox.hide, self.files.spec.arguments)),
            old="",
            new="",
            packages=old.changes_to(new),
            on_cpu=not new.cuda,
        )

        def judged(found: Replay, is_final: bool = False) -> UpgradeCheck:
            sides = zip((old, new), found.packages, strict=True)
            labels = dict(zip(("old", "new"), (_label(*side) for side in sides), strict=True))
            logs = [job.log for job in jobs]
            return judge(blank.model_copy(update=labels, deep=True), found, logs, is_final)

        def suspects(found: Replay) -> list[Suspect]:
            causes = [
                (c.call or 0, c.cause) for c in judged(found).changes if c.cause and reproduces(c)
            ]
            if causes:
                self.tell("Looking for a reproducer")
            return [Suspect(call, c.source, c.stage, c.site, c.detail or "") for call, c in causes]

        request = Request(
            "", limits=self.limits, script=self.files.spec, tries_files=self.tries_files
        )
        found = wait_for(
            replay(
                self.host.backend, jobs, request, lambda f: on_news(judged(f), f.progress), suspects
            )
        )
        check = judged(found, is_final=True)
        changes = [change for change in check.changes if change.cause and reproduces(change)]
        for each in found.reproductions:
            changes[each.suspect].reproducer = Reproducer(
                source=each.source, old_output=each.old_output, new_output=each.new_output
            )
        return check

    def with_arguments(self, arguments: Sequence[str]) -> "Checker":
        spec = replace(self.files.spec, arguments=list(arguments))
        return replace(self, files=replace(self.files, spec=spec))

    def _job(self, resolved: Resolved, name: str) -> Job:
        """Raises a BuildError if the environment cannot be made."""
        host = self.host
        host.prepare(resolved.software)
        asked = os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true")
        variables = host.variables(onednn=True, legacy_keras=asked and "tf-keras" in resolved.pins)
        # This is the shell's to set, or else TensorFlow's own choice.
        del variables["TF_ENABLE_ONEDNN_OPTS"]
        return Job(
            software=resolved.software,
            arguments=(),
            variables=variables,
            work_dir=host.scratch / "work",
            log=self.logs / f"{name}.log",
            timeout_seconds=self.timeout_seconds,
            mounts=[host.code],
            gpus=self.gpus,
            sandbox=self.files.sandbox,
        )


def _label(resolved: Resolved, packages: dict[str, str]) -> str:
    name = "tf-keras" if "tf-keras" in packages else "Keras"
    return f"{name} {resolved.version(name.lower())} on TensorFlow {resolved.version('tensorflow')}"
