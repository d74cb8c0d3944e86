import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import uuid
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from gpu_matrix.environments.backends.base import run_jobs, watched
from gpu_matrix.errors import HostError
from tests.gpu_matrix.sandbox.conftest import PYTHON, only

LARGE = b"r" * 2_000_000
EVERY_WRITE = """
    import mmap, os, shutil, sqlite3, subprocess, tarfile
    from pathlib import Path
    os.chdir("data")
    with open("appended", "ab") as file:
        file.write(b"!")
    assert Path("appended").read_bytes() == b"r" * 2_000_000 + b"!"
    subprocess.run("echo started > by_a_child", shell=True, check=True)
    assert Path("by_a_child").read_text() == "started\\n"
    with open("mapped", "r+b") as file:
        mmap.mmap(file.fileno(), 0)[:1] = b"m"
    assert Path("mapped").read_bytes()[:2] == b"mr"
    Path("resolved").resolve().write_text("new")
    assert Path("resolved").read_text() == "new"
    os.truncate("truncated", 1)
    os.chmod("mode", 0o600)
    os.utime("times", (1, 1))
    found = os.stat("truncated").st_size, os.stat("mode").st_mode & 0o777, os.stat("times").st_mtime
    assert found == (1, 0o600, 1)
    os.replace("renamed", "removed")
    os.unlink("removed")
    os.rename("logs", "old logs")
    assert os.listdir("old logs") == ["a"] and not os.path.exists("logs")
    shutil.rmtree("old logs")
    os.mkdir("logs")
    assert os.listdir("logs") == []
    for name in ("soft", "hard", "linked/inner"):
        Path(name).write_text("new")
        assert Path(name).read_text() == "new"
    with sqlite3.connect("runs.db") as runs:
        runs.execute("delete from runs")
    assert sqlite3.connect("runs.db").execute("select count(*) from runs").fetchone() == (0,)
    tarfile.open("all.tar").extractall()
    os.symlink("/etc/passwd", "own link")
    assert os.readlink("own link") == "/etc/passwd"
"""


def fill(sandbox, link=os.link):
    names = "appended by_a_child mapped resolved truncated mode times renamed removed logs/a packed"
    sandbox.write({f"data/{name}": LARGE for name in names.split()})
    sandbox.write({f"../../elsewhere/{name}": LARGE for name in ("soft", "hard", "folder/inner")})
    data, elsewhere = sandbox.project / "data", sandbox.user / "elsewhere"
    (data / "soft").symlink_to(elsewhere / "soft")
    (data / "linked").symlink_to("../../../elsewhere/folder")
    link(elsewhere / "hard", data / "hard")
    with closing(sqlite3.connect(data / "runs.db")) as runs, runs:
        runs.execute("create table runs as select ? as notes", (LARGE,))
    with tarfile.open(data / "all.tar", "w") as archive:
        archive.add(data / "packed", "packed")


def test_a_script_changes_its_own_files_in_every_way_and_the_originals_stay(sandbox):
    fill(sandbox)
    sandbox.run(EVERY_WRITE)


@only("namespaces")
@pytest.mark.skipif(os.getuid() != 0, reason="needs root")
def test_so_it_does_as_root_without_the_right_to_mount(sandbox):
    fill(sandbox)
    os.chown(sandbox.project / "data/appended", 1234, 1234)
    sandbox.start_through(f'#!/bin/sh\nexec setpriv --bounding-set -sys_admin {PYTHON} "$@"\n')
    sandbox.run(EVERY_WRITE)


def test_and_in_a_mount_inside_its_project(sandbox):
    data = sandbox.project / "data"
    data.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "none", data], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    try:
        fill(sandbox, link=shutil.copy)
        sandbox.write({"beside": LARGE})
        sandbox.run(EVERY_WRITE + "    assert open('../beside', 'a').write('!')")
    finally:
        subprocess.run(["umount", data], check=True)


def test_its_home_temporary_files_and_named_paths_take_writes_that_do_not_last(sandbox):
    sandbox.write({"../.cache/tool/deep/file": b"mine", "../../given/rows": LARGE})
    name = uuid.uuid4().hex
    source = f"""
        import multiprocessing, os, sys, tempfile
        from pathlib import Path
        deep = Path.home() / "/".join([".cache", "tool", "deep"])
        deep.mkdir(parents=True, exist_ok=True)
        temporary, shared = Path(tempfile.gettempdir(), "{name}"), Path("/dev/shm/{name}")
        for file in (deep / "file", temporary, shared, Path(sys.argv[1], "rows")):
            file.write_text("new")
            assert file.read_text() == "new"
        os.replace(temporary, "moved")
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map(abs, [-1]) == [1]
        print("to the log", file=open("/dev/stdout", "w"))
        print(os.getcwd(), __file__)
    """
    output = sandbox.run(source, sandbox.user / "given")
    assert output == f"to the log\n{sandbox.project} {sandbox.project}/train.py\n"
    assert not Path("/dev/shm", name).exists()


