import re
from pathlib import Path

import pytest

from gpu_matrix.environments.releases import SERIES, resolve
from gpu_matrix.errors import SelectionError
from gpu_matrix.matrix.cells import Workload, select
from gpu_matrix.matrix.file import load_matrix

HERE = Path(__file__).resolve().parent
THREE = 'tensorflow: ["2.16", "2.20", "2.22"]\ngpus: [1, 4]\n'


def ids(cells):
    return " ".join(cell.id for cell in cells)


def test_the_least_file_gives_its_cells_and_a_baseline_for_each_version(load):
    selection = select(load('tensorflow: ["2.20", "2.22"]\ngpus: [1, 2, 4]'))
    assert ids(selection.cells) == (
        "tf2.20-gpu1 tf2.20-gpu2 tf2.20-gpu4 tf2.22-gpu1 tf2.22-gpu2 tf2.22-gpu4"
    )
    assert {cell.shards for cell in selection.cells} == {4}
    assert ids(selection.baselines) == "tf2.20-plain tf2.22-plain"
    assert {(cell.devices, cell.shards) for cell in selection.baselines} == {(1, None)}


def test_format_1_stays_readable():
    matrix = load_matrix(HERE / "format-1.yaml")
    assert ids(matrix.cells("full")) == (
        "tf2.15-gpu1 tf2.15-gpu2 tf2.20-gpu1 tf2.22-tfkeras-gpu1 tf2.22-tfkeras-gpu2 "
        "tf2.22-keras3.12.0-gpu4 tf2.22-gpu1 tf2.22-gpu2 tf2.20-gpu1-prices "
        "tf2.22-gpu1-prices tf2.22-gpu2-prices"
    )
    assert ids(matrix.cells("nightly")) == "tf2.22-gpu1 tf2.22-gpu2 tf2.22-gpu2-w2"
    mnist, *_, prices = matrix.cells("quick")
    assert vars(mnist.settings) == vars(mnist.settings) | {
        **{"epochs": 4, "batch_size": 64, "seed": 7, "threads": 3, "onednn": False},
        **{"floor": 0.9, "tolerance_plain": 0.01, "tolerance_versions": 0.03},
        **{"timeout_seconds": 600, "memory_bytes": 6 * 2**30, "tests": "fast"},
    }
    assert prices.workload == Workload(
        name="prices",
        file=HERE / "models/prices.py",
        folder=HERE,
        function="make",
        metric="mae",
        goal="min",
        requirements=("pandas==2.2.3",),
        data={"houses": HERE / "data/houses"},
    )
    assert (prices.shards, prices.settings.floor, prices.settings.train_rows) == (8, 4, 500)
    assert matrix.cells("full")[-1].settings.floor == 2.5


@pytest.mark.parametrize(
    ("row", "name", "pins"),
    [
        ("2.15", "tf2.15", "tensorflow==2.15.1 keras==2.15.0"),
        ("2.16", "tf2.16", "tensorflow==2.16.2 keras==3.3.3"),
        ("2.16.1", "tf2.16.1", "tensorflow==2.16.1 keras==3.3.3"),
        ("2.18", "tf2.18", "tensorflow==2.18.1 keras==3.8.0"),
        ("2.20", "tf2.20", "tensorflow==2.20.0 keras==3.11.3"),
        ("{version: 2.22, keras: 3.16}", "tf2.22", "tensorflow==2.22.0 keras==3.16.0"),
        ("{version: 2.18, keras: 3.10}", "tf2.18-keras3.10.0", "tensorflow==2.18.1 keras==3.10.0"),
        (
            "{version: 2.20, keras: TF_Keras}",
            "tf2.20-tfkeras",
            "tensorflow==2.20.0 keras==3.11.3 tf-keras==2.20.1",
        ),
        (
            "{version: 2.30.0, keras: 3.20.1}",
            "tf2.30.0-keras3.20.1",
            "tensorflow==2.30.0 keras==3.20.1",
        ),
    ],
)
def test_a_row_resolves_to_exact_pins(load, row, name, pins):
    environment = load(f"tensorflow: {row}\ngpus: 1").all_cells[0].environment
    assert (environment.id, " ".join(environment.requirements())) == (name, pins)


