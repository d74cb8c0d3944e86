import pytest

from gpu_matrix.errors import MatrixFileError

ROWS = 'tensorflow: "2.22"\ngpus: 1\n'


@pytest.mark.parametrize("args", ["--epochs 3 --name 'a b'", "[--epochs, 3, --name, a b]"])
def test_a_script_takes_its_arguments_as_a_line_or_a_list(load, tmp_path, args):
    (cell,) = load(f"{ROWS}workloads:\n- script: src/train.py\n  args: {args}").all_cells
    assert (cell.id, cell.workload.script) == ("tf2.22-gpu1-train", tmp_path / "src/train.py")
    assert cell.workload.arguments == ("--epochs", "3", "--name", "a b")
    assert (cell.workload.metric, cell.workload.goal) == ("loss", "min")
    assert not cell.settings.written_epochs


def test_a_floor_is_about_accuracy_and_written_epochs_bind(load):
    (cell,) = load(f"{ROWS}floor: 0.9\nepochs: 3\nworkloads: [{{script: a.py}}]").all_cells
    assert (cell.workload.metric, cell.settings.floor) == ("accuracy", 0.9)
    assert cell.settings.written_epochs


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{script: a.py, file: a.py}", "`file` or `script`, not both"),
        ("{file: a.py, args: [-v]}", "`args` are for a `script`"),
        ("{script: a.py, batch_size: 8}", "`batch_size` cannot be set for a `script`"),
        ("{script: a.py, arguments: -v}", "Did you mean 'args'"),
        ('{script: a.py, args: "it\'s"}', "args: No closing quotation"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(load, entry, message):
    with pytest.raises(MatrixFileError, match=message):
        load(f"{ROWS}workloads: [{entry}]")
