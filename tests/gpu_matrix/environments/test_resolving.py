"""What `--old` and `--new` resolve to, with the real uv and pip on an index of tiny wheels."""

import shutil
from pathlib import Path

import pytest

from gpu_matrix.environments import builds, pythons, resolving, sides
from gpu_matrix.environments.indexes import Indexes
from gpu_matrix.environments.requirements import Line
from gpu_matrix.environments.solving import Problem
from gpu_matrix.errors import InputError
from tests.gpu_matrix.environments import packages

OLD = "tensorflow==2.18.0\nkeras==3.8.0\n"


def test_only_what_is_named_changes(user):
    """On its own, the new Keras would get the newer TensorFlow and NumPy."""
    assert user.changes("keras==3.8.0", "keras") == {"keras": ("3.8.0", "3.12.0")}


def test_a_pin_gives_way_only_where_it_must(user):
    found = user.sides(f"{OLD}numpy==1.26.0", "tensorflow==2.20.0")
    assert found.old.changes_to(found.new) == {
        "keras": ("3.8.0", "3.12.0"),
        "tensorflow": ("2.18.0", "2.20.0"),
    }
    assert found.notes == ["--new could only be installed by changing keras too."]


def test_numpy_1_is_not_kept_for_a_tensorflow_that_crashes_with_it(user):
    assert user.changes(OLD, "tensorflow==2.22.0")["numpy"] == ("1.26.0", "2.1.0")


def test_a_later_argument_replaces_even_a_line_that_cannot_be_installed(user):
    Path("conda.txt").write_text("tensorflow==2.18.0\nkeras @ file:///croot/keras/build")
    assert user.changes(["conda.txt", "Keras==3.9.0"]) == {"keras": ("3.9.0", "3.8.0")}


def test_a_line_for_another_python_changes_nothing(user):
    found = user.sides(new="keras; python_version < '3'")
    assert found.old.is_same_as(found.new)


def test_a_conflict_names_the_line_that_completes_it(user):
    with pytest.raises(InputError, match=r"old\.txt, line 3 .*depends on keras>=3\.10"):
        user.sides("tensorflow==2.20.0\nmylib\nkeras==3.8.0\nnumpy")


def test_tensorflow_gets_the_build_for_this_host(user):
    on_cpu = user.sides(f"{OLD}nvidia-nccl-cu12==2")
    assert on_cpu.old.pins["tensorflow"].entry.startswith(
        "tensorflow-cpu==2.18.0" if builds.has_a_cpu_build() else "tensorflow==2.18.0"
    )
    assert "nvidia-nccl-cu12" in on_cpu.notes[0]
    url = user.index("gpu", ("nvidia-nccl-cu12", "2"))
    old = f"--extra-index-url {url}\ntensorflow-cpu==2.18.0\nnvidia-nccl-cu12"
    on_gpu = user.sides(old, cuda=True).old
    assert on_gpu.pins["tensorflow"].entry.startswith("tensorflow==2.18.0")
    assert on_gpu.version("nvidia-nccl-cu12") == "2"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (OLD, "keras-nightly", ["keras-nightly", "tensorflow"]),
        (OLD, "tf_nightly", ["keras-nightly", "tf-nightly"]),
        (OLD, "tf-nightly\nkeras==3.9.0", ["keras", "tf-nightly"]),
        ("tf-nightly", "keras==3.9.0", ["keras", "tf-nightly"]),
        ("tf-nightly", "tensorflow==2.22.0", ["keras", "tensorflow"]),
        ("keras-nightly", "mylib", ["keras-nightly", "tensorflow"]),
    ],
)
def test_a_nightly_build_takes_the_place_of_the_release(user, old, new, expected):
    pins = user.sides(old, new).new.pins
    assert [pins[name].name for name in ("keras", "tensorflow")] == expected


