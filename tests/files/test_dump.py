import os
import random
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import sim_npu as npu
from sim_npu.files.dump import open_dump

HEADER = (
    b"$Version=1.0\n$Object.Count=1\n$Object.Length=12\nformat=2\ndtype=1\ndims=2,3\n"
    b"$Object.data=0,12\n$End=1\n"
)
BLANK = b"$Version=1.0\n$Object.Count=0\n$Object.Length=0\nformat=2\ndtype=1\ndims=2,3\n%s$End=1\n"
VALUES = np.frombuffer(b"\n$End=1\n\n\n\r\n", np.float16).reshape(2, 3)
WHOLE = HEADER + VALUES.tobytes()
HUGE = b"%d" % (100 << 30)
DAMAGED = [
    (b"", "ends before"),
    (WHOLE[:50], "ends before"),
    (WHOLE[:-1], "promises 12 bytes, and 11 follow"),
    (HEADER.replace(b"12", HUGE).ljust(1024), "promises 107,374,182,400 bytes"),
    (WHOLE.replace(b"0,12", b"0," + HUGE), "within 12 bytes"),
    (WHOLE.replace(b"2,3", b"99999999999,99999999999"), "whole dims"),
    (WHOLE.replace(b"2,3", b"-2,-3"), "whole dims"),
    (WHOLE.replace(b"2,3", b"1,1,1,1,1,1,1,2,3"), "whole dims"),
    (WHOLE.replace(b"format=2", b"dtype=1"), "twice"),
    (WHOLE.replace(b"format=2", b"format="), "key=value in line 4"),
    (WHOLE.replace(b"\n", b"\r\n"), "CRLF"),
    (b"".join(b"k%d=1\n" % n for n in range(9000)), "within 8,000 lines"),
    (BLANK % b"data=t.bin\n", "circle"),
    (BLANK % b"data=../t.bin\n", "inside the dump folder"),
    (WHOLE.replace(b"2,3", b"65536,65536"), "expected 8,589,934,592 bytes"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.bin"


def test_the_file_is_byte_exact_and_its_payload_may_look_like_a_header(path):
    npu.save_dump(path, npu.Device().tensor(VALUES))
    assert (path.read_bytes(), len(HEADER)) == (WHOLE, 98)
    tensor = npu.load_dump(path)
    assert (tensor.desc, tensor.buffer) == (npu.TensorDesc("float16", (2, 3)), None)
    np.testing.assert_array_equal(tensor.numpy(), VALUES, strict=True)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.int8, np.int64, np.bool_, np.float32])
def test_round_trip_of_a_strided_array(path, dtype):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype).T
    npu.save_dump(path, npu.host_tensor(array, format="fractal_nz"))
    assert npu.load_dump(path).desc.format is npu.Format.FRACTAL_NZ
    np.testing.assert_array_equal(npu.load_dump(path).numpy(), array, strict=True)


def test_variants_without_values(path):
    npu.save_dump(path, npu.Tensor(npu.TensorDesc("float16", (2, 3))))
    assert path.read_bytes() == BLANK % b""
    path.write_bytes(BLANK % b"max=2.5\nmin=N/A\n")
    assert open_dump(path).statistics == {"max": 2.5, "min": None}
    assert not npu.load_dump(path).has_data


def test_references_and_links_stay_inside_the_dump(tmp_path):
    first, second = (tmp_path / f"0_77/{run}/0_AddOperation/before" for run in "01")
    first.mkdir(parents=True), second.mkdir(parents=True)
    for file in (first / "a.bin", tmp_path / "outside.bin"):
        file.write_bytes(WHOLE)
    for name in ("0/0_AddOperation/before/a.bin", "../../../0/0_AddOperation/before/a.bin"):
        (second / "a.bin").write_bytes(BLANK % f"data={name}\n".encode())
        np.testing.assert_array_equal(npu.load_dump(second / "a.bin").numpy(), VALUES)
    (second / "link.bin").symlink_to(tmp_path / "outside.bin")
    (second / "a.bin").write_bytes(BLANK % f"data={tmp_path}/outside.bin\n".encode())
    (second / "b.bin").write_bytes(BLANK % b"data=link.bin\n")
    for name in ("link.bin", "a.bin", "b.bin"):
        with pytest.raises(ValueError, match="the dump folder"):
            npu.load_dump(second / name)


@pytest.mark.parametrize(("data", "message"), DAMAGED, ids=[message for _, message in DAMAGED])
def test_damage_is_named(path, data, message):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=message):
        npu.load_dump(path)


def test_a_pipe_is_not_waited_for(path):
    os.mkfifo(path)
    with pytest.raises(ValueError, match="regular file"):
        npu.load_dump(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
def test_refusals_fit_in_two_gib(tmp_path):
    for number, (data, _) in enumerate(DAMAGED):
        (tmp_path / f"{number}.bin").write_bytes(data)
    script = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
from sim_npu.cli import main
for number in range({len(DAMAGED)}):
    assert "jax" not in sys.modules  # Only the last file gets as far as a descriptor.
    assert main(["inspect", f"{{number}}.bin"]) == 2
"""
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "out of memory" not in done.stderr


def test_fuzz(path):
    rng, loaded = random.Random(0), 0
    pieces = [b"", b"\n", b"=", b",", b"-1", b"0", b"7", b"9" * 30, b"\0", b"\xff", b"data=t.bin\n"]
    for _ in range(3000):
        data = bytearray(rng.choice([WHOLE, BLANK % b"max=1\n", BLANK % b"data=x\n"]))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(3)] = rng.choice(pieces)
        path.write_bytes(data)
        try:
            tensor = npu.load_dump(path)
        except ValueError as error:
            assert str(error).startswith(str(path)), data
        else:
            loaded += tensor.has_data
            assert not tensor.has_data or tensor.host.tobytes() in data
    assert loaded > 20
