"""Has the kernel keep this process and its children from writing outside a view.

A container is read-only already. Elsewhere, namespaces show the view in the place of the real
files. Where they are forbidden, the view lies in a folder of its own, and Landlock guards the rest.
"""

import os
from contextlib import suppress
from pathlib import Path

from landlockpy import AccessFS, AccessNet, Ruleset, Scope

from gpu_matrix.sandbox import namespaces
from gpu_matrix.sandbox.inside import Paths
from gpu_matrix.sandbox.plan import Plan
from gpu_matrix.sandbox.view import View

SHARED_MEMORY = "/dev/shm"
_READING = AccessFS.EXECUTE | AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.IOCTL_DEV
_WRITING = ~(_READING | AccessFS.RESOLVE_UNIX)


class ConfinementError(Exception):
    """The kernel offers no way to confine the program."""


def confine(plan: Plan) -> tuple[View, Path]:
    """The view, and a folder in it for the sandbox's own files."""
    if plan.mounted is not None:
        return _in_a_container(plan, plan.mounted)
    if (obstacle := namespaces.obstacle(plan)) is None:
        found = namespaces.enter(plan)
    else:
        try:
            _restrict(plan)
        except OSError as error:
            raise ConfinementError(
                f"this system allows neither namespaces ({obstacle}) nor Landlock "
                f"({error.strerror}). Use --backend docker, or Linux 5.13 or later with Landlock."
            ) from None
        found = _in_a_folder(plan)
    # From Linux 6.12 on, the program can also be kept from signalling the user's other processes.
    with (
        suppress(OSError),
        Ruleset(handled_fs=AccessFS.NONE, handled_net=AccessNet.NONE, scoped=Scope.SIGNAL) as rules,
    ):
        rules.restrict()
    return found


def _in_a_container(plan: Plan, mounted: dict[str, str]) -> tuple[View, Path]:
    paths = Paths(originals={source: place for place, source in mounted.items()})
    view = View(plan, paths, dict.fromkeys([*plan.kept, "/tmp", SHARED_MEMORY], True))
    for place, source in mounted.items():
        Path(place).parent.mkdir(parents=True, exist_ok=True)
        view.add(Path(source), Path(place))
    # These come last, since the view does not fill a folder that is there already.
    for folder in (plan.store, plan.folder, plan.home, *map(os.path.dirname, plan.places)):
        with suppress(OSError):  # a string that only looks like a path
            Path(folder).mkdir(parents=True, exist_ok=True)
    return view, Path(plan.store)


def _restrict(plan: Plan) -> None:
    with Ruleset(handled_fs=_WRITING, handled_net=AccessNet.NONE) as rules:
        # In shared memory, /dev and /proc, the supervisor keeps the program to what is its own.
        for folder in filter(os.path.isdir, (plan.store, *plan.kept, SHARED_MEMORY)):
            rules.allow_path(folder, _WRITING)
        for folder in ("/dev", "/proc"):
            rules.allow_path(folder, AccessFS.WRITE_FILE | AccessFS.TRUNCATE)
        rules.restrict()


def _in_a_folder(plan: Plan) -> tuple[View, Path]:
    store = Path(plan.store)
    root = store / "view"
    os.chdir(store)
    view = View(
        plan,
        Paths(str(root), [*plan.places, *plan.downloads], {str(root): ""}),
        dict.fromkeys([plan.store, *plan.kept], True),
        short_names=Path(f"/proc/{os.getpid()}/cwd"),
    )
    view.add(Path("/"), root)
    return view, store