@pytest.mark.parametrize(
    "new",
    [
        "./dist/keras-3.16.0-py3-none-any.whl",
        ["dist/keras-3.16.0-py3-none-any.whl"],
        "keras @ file://${PROJECT_ROOT}/dist/keras-3.16.0-py3-none-any.whl",
        "keras[extra]@URL/keras-3.16.0-py3-none-any.whl ; python_version > '3'",
        "--find-links dist\nkeras",
        "--no-index --find-links=dist\nkeras",
        "-f URL/\nkeras==3.16.0",
    ],
    ids=str,
)
def test_a_wheel_outside_the_index_is_the_one_that_is_pinned(user, new):
    wheel = packages.wheel(Path("dist"), "keras", "3.16.0", ["numpy"])
    shutil.copy(wheel, user.folder)
    found = user.sides(new=new if isinstance(new, list) else new.replace("URL", user.url))
    assert found.old.changes_to(found.new) == {"keras": ("3.8.0", "3.16.0")}
    assert found.new.pins["keras"].hashes == (f"sha256:{packages.sha256(wheel)}",)


def test_a_local_wheel_comes_before_the_same_release_on_the_index(user):
    wheel = packages.wheel(Path("dist"), "keras", "3.8.0", ["numpy"], code="patched = True")
    found = user.sides(new="-f dist\nkeras==3.8.0")
    assert found.new.pins["keras"].hashes == (f"sha256:{packages.sha256(wheel)}",)
    assert not found.old.is_same_as(found.new)


def test_tensorflow_can_come_from_a_url(user):
    wheel = packages.wheel(user.folder, "tensorflow", "2.18.0+own", ["keras"])
    found = user.sides(new=f"tensorflow @ {user.url}/{wheel.name}")
    assert found.new.pins["tensorflow"].entry.startswith("tensorflow==2.18.0+own")
    assert found.new.software.parent is None and "+" not in found.new.software.name


def test_pre_releases_are_taken_only_where_they_are_allowed(user):
    assert user.changes(new="--pre\nkeras") == {"keras": ("3.8.0", "3.13.0rc1")}
    assert user.changes(f"--pre\n{OLD}", "keras") == {"keras": ("3.8.0", "3.12.0")}


def test_a_constraint_holds_from_a_url_too(user):
    (user.folder / "limits.txt").write_text("keras<3.10\nmylib==9")
    assert user.changes(new=f"-c {user.url}/limits.txt\nkeras") == {"keras": ("3.8.0", "3.9.0")}


def test_hashes_decide_which_file_is_installed(user):
    right = packages.sha256(user.default_index / "tensorflow/tensorflow-2.18.0-py3-none-any.whl")
    old = "--require-hashes\ntensorflow==2.18.0"
    old += f" \\\n  --hash=sha256:{right} \\\n  --hash=sha256:{'0' * 64}"
    pin = user.sides(old).new.pins["tensorflow"]
    assert (pin.build, pin.hashes) == ("", (f"sha256:{right}",))
    wheel = packages.wheel(Path("dist"), "mylib", "2")
    for line in (f"./{wheel}", "-f dist\nmylib==2"):
        with pytest.raises(InputError, match=r"new\.txt, line .*not among those given"):
            user.sides(new=f"{line} --hash=sha256:{right}")


def test_the_best_release_of_all_indexes_is_taken_as_in_pip(user):
    url = user.index("own", ("keras", "3.9.5"))
    assert user.changes(new=f"--extra-index-url {url}\nkeras")["keras"][1] == "3.12.0"


def test_a_files_own_index_replaces_the_hosts(user, monkeypatch):
    url = user.index("own", ("keras", "3.9.5"), ("inhouse", "1", ["mylib"]))
    assert user.changes(new=f"-i {url}\nkeras") == {"keras": ("3.8.0", "3.9.5")}
    for missing in ("keras==3.12.0", "inhouse"):  # Only the default index has what these need.
        with pytest.raises(InputError, match=r"no version of keras|mylib was not found"):
            user.sides(new=f"-i {url}\n{missing}")


def test_a_folder_of_wheels_need_not_hold_what_only_we_need(user):
    packages.wheel(Path("wheels"), "tensorflow-cpu", "2.18.0", ["keras"])
    packages.wheel(Path("wheels"), "keras", "3.8.0")
    old = user.sides("--no-index\n-f wheels\ntensorflow-cpu").old
    assert old.pins["tensorflow"].name == "tensorflow-cpu" and "boltons" in old.pins