def test_quick_takes_the_oldest_and_newest_version_and_full_takes_all(load):
    matrix = load(THREE + "include: {tensorflow: 2.22, keras: tf-keras, gpus: 1}")
    assert ids(matrix.cells("quick")) == "tf2.16-gpu1 tf2.16-gpu4 tf2.22-gpu1 tf2.22-gpu4"
    assert len(matrix.cells("full")) == 7


def test_workers_multiply_devices_and_the_default_shards(load):
    cells = load("tensorflow: 2.22\ngpus: 2\nworkers: [1, 3]").all_cells
    assert [(cell.id, cell.devices, cell.shards) for cell in cells] == [
        ("tf2.22-gpu2", 2, 6),
        ("tf2.22-gpu2-w3", 6, 6),
    ]


def test_an_include_wins_over_an_exclude(load):
    matrix = load(THREE + "exclude: {gpus: 4}\ninclude: {tensorflow: 2.22, gpus: 4}")
    assert ids(matrix.all_cells) == "tf2.16-gpu1 tf2.20-gpu1 tf2.22-gpu1 tf2.22-gpu4"


def test_a_floor_for_accuracy_does_not_reach_another_metric(load):
    matrix = load(THREE + "floor: 0.9\nworkloads: [a.py, {module: pkg.b, metric: val_loss}]")
    first, *_, last = matrix.all_cells
    assert (first.id, first.settings.floor, first.workload.goal) == ("tf2.16-gpu1-a", 0.9, "max")
    assert (last.id, last.settings.floor, last.workload.goal) == ("tf2.22-gpu4-b", None, "min")


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        (["*gpu4"], "tf2.16-gpu4 tf2.22-gpu4"),
        (["TF2.22-GPU1", "tf2.16-gpu1"], "tf2.16-gpu1 tf2.22-gpu1"),
        (["tf2.22-gpu1,tf2.22-*"], "tf2.22-gpu1 tf2.22-gpu4"),
        (["tf2.20-*"], "tf2.20-gpu1 tf2.20-gpu4"),  # Not in the profile, but in the matrix.
    ],
)
def test_only_selects_by_glob_and_changes_nothing_else(load, only, expected):
    selection = select(load(THREE), "quick", only)
    assert ids(selection.cells) == expected
    assert {cell.shards for cell in selection.cells} == {4}
    assert {c.baseline_id for c in selection.cells} == {c.id for c in selection.baselines}


@pytest.mark.parametrize(
    ("profile", "only", "message"),
    [
        ("quick", ["tf2.22-gpu4", "tf2.22-gpu44"], "Did you mean 'tf2.22-gpu4'"),
        ("quick", ["2.22"], r"Did you mean '\*2.22\*'"),
        ("quick", [" "], "--only is empty"),
        ("", [], "no profile ''"),
        ("fast", [], "no profile 'fast'. Choose from: quick, full"),
    ],
)
def test_an_empty_selection_is_an_error(load, profile, only, message):
    with pytest.raises(SelectionError, match=message):
        select(load(THREE), profile, only)


def test_the_manual_agrees_with_the_code(load):
    manual = (HERE.parents[3] / "docs" / "reference" / "matrix-file.md").read_text()
    for example in re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL):
        assert load(example).cells()
    for name in SERIES:
        environment = resolve(name)
        assert f"| `{name}` | {environment.tensorflow} | {environment.keras} |" in manual
    matrix = load(THREE + "workloads: own.py")
    quick, full = (matrix.cells(profile)[0].settings for profile in ("quick", "full"))
    for key in ("epochs", "batch_size", "seed", "threads"):
        assert f"| `{key}` | {getattr(quick, key)} | {getattr(full, key)} |" in manual


def test_oldest_and_newest_go_by_keras_within_one_tensorflow(load):
    rows = '"2.22", {version: "2.22", keras: "3.14"}, {version: "2.22", keras: "3.13.2"}'
    selection = select(load(f"tensorflow: [{rows}]\ngpus: 1"))
    assert ids(selection.cells) == "tf2.22-keras3.13.2-gpu1 tf2.22-gpu1"
    assert selection.rows_left_out == ("tf2.22-keras3.14.1",)
