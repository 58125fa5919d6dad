import pytest

from sim_npu.files.text import read_json, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_editor_gives_the_same_text(tmp_path, encoding, newline):
    (tmp_path / "a").write_bytes(f"# café{newline}b{newline}".encode(encoding))
    assert read_text(tmp_path / "a") == "# café\nb\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{\n"caf\xe9": 1}', "line 2: this is not UTF-8"),
        (b'{\n"a": 1 2}', "line 2, column 8"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * (2**20 + 1), "at most 1,048,576 bytes"),
    ],
    ids=["legacy", "syntax", "deep", "large"],
)
def test_refusals_name_the_cause(tmp_path, data, message):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_json(tmp_path / "a")
