import json
import re
import signal
from pathlib import Path

import pytest

from ..datasets.test_cifar10 import write_cifar
from .command import SMALL, Run, train, workers_flag

slow = pytest.mark.slow
VERSION_1 = Path(__file__).parent / "fixtures" / "result-v1.json"


def test_output(reference):
    result, output = reference
    assert "Step\tImg/sec\ttotal_loss\taccuracy(%)\n" in output
    assert re.findall(r"^(\d+)\t", output, re.MULTILINE) == ["4", "8", "9"]
    assert f"\t{result['loss']:.4f}\t{100 * result['accuracy']:.2f}\n" in output
    assert "synthetic and simulated" in output
    assert output.endswith(f"total images/sec: {result['throughput']:.2f}\n")


def test_each_image_counts_once_and_warm_up_not_at_all(reference):
    result, _ = reference
    assert (result["steps"], result["warmup_steps"]) == (9, 2)
    assert result["timed_images"] == 3 * 19 - 8 - 3
    assert result["throughput"] == result["timed_images"] / result["timed_seconds"]


def test_the_json_file_keeps_its_released_keys(reference):
    released, result = json.loads(VERSION_1.read_text()), reference[0]
    assert result["schema"] == released["schema"]
    assert released.keys() <= result.keys()
    assert released["settings"].keys() <= result["settings"].keys()


def test_loop_on_two_workers_ends_on_the_weights_of_fit(tmp_path, reference):
    flags = (*SMALL, "--epochs=3", "--train_mode=loop", workers_flag(2))
    result, output = train(tmp_path, *flags, devices=2)
    for name in ("weights_sha256", "loss", "accuracy", "timed_images"):
        assert result[name] == reference[0][name]
    assert "[worker 1] Finished at step 9." in output


@slow
def test_resume_after_a_kill_in_another_mode_on_other_workers(tmp_path, reference):
    flags = (*SMALL, "--epochs=3", "--checkpoint_dir=state", "--log_dir=logs")
    with Run(tmp_path, *flags, "--checkpoint_every=1", devices=2) as run:
        run.wait_until(lambda: list(tmp_path.glob("state/*.npz")))
        run.process.send_signal(signal.SIGKILL)
    resumed, _ = train(tmp_path, *flags, "--train_mode=loop", workers_flag(2))
    assert resumed["resumed_from_step"] > 0
    again, output = train(tmp_path, *flags)
    assert "not measured" in output
    for name in ("weights_sha256", "loss", "steps"):
        assert resumed[name] == again[name] == reference[0][name]


@slow
def test_the_loop_resumes_after_an_epoch_and_within_one(tmp_path, reference):
    flags = (*SMALL, "--train_mode=loop", "--checkpoint_dir=state")
    runs = [train(tmp_path, *flags, f"--steps={steps}")[0] for steps in (6, 8, 9)]
    assert [run["resumed_from_step"] for run in runs] == [0, 6, 8]
    for name in ("weights_sha256", "loss", "accuracy"):
        assert runs[-1][name] == reference[0][name]


@slow
def test_the_gru_resumes_with_its_state(tmp_path):
    flags = ("--model=gru", "--batch_size=7", "--shards=4")
    unbroken, _ = train(tmp_path, *flags, "--steps=5", devices=4)
    train(tmp_path, *flags, "--steps=3", "--checkpoint_dir=state", workers_flag(2))
    resumed, _ = train(tmp_path, *flags, "--steps=5", "--checkpoint_dir=state", "--num_gpus=0")
    assert (resumed["resumed_from_step"], resumed["data"]) == (3, "MNIST subset")
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]


@slow
def test_resnet56_on_cifar_files(tmp_path):
    flags = (f"--data_dir={write_cifar(tmp_path)}", "--batch_size=10", "--variables_on=cpu")
    result, _ = train(tmp_path, *flags, devices=2)
    assert (result["data"], result["steps"], result["synthetic"]) == ("CIFAR-10", 2, False)
    assert result["test_accuracy"] in (0, 0.25, 0.5, 0.75, 1)


@slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data_dir=."], "Download cifar-10-python.tar.gz"),
        (["--num_gpus=3"], "--num_gpus is 3, but TensorFlow sees 1"),
        ([*SMALL, "--log_dir=output.txt/logs"], "--log_dir: cannot write"),
    ],
)
def test_what_is_missing_is_said_without_a_traceback(tmp_path, flags, message):
    with Run(tmp_path, *flags) as run:
        assert run.wait() == 1
    assert message in run.output
    assert "Traceback" not in run.output
