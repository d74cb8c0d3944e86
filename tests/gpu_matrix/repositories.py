"""Small git repositories in the current folder."""

import subprocess
from pathlib import Path


def git(*arguments, folder=Path()):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    command = ["git", "-C", folder, *identity, "-c", "commit.gpgsign=false", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def write(files, folder=Path()):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(files, folder=Path()):
    write(files, folder)
    git("init", "-q", "-b", "main", folder=folder)
    git("add", "--all", folder=folder)
    git("commit", "-qm", "A commit", folder=folder)
    return git("rev-parse", "HEAD", folder=folder)


def snapshot():
    """Every file, git's own included."""
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
