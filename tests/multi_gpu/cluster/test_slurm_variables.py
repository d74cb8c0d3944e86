"""Slurm's variables, faked in the forms that Slurm 22.05 gives them."""

import contextlib
import fcntl
import os
import socket
import subprocess
import termios

import pytest
import tensorflow as tf

import multi_gpu
from multi_gpu import devices
from multi_gpu.cluster import ClusterError, membership, slurm
from multi_gpu.cluster.config import SlurmTask, require_free_port

TWO_TASKS = {
    "MULTI_GPU_SLURM": 1,
    "SLURM_JOB_ID": 7,
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 2,
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_STEP_TASKS_PER_NODE": 2,
    "SLURM_PROCID": 1,
    "SLURM_NODEID": 0,
    "SLURM_LOCALID": 1,
}


@pytest.fixture
def step(monkeypatch):
    """Makes this the second of two tasks, on a node without nvidia-smi, and reads the step."""
    slurm._say_once.cache_clear()

    def read(**changes):
        variables = {k: str(v) for k, v in (TWO_TASKS | changes).items() if v is not None}
        monkeypatch.setattr(os, "environ", variables | {"PATH": ""})
        return slurm.read_step()

    return read


@pytest.mark.parametrize("process_ids", [(0, 1, 2, 3, 4), (0, 3, 1, 4, 2)], ids=["block", "cyclic"])
def test_each_task_gets_an_address_on_its_own_node(step, process_ids):
    places = [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0)]
    for rank, (node, local) in enumerate(places):
        config = step(
            SLURM_STEP_NUM_TASKS=5,
            SLURM_STEP_NODELIST="n[9-10],big[007]",
            SLURM_STEP_TASKS_PER_NODE="2(x2),1",
            SLURM_PROCID=process_ids[rank],
            SLURM_NODEID=node,
            SLURM_LOCALID=local,
            MULTI_GPU_SLURM_PORT=70,
        )
        assert config.jobs == {"worker": ["n9:70", "n9:71", "n10:70", "n10:71", "big007:70"]}
        assert (config.rank, config.slurm) == (rank, SlurmTask("7.0", local, (2, 2, 1)[node]))
        assert "CUDA_VISIBLE_DEVICES" not in os.environ


@pytest.mark.parametrize(
    "changes",
    [
        {"SLURM_STEP_NUM_TASKS": None, "SLURM_NTASKS": 2},  # sbatch and salloc
        {"SLURM_STEP_NUM_TASKS": 1, "SLURM_NTASKS": 2},
        {"MULTI_GPU_SLURM": 0, "SLURM_NODEID": "odd"},
        {"TF_CONFIG": '{"cluster": {"worker": ["a:1"]}}'},
    ],
)
def test_one_process_stays_alone(step, changes, caplog):
    assert step(**changes) is None
    assert multi_gpu.is_chief()
    assert multi_gpu.current_cluster() is None
    assert caplog.text == ""


def test_tasks_train_alone_by_default_and_say_so_once(step, caplog):
    assert step(MULTI_GPU_SLURM=None, SLURM_NODEID="odd") is None
    assert multi_gpu.is_chief()
    assert multi_gpu.current_cluster() is None
    (message,) = caplog.messages
    assert "2 tasks of this Slurm step trains alone. Set MULTI_GPU_SLURM=1" in message


@pytest.mark.parametrize(
    ("name", "number", "local", "rank"), [("n2", 0, 0, 1), ("n2", 0, 1, 2), ("n1", 1, 0, 0)]
)
def test_a_heterogeneous_job_knows_its_nodes_by_name(step, name, number, local, rank):
    """These are the variables of `srun -n2 -w n2 : -n1 -w n1`."""
    config = step(
        SLURM_STEP_NUM_TASKS=3,
        SLURM_STEP_NODELIST="n[1-2]",
        SLURM_STEP_TASKS_PER_NODE="1,2",
        SLURMD_NODENAME=name,
        SLURM_NODEID=number,
        SLURM_LOCALID=local,
        MULTI_GPU_SLURM_PORT=70,
    )
    assert (config.jobs, config.rank) == ({"worker": ["n1:70", "n2:70", "n2:71"]}, rank)


def test_tf_config_wins(step):
    step(TF_CONFIG='{"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker"}}')
    assert multi_gpu.is_chief()


def test_the_cluster_is_announced_once(step, caplog):
    step()
    assert [multi_gpu.is_chief(), multi_gpu.is_chief()] == [False, False]
    (message,) = caplog.messages
    assert "2 tasks of Slurm step 7.0" in message


