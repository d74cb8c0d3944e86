"""`check` and `bisect`, from the requirements to the stored result."""

import re
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from rich.console import Console

from gpu_matrix.check import exports, judging, known_changes, wording
from gpu_matrix.check.bisecting import Bisection
from gpu_matrix.check.comparing import Checker
from gpu_matrix.check.options import CheckOptions
from gpu_matrix.check.preparing import Side, prepare_sides, uses_gpus
from gpu_matrix.check.records import CHECK_FILE, UpgradeCheck
from gpu_matrix.environments import out_folder, script_variables
from gpu_matrix.environments.host import Host, scratch_for
from gpu_matrix.environments.resolving import Resolved
from gpu_matrix.errors import ExitCode, InputError
from gpu_matrix.files import write_atomically
from gpu_matrix.protocol import Limits, Progress
from gpu_matrix.replay.accepting import as_toml
from gpu_matrix.stored import save
from gpu_matrix.terminal import print_line

TEXT_FILE, MARKDOWN_FILE, JUNIT_FILE = "check.txt", "summary.md", "junit.xml"
EDIT_FILE, ACCEPT_FILE = "wrapper.patch", "accept.toml"
_PROGRESS_SECONDS = 10


def check_upgrade(options: CheckOptions, console: Console, progress: Console) -> int:
    """Print and store what differs between the two sides, and return the exit code."""
    script_variables.require_tensorflow_backend()
    folder = options.out / out_folder.CHECK
    with scratch_for(options.out) as scratch, closing(Host(options, scratch)) as host:
        # This comes first, so that an earlier verdict cannot pass for that of a check that stops.
        out_folder.set_aside(options.out, [out_folder.CHECK])
        old, new, notes = prepare_sides(options, host)
        try:
            check = _compare(options, host, old, new, lambda text: print_line(progress, text))
        except InputError as error:
            raise InputError(" ".join([str(error), *notes])) from None
        check.notes += [*notes, *_unused_tf_keras(check, new.packages)]
        judging.accept(check, options.accept)
        _keep(check, folder)
    for line in wording.as_text(check).splitlines():
        print_line(console, line)
    print_line(progress, f"Wrote {folder / CHECK_FILE}")
    if check.open_changes:
        return ExitCode.FAILED
    return ExitCode.HOST if check.is_unknown else ExitCode.OK


def _compare(
    options: CheckOptions, host: Host, old: Side, new: Side, tell: Callable[[str], None]
) -> UpgradeCheck:
    folder = host.out / out_folder.CHECK
    tell(f"Preparing both environments ({host.backend.name})")
    for side in (old, new):
        host.prepare(side.packages.software)
    count = (
        max(old.devices or 1, new.devices or 1) if uses_gpus(host, old.devices, new.devices) else 0
    )
    with host.lease(count, lambda: tell("Waiting for a free GPU")) as gpus:
        checker = Checker(
            host,
            options.program,
            folder,
            Limits(seconds=options.budget_seconds),
            options.timeout_seconds,
            gpus,
            times_steps=True,
            max_slowdown=options.max_slowdown,
            tell=tell,
        )
        tell(f"Running {options.program} in both")
        news = _News(folder, tell)
        try:
            check = checker.compare(
                old, new, on_news=news.show, reproduces=lambda _: not options.bisect
            )
        finally:
            news.store()
        news.show(check, None)
        if options.bisect:
            try:
                Bisection(checker, old, new, check).run()
            finally:
                _keep(check, folder)
    known_changes.name_them(check, old.packages, new.packages)
    return check


class _News:
    """Prints and stores each finding when it is found, so that an interrupted check keeps it."""

    def __init__(self, folder: Path, tell: Callable[[str], None]) -> None:
        self._folder, self._tell = folder, tell
        self._shown: set[tuple[str, object]] = set()
        self._progress_at = time.monotonic()
        self._latest: UpgradeCheck | None = None

    def store(self) -> None:
        if self._latest:
            _keep(self._latest, self._folder)

    def show(self, check: UpgradeCheck, progress: Progress | None) -> bool:
        found = {(each.source, each.cause and each.cause.stage): each for each in check.changes}
        news = [change for key, change in found.items() if key not in self._shown]
        self._latest = check if found else None
        if news or check.ending:
            self.store()
        self._shown.update(found)
        for change in news:
            self._tell(wording.found_line(change))
        if progress and time.monotonic() - self._progress_at > _PROGRESS_SECONDS:
            self._progress_at = time.monotonic()
            self._tell(wording.progress_line(progress))
        return False


def _unused_tf_keras(check: UpgradeCheck, new: Resolved) -> list[str]:
    if "tf-keras" in check.packages and "tf-keras" in new.pins and "tf-keras" not in check.new:
        return ["The script does not use tf-keras. Set TF_USE_LEGACY_KERAS=1 if it should."]
    return []


def _keep(check: UpgradeCheck, folder: Path) -> None:
    found = [(change.source, change.reproducer) for change in check.changes if change.reproducer]
    for number, (source, reproducer) in enumerate(found, start=1):
        name = re.sub(r"\W+", "_", re.findall(r"\w+", source, re.ASCII)[-1].lower())[:30]
        reproducer.file = str(folder / f"reproduce_{number}_{name}.py")
        write_atomically(Path(reproducer.file), reproducer.source)
    save(check, folder / CHECK_FILE)
    write_atomically(folder / TEXT_FILE, wording.as_text(check) + "\n")
    write_atomically(folder / MARKDOWN_FILE, exports.markdown(check))
    write_atomically(folder / JUNIT_FILE, exports.junit(check))
    if check.edit:
        write_atomically(folder / EDIT_FILE, check.edit)
    if entries := [as_toml(change.to_accept) for change in check.changes if change.to_accept]:
        write_atomically(folder / ACCEPT_FILE, "\n\n".join(entries) + "\n")
