import pytest

from gpu_matrix.errors import MatrixFileError

ROWS = 'gpus: 1\ntensorflow: ["2.18", "2.22", {version: "2.22", python: "3.13"}]\n'


def rows(matrix, profile="full"):
    return [cell.environment.id for cell in matrix.cells(profile)]


@pytest.mark.parametrize("typed", ['"3.13"', "3.13", "3.13.x", "py3.13", "Python 3.13", "cp313"])
def test_a_row_names_its_python(load, typed):
    (cell,) = load(f"gpus: 2\ntensorflow: {{version: 2.20, keras: 3.13, python: {typed}}}").cells()
    assert (cell.id, cell.environment.python) == ("tf2.20-keras3.13.2-py3.13-gpu2", "3.13")


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("", "tf2.18 tf2.22 tf2.22-py3.13"),
        ("python: 3.12", "tf2.18-py3.12 tf2.22-py3.12 tf2.22-py3.13"),
        ("exclude: {python: 3.13}", "tf2.18 tf2.22"),
        ("profiles: {full: {python: default, tensorflow: newest}}", "tf2.22"),
        (
            "exclude: {tensorflow: all}\ninclude: {tensorflow: 2.21, python: [3.12, 3.13]}",
            "tf2.21-py3.12 tf2.21-py3.13",
        ),
    ],
)
def test_python_in_the_other_sections(load, more, expected):
    assert rows(load(ROWS + more)) == expected.split()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("python: 3.13", "TensorFlow 2.18 has no wheels for Python 3.13.* or TensorFlow 2.20 or"),
        ("include: {tensorflow: {version: 2.15, python: 3.12}}", "Use Python 3.11, or .* 2.16"),
        ("include: {python: 3.13}", "TensorFlow 2.18 has no wheels"),
        ("python: 3.10", "'3.10' is not a supported Python. Choose from: 3.11"),
        ("python: 3.12.4", 'patch release .* Write "3.12"'),
        ("exclude: {python: 3.12}", "no cell has python: 3.12"),
    ],
)
def test_a_python_that_does_not_fit_is_named_with_its_line(load, more, message):
    with pytest.raises(MatrixFileError, match=rf"matrix\.yaml:3: .*{message}"):
        load(ROWS + more)
