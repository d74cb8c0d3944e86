import dataclasses
import os
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from multi_gpu_bench.train import cli
from multi_gpu_bench.train.cli import _set_environment, main
from multi_gpu_bench.train.launcher import ssh_command, worker_settings
from multi_gpu_bench.train.settings import Settings, parse

TWO = "--workers=127.0.0.1:1,127.0.0.1:2"


def test_defaults():
    expected = {
        "model": "resnet56",
        "batch_size": 128,
        "buffer_size": 50000,
        "display_every": 20,
        "epochs": 1,
        "num_gpus": 1,
        "train_mode": "fit",
        "distribution_strategy": "OneDevice",
        "w_index": 0,
        "setup_cluster": True,
    }
    assert expected.items() <= parse([]).as_json().items()


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("-num_gpus 2", "num_gpus", 2),
        ("--num_gpus=2", "distribution_strategy", "Mirrored"),
        ("--num_gpus=2 --distribution_strategy=OneDevice", "distribution_strategy", "Mirrored"),
        (TWO, "distribution_strategy", "MultiWorker"),
        ("--nosetup_cluster", "setup_cluster", False),
        ("--setup_cluster=False", "setup_cluster", False),
        ("--train_mode LOOP", "train_mode", "loop"),
        ("--verbose --epochs 2", "verbose", 1),
        ("-verbose 2", "verbose", 2),
        ("--noverbose", "verbose", 0),
        ("--steps 5", "epochs", None),
        ("--steps 5 --epochs 1", "epochs", 1),
    ],
)
def test_spellings(flags, name, value):
    assert getattr(parse(flags.split()), name) == value


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num_gpu 2", "Did you mean: num_gpus"),
        ("--batch_size=0", "batch_size"),
        ("--model=vgg", "resnet56|mnist_cnn|gru"),
        ("--setup_cluster false", "Unexpected argument 'false'"),
        ("--distribution_strategy=MultiWorker", "needs --workers"),
        (f"{TWO} --distribution_strategy=Mirrored", "not Mirrored"),
        (f"{TWO} --w_index=2", "--workers lists 2"),
        (f"{TWO} --w_index=1 --w_type=chief", "needs --w_index=0"),
        ("--workers=a:1,a:1", "twice"),
        ("--workers=a:1,-oX:2", "'-oX:2' is not host:port"),
        ("--workers=a", "'a' is not host:port"),
        ("--timeout=nan", "not 'nan'"),
        ("--synthetic --data_dir=.", "not both"),
        ("--json=.", "is a folder"),
    ],
)
def test_bad_flags_are_named(flags, message, capsys):
    assert main(flags.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--help", "--helpfull", "-h"])
def test_help_lists_every_flag(flag, capsys):
    with pytest.raises(SystemExit) as ended:
        main([flag])
    assert ended.value.code == 0
    text = capsys.readouterr().out.replace("[no]", "")
    assert [f.name for f in dataclasses.fields(Settings) if f"--{f.name}:" not in text] == []


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.text(" '\"$`;&|*\\\n=-aé", min_size=1))
def test_a_remote_worker_gets_all_flags_as_text(name):
    chief = parse(["--workers=127.0.0.1:1,me@127.0.0.1:2", "--steps=3", f"--log_dir={name}"])
    worker = worker_settings(chief, 1)
    remote = shlex.split(ssh_command(chief, chief.workers[1], worker.as_flags())[-1])
    received = parse(remote[remote.index("-m") + 2 :])
    assert received == dataclasses.replace(chief, w_index=1, setup_cluster=False, first_gpu=1)
    assert received.log_dir == Path.cwd() / name


def test_workers_on_one_host_share_no_gpu():
    chief = parse(["--workers=localhost:1,127.0.0.1:2,127.0.0.1:3", "--num_gpus=2"])
    assert [worker_settings(chief, index).first_gpu for index in range(3)] == [0, 2, 4]


@pytest.mark.parametrize(
    ("tasks", "switch", "flags", "strategy", "passed_on"),
    [
        ("2", "", "--num_gpus=2", "Mirrored", ""),
        ("2", "1", "--num_gpus=2", "MultiWorker", "1"),
        ("2", "", "--distribution_strategy=MultiWorker", "MultiWorker", "1"),
        ("2", "1", "--distribution_strategy=Mirrored", "Mirrored", "0"),
        ("2", "0", "", "OneDevice", "0"),
        ("1", "1", "", "OneDevice", "0"),
    ],
)
def test_strategy_under_srun(monkeypatch, tasks, switch, flags, strategy, passed_on):
    monkeypatch.setattr(os, "environ", {"SLURM_STEP_NUM_TASKS": tasks, "MULTI_GPU_SLURM": switch})
    chosen = parse(flags.split())
    _set_environment(chosen)
    assert chosen.distribution_strategy == strategy
    assert os.environ["MULTI_GPU_SLURM"] == passed_on


def test_windows_is_told_that_it_cannot_start_workers(monkeypatch, capsys):
    monkeypatch.setattr(cli, "sys", SimpleNamespace(platform="win32", stderr=sys.stderr))
    assert cli.main(["--workers=localhost:1,localhost:2"]) == 1
    assert "Use WSL2" in capsys.readouterr().err