def test_an_editable_project_brings_its_dependencies_and_its_pins_give_way(user):
    folder = packages.project(Path("mylib"), "mylib", ["keras==3.8.0", "tensorflow==2.18.0"])
    before = sorted(folder.iterdir())
    found = user.sides("-e mylib", "keras==3.9.0")
    assert found.old.changes_to(found.new) == {"keras": ("3.8.0", "3.9.0")}
    assert (found.new.version("mylib"), found.new.import_paths) == ("1.0", [folder.resolve()])
    assert sorted(folder.iterdir()) == before


def test_two_folders_of_one_version_differ_by_their_content(user):
    for name in ("a", "b"):
        packages.project(Path(name), "mylib", code=f"V = '{name}'")
    found = user.sides(f"{OLD}./a", "./b")
    assert list(found.old.changes_to(found.new)) == ["mylib"] and not found.new.import_paths


def test_editable_folders_share_an_environment_and_each_side_imports_its_own(user):
    folders = [packages.project(Path(name), "mylib", code=f"V = '{name}'") for name in "ab"]
    found = user.sides(f"{OLD}-e ./a", "-e ./b")
    assert found.old.software == found.new.software
    assert found.old.import_paths + found.new.import_paths == [each.resolve() for each in folders]


def test_a_package_may_depend_on_a_url(user):
    inner = packages.wheel(user.folder, "inner", "1")
    needs = f"inner @ {user.url}/{inner.name}"
    outer = packages.wheel(Path("dist"), "outer", "1", [needs])
    for new in (f"./{outer}", f"./{outer}\n{needs}"):
        assert user.changes(new=new) == {"inner": (None, "1"), "outer": (None, "1")}


@pytest.mark.parametrize("line", ["./{outer}[more]", "./{outer}[more]\n-e ./inner"])
@pytest.mark.parametrize("side", ["old", "new"])
def test_folders_that_a_package_depends_on_are_installed_and_left_as_they_are(user, side, line):
    core = packages.project(Path("core").resolve(), "core")
    inner = packages.project(Path("inner").resolve(), "inner", [f"core @ {core.as_uri()}"])
    needs = [f"inner @ {inner.as_uri()} ; extra == 'more'", "gone @ file:///gone ; extra == 'no'"]
    line = line.format(outer=packages.wheel(Path("dist"), "outer", "1", needs))
    before = [sorted(folder.iterdir()) for folder in (core, inner)]
    found = user.sides(f"{OLD}{line}", "numpy") if side == "old" else user.sides(new=line)
    assert [found.new.version(name) for name in ("outer", "inner", "core")] == ["1", "1.0", "1.0"]
    assert [sorted(folder.iterdir()) for folder in (core, inner)] == before


def test_bisection_can_lay_any_new_pin_over_the_old_side(user):
    wheel = packages.wheel(Path("dist"), "mylib", "2")
    found = user.sides(new=f"keras-nightly\n./{wheel}")
    steps = [found.new.pins[name].requirement for name in ("keras", "mylib")]
    assert list(found.old.changes_to(sides.between(found.old, found.new, steps[:1]))) == ["keras"]
    assert sides.between(found.old, found.new, steps).is_same_as(found.new)


def test_both_sides_get_the_nearest_python_that_fits(user, monkeypatch):
    monkeypatch.setattr(pythons, "HOST", "3.13")
    packages.wheel(Path("dist"), "native", "1", tag="cp312-none-any")
    for line in ("-f dist\nnative", "dist/native-1-cp312-none-any.whl"):
        found = user.sides(new=line, python=None, in_venv=False)
        assert (found.old.python, found.new.python) == ("3.12", "3.12")
        assert "cannot be installed on 3.13" in found.notes[-1]
    with pytest.raises(InputError, match=r"new\.txt, line 1"):
        user.sides(new=line, python="3.13")


def test_yanked_and_early_releases_are_not_listed(user):
    assert list(map(str, resolving.releases("numpy", Indexes()))) == ["1.26.0", "2.1.0"]
    assert list(map(str, resolving.releases("keras", Indexes()))) == ["3.8.0", "3.9.0", "3.12.0"]


def test_a_wheel_that_is_not_cached_can_be_looked_up_without_its_dependencies(user):
    wheel = packages.wheel(user.folder, "remote", "1")
    line = Line(f"remote @ {user.url}/{wheel.name}")
    assert list(Problem([line], Indexes(), "3.11", flags=["--no-deps"]).solve()) == ["remote"]
