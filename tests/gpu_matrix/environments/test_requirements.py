"""Files as people have them, and the lines in them that cannot be honoured."""

import codecs
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_matrix.environments import requirements
from gpu_matrix.errors import InputError

PLAIN = "tensorflow==2.18.0\nkeras==3.8.0\n"
ENCODED = {
    "CRLF": PLAIN.replace("\n", "\r\n").encode(),
    "BOM": codecs.BOM_UTF8 + PLAIN.encode(),
    "UTF-16": PLAIN.replace("\n", "\r\n").encode("utf-16"),  # PowerShell's `>` writes this.
    "cp1252": f"# vérifié\n{PLAIN}".encode("cp1252"),
}


@pytest.mark.parametrize("content", ENCODED.values(), ids=ENCODED)
def test_any_encoding_is_read_also_in_an_included_file(user, content):
    Path("more").mkdir()
    Path("more/pins.txt").write_bytes(content)
    (user.folder / "pins.txt").write_bytes(content)
    Path("more/base.txt").write_bytes("-r pins.txt\r\n-r base.txt".encode("utf-16"))
    for given_text in ("more/pins.txt", "more/base.txt", f"-r {user.url}/pins.txt"):
        assert [line.text for line in requirements.read("--old", given_text)] == PLAIN.split()


@pytest.mark.parametrize(
    "content",
    [
        "# pinned\n\nTensorFlow == 2.18.0  # why\n  Keras==\\\n3.8.0",
        "tensorflow[and-cuda]==2.18.0\nkeras==3.8.0\nnvidia-cudnn-cu12==9.3.0.75\ntriton==3.1.0",
        "tensorflow-cpu==2.18.0\nkeras==3.8.0\nkeras-multi-gpu==0.2.0\npywin32==308",
        "tensorflow_intel==2.18.0\nkeras==3.8.0\n--prefer-binary\n--use-feature=fast-deps",
        f'{PLAIN}keras==2.15.0; python_version < "3.9"\n./a.whl ; sys_platform == "win32"',
        "tensorflow==2.18.0\nkeras==${KERAS_VERSION}",
    ],
)
def test_a_file_as_people_have_it_gives_the_environment_of_a_clean_one(user, content, monkeypatch):
    monkeypatch.setenv("KERAS_VERSION", "3.8.0")
    assert user.sides(content).old.is_same_as(user.sides(PLAIN).old)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("keras=3.8.0", r"Did you mean keras==3\.8\.0\?"),
        ("keras==9", "no version of keras==9"),
        ("absent", "absent was not found"),
        ("-r absent.txt", r"cannot read absent\.txt"),
        ("--upgrade", r"\(--upgrade\)"),
        ("-f absent", "no such folder"),
        ("-e mylib", "no such file or folder"),  # The index has a package of this name.
        ("./absent-1-py3-none-any.whl", "no such file or folder"),
        ("keras @ file:///croot/keras_1769/build", "pip list --format=freeze"),
        ("keras==3.9.0 --hash=sha256:" + "0" * 64, "(?i)do not match the hashes"),
        ("a @ http://ci:${NOT_SET}@localhost/a.whl", "NOT_SET is not set"),
        ("tensorflow==2.11.1", r"goes back to TensorFlow 2\.12"),
        ("keras-nightly\nkeras", "install the same modules"),
        ("numpy\n--require-hashes", "has no hash"),
    ],
)
def test_a_line_that_cannot_be_honoured_is_named(user, line, message):
    Path("inner.txt").write_text(f"# first\n{line}")
    with pytest.raises(InputError, match=message) as caught:
        user.sides(new="-r inner.txt\nmylib" if "hashes" not in line else "-r inner.txt")
    assert "inner.txt, line 2" in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# pip freeze failed", "names no requirement"),
        (b"#" * (requirements.MAX_BYTES + 1), "larger than the limit"),
    ],
    ids=["empty", "too large"],
)
def test_a_file_without_a_use_is_refused(user, content, message):
    with pytest.raises(InputError, match=message):
        user.sides(content)


def test_a_file_from_a_url_is_read_to_its_end_or_refused(user):
    (user.folder / "long.txt").write_text("#" * 2**20 + "\nkeras")
    assert [line.text for line in requirements.read("--old", f"-r {user.url}/long.txt")] == [
        "keras"
    ]
    (user.folder / "long.txt").write_text("#" * (requirements.MAX_BYTES + 1))
    with pytest.raises(InputError, match="larger than the limit"):
        requirements.read("--old", f"-r {user.url}/long.txt")


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.text("keras=<>.3[]@;-r #\\'\"~:", max_size=20))
def test_any_text_is_read_or_refused(text):
    try:
        assert requirements.read("--new", text)
    except InputError as error:
        assert "--new" in str(error)
