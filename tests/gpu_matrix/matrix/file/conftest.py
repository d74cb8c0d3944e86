import pytest

from gpu_matrix.matrix.file import load_matrix


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "matrix.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_matrix(path)

    return load
