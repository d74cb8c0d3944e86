"""A project as it was at a commit, in a scratch folder. The user's checkout is only read."""

import os
import shutil
import subprocess
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from gpu_matrix.environments.requirements import Line, local_path
from gpu_matrix.errors import HostError, InputError
from gpu_matrix.protocol import is_tool_folder

# With these, git runs no hook and writes nothing into the repository.
_READ_ONLY = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "core.splitIndex=false")
_SUBMODULE_MODE = "160000"


@dataclass(frozen=True)
class Tree:
    name: str  # such as "main (3f2a1c9)"
    commit: str
    checkout: Path  # the root of the user's working tree
    folder: Path

    def at(self, path: Path) -> Path:
        """What stands for an absolute path of the working tree."""
        inside = path.is_relative_to(self.checkout) and not path.is_relative_to(self.folder)
        return self.folder / path.relative_to(self.checkout) if inside else path

    def in_place_of(self, word: str) -> str:
        """An argument, with an absolute path into the working tree replaced."""
        flag, equals, value = ("", "", word) if word.startswith("/") else word.partition("=")
        is_inside = value.startswith(f"{self.checkout}/")
        return f"{flag}{equals}{self.at(Path(value))}" if is_inside else word

    def line_at(self, line: Line) -> Line:
        """An environment names its editable projects by their absolute paths."""
        path = local_path(line.text) if line.option == "--editable" else None
        if path is None or self.at(path) == path:
            return line
        return replace(line, text=self.at(path).as_uri())


def check_out(ref: str, scratch: Path, left_out: Collection[Path]) -> Tree:
    """The files of the commit, together with those of the working tree that git does not track."""
    root = git(Path.cwd(), "rev-parse", "--show-toplevel", advice="--old-ref needs a git checkout.")
    checkout = Path(root.rstrip("\n")).resolve()
    advice = f"--old-ref: there is no commit {ref!r}."
    if git(checkout, "rev-parse", "--is-shallow-repository").strip() == "true":
        advice += " This clone is shallow, so run `git fetch --unshallow`, or fetch that commit."
    verify = ["rev-parse", "--quiet", "--verify", "--end-of-options", f"{ref}^{{commit}}"]
    commit = git(checkout, *verify, advice=advice).strip()
    name = commit[:7] if commit.startswith(ref) else f"{ref} ({commit[:7]})"
    tree = Tree(name, commit, checkout, scratch.resolve() / "commit" / checkout.name)
    _export(checkout, commit, tree.folder, scratch / "index")
    # Tools such as setuptools-scm take the project's version from the repository.
    repository = git(checkout, "rev-parse", "--absolute-git-dir")
    (tree.folder / ".git").write_bytes(os.fsencode(f"gitdir: {repository}"))
    _add_untracked(tree, {*left_out, scratch.resolve()})
    tree.at(Path.cwd()).mkdir(parents=True, exist_ok=True)
    return tree


def _export(checkout: Path, commit: str, folder: Path, index: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    index.unlink(missing_ok=True)
    git(checkout, "read-tree", commit, index=index)
    git(checkout, "checkout-index", "--all", f"--prefix={folder}/", index=index)
    for entry in git(checkout, "ls-files", "--stage", "-z", index=index).split("\0"):
        facts, _, name = entry.partition("\t")
        if facts.startswith(_SUBMODULE_MODE) and (checkout / name / ".git").exists():
            _export(checkout / name, facts.split()[1], folder / name, index)


def _add_untracked(tree: Tree, left_out: Collection[Path]) -> None:
    def add(original: Path) -> None:
        target = tree.at(original)
        is_folder = original.is_dir() and not original.is_symlink()
        if is_folder and (original in left_out or is_tool_folder(original)):
            return
        if is_folder and (target.is_dir() or original in holds_code):
            for each in original.iterdir():
                add(each)
        elif not os.path.lexists(target) and not target.parent.is_file():
            target.parent.mkdir(parents=True, exist_ok=True)
            # Through a link, code would find the working tree's modules and not the commit's.
            if original in code:
                shutil.copy(original, target)
            else:
                target.symlink_to(original)

    def untracked(*options: str) -> list[Path]:
        names = git(tree.checkout, "ls-files", "--others", "-z", *options).split("\0")
        return [tree.checkout / name for name in names if name]

    code = {each for each in untracked("--", "*.py", "*.ipynb") if each.is_file()}
    holds_code = {folder for file in code for folder in file.parents}
    for path in untracked("--directory"):
        add(path)


def git(folder: Path, *arguments: str, index: Path | None = None, advice: str = "") -> str:
    settings = [word for each in _READ_ONLY for word in ("-c", each)]
    variables = os.environ | {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0"}
    variables |= {"GIT_INDEX_FILE": str(index)} if index else {}
    if not shutil.which("git"):
        raise HostError("--old-ref needs git, which is not installed.")
    command = ["git", "-C", str(folder), *settings, *arguments]
    done = subprocess.run(command, env=variables, capture_output=True, check=False)
    if done.returncode:
        said = " ".join(os.fsdecode(done.stderr).split())[:300]
        raise InputError(f"{advice or '--old-ref: git failed.'} {said}".strip())
    return os.fsdecode(done.stdout)
