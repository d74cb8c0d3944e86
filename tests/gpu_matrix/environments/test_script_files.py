from dataclasses import replace
from pathlib import Path

import pytest

from gpu_matrix.environments import programs, script_files
from gpu_matrix.errors import InputError


def places(found):
    return {Path(each).name for each in found.sandbox.plan.places}


@pytest.fixture
def find(tmp_path):
    for name in ("project", "data", "linked", "given", "unrelated"):
        (tmp_path / name).mkdir()
    project = tmp_path / "project"
    (project / "config.py").write_text('DATA = "../data/*.csv"\nSEPARATOR = "/"')
    (project / "train.py").write_text("import config")
    (project / "images").symlink_to(tmp_path / "linked")

    def find(*arguments):
        spec = replace(programs.locate("train.py", project), arguments=list(arguments))
        return script_files.find_files(spec, project / "artifacts")

    return find


def test_a_script_sees_what_it_or_its_arguments_name_and_nothing_else(find, tmp_path):
    found = find(f"--data={tmp_path}/given", "--out", f"{tmp_path}/new")
    assert places(found) == {"project", "data", "linked", "given", "new"}


def test_many_links_into_one_folder_make_one_place(find, tmp_path):
    for number in range(101):
        (tmp_path / "given" / str(number)).touch()
        (tmp_path / "project" / str(number)).symlink_to(tmp_path / "given" / str(number))
    assert places(find()) == {"project", "data", "linked", "given"}


def test_the_hash_follows_the_inputs_but_not_the_results_or_the_matrix_file(find, tmp_path):
    matrix = tmp_path / "project/matrix.yaml"
    before = find().sha256(but=matrix)
    matrix.touch()
    (tmp_path / "project/artifacts").mkdir()
    (tmp_path / "project/artifacts/summary.json").touch()
    assert find().sha256(but=matrix) == before
    (tmp_path / "data/more.csv").touch()
    assert find().sha256(but=matrix) != before


def test_of_a_home_folder_only_the_code_and_what_it_names_is_taken(find, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "project"))
    for name in ("rows.csv", "diary.txt"):
        (tmp_path / "project" / name).touch()
    seen = places(find("rows.csv"))
    assert seen == {"train.py", "config.py", "rows.csv", "data"}


def test_data_in_the_output_folder_stays_visible(find, tmp_path):
    out = tmp_path / "project/artifacts"
    out.mkdir()
    (out / "rows.csv").touch()
    assert str(out) in find().sandbox.plan.left_out
    assert str(out) not in find("artifacts/rows.csv").sandbox.plan.left_out


def test_a_linked_folder_counts_towards_the_limit(find, tmp_path, monkeypatch):
    monkeypatch.setattr(script_files, "MOST_FILES", 3)
    for name in "abcd":
        (tmp_path / "linked" / name).touch()
    with pytest.raises(InputError, match="linked holds more than"):
        find()


def test_a_folder_past_the_limit_is_refused(find, monkeypatch):
    monkeypatch.setattr(script_files, "MOST_FILES", 2)
    with pytest.raises(InputError, match="more than the limit of 2 files"):
        find()