@only("namespaces", "landlock")
def test_a_write_by_an_absolute_path_is_private_or_refused_by_name(sandbox):
    sandbox.write({"../../other/file": b"mine"})
    shared = Path("/dev/shm", uuid.uuid4().hex)
    shared.write_text("mine")
    source = """
        import os, subprocess
        for file in bytes.fromhex(os.environ["FILES"]).decode().split(":"):
            def through_a_descriptor():
                os.fchmod(os.open(file, os.O_RDONLY), 0o600)
            for change in (
                through_a_descriptor, lambda: os.chmod(file, 0o700), lambda: os.utime(file),
                lambda: os.chown(file, -1, -1), lambda: os.truncate(file, 0),
                lambda: os.setxattr(file, "user.a", b"b"), lambda: os.link(file, "link"),
                lambda: os.open(file, os.O_TRUNC), lambda: open(file, "a").write("!"),
                lambda: os.mkdir(file + "2"), lambda: os.rename(file, file + "3"),
                lambda: subprocess.run(["rm", "-rf", file]),
            ):
                try:
                    change()
                except OSError:
                    pass
        open(file, "w")
    """
    environment = Path(sys.prefix, "pyvenv.cfg")
    files = [shared, sandbox.user / "other/file"]
    before = shared.stat().st_ctime_ns, environment.stat().st_ctime_ns
    try:
        fails = sandbox.kind == "landlock"
        output = sandbox.run(source, fails=fails, FILES=":".join(map(str, files)).encode().hex())
        sandbox.run("import os, sys; os.utime(os.path.join(sys.prefix, 'pyvenv.cfg'))", fails=fails)
        assert (shared.stat().st_ctime_ns, environment.stat().st_ctime_ns) == before
    finally:
        shared.unlink()
    assert (f"\nThe script may not change {files[-1]}," in output) == fails


def test_data_that_is_only_read_takes_no_room(sandbox):
    sandbox.write({f"images/{number}.jpg": b"x" * 5000 for number in range(2000)})
    with (sandbox.project / "large").open("wb") as file:
        file.truncate(2**33)
    source = """
        import os, pathlib, time
        assert sum(len(f.read_bytes()) for f in pathlib.Path().rglob("*.jpg")) == 10_000_000
        assert pathlib.Path("large").resolve().open("rb").read(1) == b"\\0"
        print("read")
        time.sleep(100)
    """
    job = sandbox.job(source)
    before = disk_use(sandbox.host.scratch)
    with watched(sandbox.host.backend, [job]) as look:
        while "read\n" not in sandbox.log.read_text():
            assert look() is None, sandbox.log.read_text()
        assert disk_use(sandbox.host.scratch) - before < 4 * 2**20


def disk_use(folder):
    # The view also has a link for each folder beside the project, and other tests make many.
    counted = (each for each in folder.rglob("*") if not (each.is_symlink() and each.is_dir()))
    return sum(each.lstat().st_blocks * 512 for each in counted)


def test_two_jobs_share_their_work_folder_and_no_other_file(sandbox):
    sandbox.write({"state": b"mine"})
    source = """
        import os
        side = os.environ["SIDE"]
        open("state", "w").write(side)
        fifo = os.path.join(os.environ["WORK"], "fifo")
        assert open(fifo, "w").write("hello") if side == "a" else open(fifo).read() == "hello"
        assert open("state").read() == side
    """
    work = "/output" if sandbox.kind == "docker" else str(sandbox.host.scratch / "work")
    first, second = (sandbox.job(source, SIDE=side, WORK=work) for side in "ab")
    os.mkfifo(first.work_dir / "fifo")
    with watched(sandbox.host.backend, [first]):
        assert run_jobs(sandbox.host.backend, [second]).status == "passed", sandbox.log.read_text()


@pytest.mark.parametrize("ending", ["", "import time; time.sleep(100)"])
def test_a_background_process_ends_with_the_job(sandbox, ending):
    mark = f"1000.{uuid.uuid4().int % 10**9}"
    source = f"""
        import subprocess
        subprocess.run("setsid sleep {mark} &", shell=True)
        print("started")
        {ending}
    """
    with watched(sandbox.host.backend, [sandbox.job(source)]) as look:
        while not (look() or (ending and "started" in sandbox.log.read_text())):
            pass
    assert sandbox.log.read_text() == "started\n"
    commands = (each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"]))
    assert not [command for command in commands if mark in command]


@only("landlock")
@pytest.mark.parametrize(
    ("calls", "reason"),
    [
        (("unshare", "landlock_create_ruleset"), "neither namespaces .* nor Landlock"),
        (("seccomp",), "no seccomp filter"),
    ],
)
def test_without_a_way_to_confine_it_the_script_is_not_started(sandbox, calls, reason):
    sandbox.forbid(*calls)
    with pytest.raises(HostError, match=reason):
        sandbox.run("print('it ran')")
    assert "it ran" not in sandbox.log.read_text()


def test_a_script_that_starts_deep_in_a_repository_finds_its_files(sandbox):
    sandbox.write({".git/HEAD": b"", "a/beside": b"1", "a/b/rows": b"2"})
    sandbox.project /= "a/b"
    assert "found 12" in sandbox.run(
        "print('found', open('../beside').read() + open('rows').read())"
    )
