"""What --old takes besides a requirements file, read by the real uv from a local index."""

import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from gpu_matrix.environments import installers
from gpu_matrix.environments.sides import Needs
from gpu_matrix.errors import InputError
from tests.gpu_matrix.environments import packages

PYPROJECT = """[project]
name = "app"
version = "1"
requires-python = ">=3.11"
dependencies = ["keras==3.8.0", "numpy<2"]
[project.optional-dependencies]
backend = ["tensorflow==2.18.0"]
"""
NEW = ["keras==3.9.0"]


def as_on_windows(*names):
    for file in map(Path, names):
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")


def versions(resolved):
    return [resolved.version(name) for name in ("keras", "tensorflow", "numpy")]


@pytest.mark.parametrize("lock", ["uv.lock", "pylock.toml"])
def test_the_projects_lock_is_used_and_named_though_its_pyproject_allows_more(user, lock):
    Path("pyproject.toml").write_text(PYPROJECT)
    installers.uv(["lock"])
    if lock == "pylock.toml":
        installers.uv(["export", "--all-extras", "--output-file", lock])
        Path("uv.lock").unlink()
    Path("pyproject.toml").write_text(PYPROJECT.replace("==", ">="))
    as_on_windows(lock, "pyproject.toml")
    before = Path(lock).read_bytes()
    found = user.sides([], NEW)
    assert versions(found.old) == ["3.8.0", "2.18.0", "1.26.0"]
    assert found.old.changes_to(found.new) == {"keras": ("3.8.0", "3.9.0")}
    assert found.notes == [f"The project's packages are those of {lock}."]
    assert Path(lock).read_bytes() == before


def test_a_locked_package_comes_from_the_locks_own_index(user):
    url = user.index("own", ("inhouse", "2"))
    Path("pyproject.toml").write_text(PYPROJECT.replace('"numpy<2"', '"inhouse"'))
    installers.uv(["lock", "--index", url])
    assert user.sides(["uv.lock"], NEW).new.version("inhouse") == "2"


def test_a_lock_for_an_older_python_says_what_to_do(user):
    Path("pylock.toml").write_text(
        'lock-version="1.0"\ncreated-by="a"\nrequires-python="<3.11"\npackages=[]'
    )
    with pytest.raises(InputError, match=r"needs Python 3.11 or later. Allow that and lock again"):
        user.sides([], NEW)


def test_without_a_lock_the_requirements_count_and_the_project_is_installed(user, monkeypatch):
    root = packages.project(Path.cwd(), "mylib", ["numpy<2"])
    Path("requirements.txt").write_text("tensorflow==2.18.0\nkeras==3.8.0")
    Path("deep").mkdir()
    monkeypatch.chdir("deep")
    found = user.sides([], NEW)
    assert (versions(found.new), found.new.import_paths) == (["3.9.0", "2.18.0", "1.26.0"], [root])
    assert found.notes == ["The project's packages are those of ../requirements.txt."]
    given = ["../requirements.txt"]
    assert user.sides(given, NEW).old.version("mylib") is None
    assert user.sides(given, NEW, needs=Needs(project=True)).old.version("mylib") == "1.0"


def test_a_pyproject_that_is_no_package_gives_its_dependencies(user):
    Path("pyproject.toml").write_text(PYPROJECT.replace('"numpy<2"', '"tensorflow<2.20"'))
    assert versions(user.sides([], NEW).old) == ["3.8.0", "2.18.0", "1.26.0"]


def test_a_folder_with_no_record_of_its_packages_asks_for_old(user):
    Path("pyproject.toml").write_text("[tool.ruff]")
    with pytest.raises(InputError, match="Say what you have now with --old"):
        user.sides([], NEW)


@pytest.mark.parametrize("given", ["env", "env/bin/python"])
def test_an_environment_gives_its_installed_versions(user, given):
    subprocess.run(
        [find_uv_bin(), "venv", "--quiet", "--python", sys.executable, "env"], check=True
    )
    with pytest.raises(InputError, match="has no TensorFlow"):
        user.sides([given], NEW)
    # conda leaves both kinds: a package of no index, and one built in a folder that is gone.
    gone = [packages.wheel(Path("gone"), *each) for each in (("keras", "3.8.0"), ("mylib", "1"))]
    installers.uv(["pip", "install", "--python=env", "tensorflow==2.18.0", *gone])
    for wheel in gone:
        wheel.unlink()
    site = next(Path("env").glob("lib/*/site-packages"))
    (site / "conda-1.dist-info").mkdir()
    (site / "conda-1.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: conda\nVersion: 1"
    )
    found = user.sides([given], NEW)
    assert (
        versions(found.old) == ["3.8.0", "2.18.0", "1.26.0"] and found.old.version("mylib") == "1"
    )
    assert found.notes == ["Left out or replaced, as the index lacks them: conda==1."]


@pytest.mark.parametrize("line", ["tensorflow==2.11.1", "tensorflow-gpu~=2.4.0", "tensorflow<2.12"])
def test_a_tensorflow_that_is_too_old_says_what_can_be_done(user, line):
    with pytest.raises(InputError, match=r"too old. .* give --old tensorflow==2.12.1"):
        user.sides([line], NEW)


@pytest.mark.parametrize("line", ["tensorflow>2.12", "tensorflow>=2.4,!=2.12.*", "tensorflow~=2.4"])
def test_a_low_bound_that_allows_later_releases_is_not_too_old(user, line):
    assert user.sides([line], NEW).old.version("tensorflow") >= "2.18"


def test_bounds_that_exclude_each_other_are_a_conflict_and_not_too_old(user):
    with pytest.raises(InputError, match="cannot be installed"):
        user.sides(["tensorflow>=2.20,<2.18"], NEW)


def test_a_setup_script_that_is_no_package_is_never_run(user):
    Path("setup.py").write_text(f"open({str(Path('ran').resolve())!r}, 'w')")
    Path("requirements.txt").write_text("tensorflow==2.18.0")
    assert not user.sides([], NEW).old.projects and not Path("ran").exists()


def test_a_project_that_cannot_be_built_runs_on_its_requirements(user):
    packages.project(Path.cwd(), "mylib")
    Path("backend.py").write_text("raise ValueError('Multiple top-level packages')")
    with pytest.raises(InputError, match="cannot be installed"):
        user.sides([], NEW)
    Path("requirements.txt").write_text("tensorflow==2.18.0")
    assert "The project cannot be built, so it was not installed." in user.sides([], NEW).notes
