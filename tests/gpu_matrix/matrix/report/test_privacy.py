import pytest

from gpu_matrix.environments.status import Status
from gpu_matrix.matrix.report import history
from gpu_matrix.matrix.report.privacy import without_host
from tests.gpu_matrix.matrix.report.samples import results, summary


@pytest.mark.parametrize(
    ("private", "public"),
    [
        ('File "/home/secret/my project/train.py", line 3', 'File ".../train.py", line 3'),
        ("see /home/secret.", "see ...."),
        ("--matrix=~/secret/matrix.yaml --only a", "--matrix=.../matrix.yaml --only a"),
        ("lookup on 192.0.2.7:53: no host", "lookup on [address]: no host"),
        ("at tcp://secret.example:2376 failed", "at [address] failed"),
        ("Pool(host='secret', port=1)", "Pool(host='[address]', port=1)"),
        ("dial [2001:db8::1]:443", "dial [address]:443"),
    ],
)
def test_paths_and_addresses_are_left_out(private, public):
    assert without_host(private) == public


@pytest.mark.parametrize(
    "line",
    [
        "update of dense/kernel",
        "on /device:GPU:0",
        "10/10 - 3s/epoch",
        "nvidia-cudnn==9.1.0.70",
        "*/bias",
    ],
)
def test_other_text_stays(line):
    assert without_host(line) == line


def test_nothing_on_a_published_site_names_the_machine(tmp_path):
    cells = results(["2.22"], (0, 1), history={}, reproduce="run --matrix /home/secret/m.yaml")
    cells[1].status, cells[1].reason = Status.BUILD_FAILED, "no wheel (see /home/secret/a.log)"
    cells[0].notes = ["It stops with FileNotFoundError: /home/secret/best.keras"]
    reason = "python cannot be pulled (lookup secret on 192.0.2.7:53); run /home/secret/build.sh"
    run = summary(cells, backend_reason=reason, command="run --data /home/secret/mnist")
    log = tmp_path / cells[0].logs["benchmark"]
    log.parent.mkdir()
    log.write_text("rootdir: /home/secret/code\n1 passed")

    folder = history.publish(run, tmp_path, tmp_path / "site")
    published = [path.read_text() for path in (tmp_path / "site").rglob("*") if path.is_file()]
    assert not [text for text in published if "secret" in text or "192.0.2.7" in text]
    assert "python cannot be pulled" in (folder / "report.html").read_text()
    assert "1 passed" in (folder / cells[0].logs["benchmark"]).read_text()