@pytest.mark.parametrize(
    ("rank", "streams", "alone"),
    [(0, "terminal", True), (1, "null", True), (0, "pipe", False), (1, "pipe", False)],
)
def test_an_srun_inside_an_interactive_step_is_not_interactive(step, rank, streams, alone):
    with contextlib.ExitStack() as stack:
        terminal = [stack.enter_context(os.fdopen(end)) for end in os.openpty()][1]
        end = {"terminal": terminal, "null": subprocess.DEVNULL, "pipe": subprocess.PIPE}[streams]
        task = subprocess.Popen(
            ["sleep", "60"],
            stdin=end,
            stdout=end,
            stderr=end,
            start_new_session=True,
            preexec_fn=(lambda: fcntl.ioctl(0, termios.TIOCSCTTY)) if end is terminal else None,
        )
        stack.enter_context(task)
        stack.callback(task.kill)
        config = step(SLURM_PTY_PORT=1, SLURM_TASK_PID=task.pid, SLURM_PROCID=rank)
    assert (config is None) == alone


@pytest.mark.parametrize("tasks", [2, 40])
def test_neighbouring_jobs_and_steps_share_no_port(step, tasks):
    size = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_TASKS_PER_NODE": tasks}
    ports = [
        worker.port
        for job in range(990, 1010)
        for number in range(3)
        for worker in step(SLURM_JOB_ID=job, SLURM_STEP_ID=number, **size).workers
    ]
    assert len(set(ports)) == 60 * tasks
    assert 1024 < min(ports) < max(ports) < 32768


def test_a_port_in_use_names_the_variable(step):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = step(MULTI_GPU_SLURM_PORT=taken.getsockname()[1] - 1)
        with pytest.raises(ClusterError, match=r"in use.* with MULTI_GPU_SLURM_PORT"):
            require_free_port(config.me, under_slurm=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"SLURM_STEP_NODELIST": None}, "SLURM_STEP_NODELIST is not set"),
        ({"SLURM_STEP_NODELIST": "n[1-"}, "SLURM_STEP_NODELIST=n.1- cannot be read"),
        ({"SLURM_STEP_NODELIST": "a,b"}, "NODELIST=a,b and SLURM_STEP_TASKS_PER_NODE=2 do not"),
        ({"SLURM_STEP_NODELIST": "a,a", "SLURM_STEP_TASKS_PER_NODE": "1,1"}, "do not agree"),
        ({"SLURM_STEP_NUM_TASKS": 3}, "do not agree"),
        ({"SLURM_PROCID": -1}, "SLURM_PROCID=-1 cannot be read"),
        ({"SLURM_LOCALID": 2}, "SLURM_LOCALID is 2, and should be below 2"),
        ({"SLURMD_NODENAME": "n7"}, "SLURMD_NODENAME=n7 is not in SLURM_STEP_NODELIST"),
        ({"MULTI_GPU_SLURM": "no"}, "must be 0 or 1, not 'no'"),
        ({"MULTI_GPU_SLURM_PORT": 65535}, "from 1 to 65534, not '65535'"),
    ],
)
def test_odd_variables_are_named(step, changes, message):
    with pytest.raises(ClusterError, match=message):
        step(**changes)


def test_what_comes_too_late_is_named(step, monkeypatch):
    tf.ones(1)
    config = step()
    with pytest.raises(ClusterError, match="Set MULTI_GPU_SLURM and import multi_gpu before"):
        multi_gpu.current_cluster()
    monkeypatch.setattr(membership, "_prepared", config)
    step(TF_CONFIG="{}")
    with pytest.raises(ClusterError, match="TF_CONFIG or MULTI_GPU_SLURM was set too late"):
        multi_gpu.is_chief()


@pytest.mark.parametrize(
    ("variables", "seen", "chosen", "expected"),
    [
        ({"SLURM_GPUS_ON_NODE": 4, "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, "abcd", "abcd", "cd"),
        ({"SLURM_GPUS_ON_NODE": 4, "CUDA_VISIBLE_DEVICES": "0,1"}, "ab", "ab", "ab"),
        ({"SLURM_GPUS_ON_NODE": 1, "CUDA_VISIBLE_DEVICES": "0"}, "a", "a", "a"),
        ({}, "abc", "abc", "b"),
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, "ab", "ab", "ab"),
        ({}, "abcd", "a", "a"),
        ({}, "", "", ""),
    ],
    ids=["shared", "per task", "one card", "unmanaged", "user's", "script's", "none"],
)
def test_gpus_of_the_second_task(step, monkeypatch, variables, seen, chosen, expected):
    visible = [list(chosen)]
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: list(seen))
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: visible[-1])
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda gpus, _: visible.append(gpus))
    monkeypatch.setattr(devices, "available_devices", lambda: visible[-1])
    monkeypatch.setattr(devices, "_simulated", False)
    monkeypatch.setattr(devices, "_division_note", "")
    slurm.divide_gpus(step(**variables).slurm)
    assert visible[-1] == list(expected)
    if expected != chosen:
        with pytest.raises(multi_gpu.DeviceError, match="divided among its 2 Slurm tasks"):
            devices.select_devices(len(seen))
