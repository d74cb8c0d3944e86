from pathlib import Path

import pytest

from gpu_matrix.environments import commits
from gpu_matrix.errors import InputError
from tests.gpu_matrix.environments import packages
from tests.gpu_matrix.repositories import commit, git, snapshot, write


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "my repo").mkdir()
    monkeypatch.chdir(tmp_path / "my repo")
    commit({"train.py": "old", "data/README": "", ".gitignore": "*.npy\nlocal.py", "gone/a.py": ""})
    return lambda ref="HEAD": commits.check_out(ref, tmp_path / "scratch", [Path.cwd() / "out"])


def test_a_commit_gets_the_untracked_files_and_the_checkout_stays_as_it_is(checkout):
    git("rm", "-rq", "gone")
    untracked = [
        "data/x.npy",
        "images/1.png",
        "local.py",
        "trials/run.py",
        "out/a",
        "env/pyvenv.cfg",
    ]
    write({"train.py": "new", "staged.py": "", **dict.fromkeys(untracked, "mine")})
    git("add", "staged.py")
    before = snapshot()
    folder = checkout().folder
    assert snapshot() == before
    assert (folder / "train.py").read_text() == "old" and (folder / "gone/a.py").exists()
    assert [name for name in ["staged.py", *untracked] if (folder / name).exists()] == untracked[:4]
    # Code must find the commit's modules beside it, and data is never copied.
    assert [
        name for name in untracked[:4] if folder in (folder / name).resolve().parents
    ] == untracked[2:4]


def test_a_submodule_is_at_the_commit_that_was_recorded(checkout, tmp_path):
    commit({"model.py": "old"}, Path("lib"))
    commit({})
    commit({"model.py": "new"}, Path("lib"))
    assert (checkout().folder / "lib/model.py").read_text() == "old"


@pytest.mark.parametrize("ref", ["nowhere", "--output=x", "HEAD:train.py"])
def test_an_unknown_commit_is_named(checkout, ref):
    with pytest.raises(InputError, match=r"^--old-ref: there is no commit '.*'\.") as error:
        checkout(ref)
    assert "shallow" not in str(error.value)


def test_a_shallow_clone_says_how_to_get_the_commit(checkout, monkeypatch):
    commit({"train.py": "new"})
    git("clone", "-q", "--depth=1", Path.cwd().as_uri(), "../shallow")
    monkeypatch.chdir("../shallow")
    with pytest.raises(InputError, match="git fetch --unshallow"):
        checkout("HEAD~1")


def test_each_side_has_the_requirements_of_its_own_tree(user, tmp_path):
    packages.project(Path.cwd(), "mylib")
    commit({"requirements.txt": "tensorflow==2.18.0\nkeras==3.8.0"})
    write({"requirements.txt": "tensorflow==2.18.0\nkeras==3.9.0\n-e .", "mylib.py": "edited = 1"})
    tree = commits.check_out("HEAD", tmp_path / "scratch", [])
    before = snapshot()
    found = user.sides([], [], earlier=tree)
    assert found.old.changes_to(found.new) == {"keras": ("3.8.0", "3.9.0")}
    assert (found.old.import_paths, found.new.import_paths) == ([tree.folder], [Path.cwd()])
    assert snapshot() == before
