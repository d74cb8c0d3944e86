"""`check` and `bisect`, from the requirements to the stored result."""

import re
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from rich.console import Console

from gpu_matrix.check import wording
from gpu_matrix.check.bisecting import Bisection
from gpu_matrix.check.comparing import Checker
from gpu_matrix.check.options import CheckOptions
from gpu_matrix.check.records import CHECK_FILE, UpgradeCheck
from gpu_matrix.environments import out_folder, script_files, script_variables
from gpu_matrix.environments.host import Host, scratch_for
from gpu_matrix.environments.resolving import Resolved
from gpu_matrix.environments.sides import Sides, resolve_sides
from gpu_matrix.errors import ExitCode, InputError
from gpu_matrix.files import write_atomically
from gpu_matrix.protocol import Limits, Progress
from gpu_matrix.stored import save
from gpu_matrix.terminal import print_line

TEXT_FILE = "check.txt"
_PROGRESS_SECONDS = 10


def check_upgrade(options: CheckOptions, console: Console, progress: Console) -> int:
    """Print and store what the upgrade changes, and return the exit code."""
    script_files.check_script(options.script)
    script_variables.require_tensorflow_backend()
    folder = options.out / out_folder.CHECK
    with scratch_for(options.out) as scratch, closing(Host(options, scratch)) as host:
        # This comes first, so that an earlier verdict cannot pass for that of a check that stops.
        out_folder.set_aside(options.out, [out_folder.CHECK])
        sides = resolve_sides(
            options.old,
            options.new,
            python=options.python,
            cuda=not host.simulated,
            in_venv=host.backend.name == "venv",
        )
        try:
            check = _compare(options, host, sides, lambda text: print_line(progress, text))
        except InputError as error:
            raise InputError("\n".join([str(error), *sides.notes])) from None
        check.notes += [*sides.notes, *_unused_tf_keras(check, sides.new)]
        _keep(check, folder)
    for line in wording.as_text(check).splitlines():
        print_line(console, line)
    print_line(progress, f"Wrote {folder / CHECK_FILE}")
    if check.changes:
        return ExitCode.FAILED
    return ExitCode.HOST if check.is_unknown else ExitCode.OK


def _compare(
    options: CheckOptions, host: Host, sides: Sides, tell: Callable[[str], None]
) -> UpgradeCheck:
    old, new = sides.old, sides.new
    files = script_files.find_files(
        options.script,
        options.arguments,
        Path.cwd(),
        host.out,
        network=options.network,
        import_paths=sides.import_paths,
    )
    folder = host.out / out_folder.CHECK
    tell(f"Preparing both environments ({host.backend.name})")
    for resolved in (old, new):
        host.prepare(resolved.software)
    with host.lease(1, lambda: tell("Waiting for a free GPU")) as gpus:
        limits, timeout = Limits(seconds=options.budget_seconds), options.timeout_seconds
        checker = Checker(
            host, files, str(options.script), folder, limits, timeout, gpus, tell=tell
        )
        tell(f"Running {options.script} in both")
        news = _News(folder, tell)
        check = checker.compare(
            old, new, on_news=news.show, reproduces=lambda _: not options.bisect
        )
        news.show(check, None)
        if options.bisect:
            try:
                Bisection(checker, old, new, check).run()
            finally:
                _keep(check, folder)
    return check


class _News:
    """Prints and stores each finding when it is found, so that an interrupted check keeps it."""

    def __init__(self, folder: Path, tell: Callable[[str], None]) -> None:
        self._folder, self._tell = folder, tell
        self._shown: set[tuple[str, str | None]] = set()
        self._progress_at = time.monotonic()

    def show(self, check: UpgradeCheck, progress: Progress | None) -> bool:
        if check.changes:
            _keep(check, self._folder)
        for change in check.changes:
            key = change.source, change.cause.stage if change.cause else None
            if key not in self._shown:
                self._shown.add(key)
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
