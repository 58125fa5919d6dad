import ml_dtypes
import numpy as np
import pytest

from sim_npu.files.tensors import load_tensors, loaded_bytes, save_tensors

BF16 = np.ones(3, ml_dtypes.bfloat16)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("a.safetensors", ml_dtypes.bfloat16)]
    + [(n, d) for n in ("a.safetensors", "a.NPZ") for d in (np.int8, np.float16, np.int32)],
)
def test_strided_arrays_round_trip(tmp_path, name, dtype):
    array = np.random.default_rng(0).integers(-99, 99, (4, 6)).astype(dtype).T[::2]
    save_tensors(tmp_path / name, {"x": array})
    np.testing.assert_array_equal(load_tensors(tmp_path / name)["x"], array, strict=True)


def test_npz_is_not_written_where_it_would_lose_bfloat16(tmp_path):
    with pytest.raises(ValueError, match=r"a\.safetensors instead"):
        save_tensors(tmp_path / "a.npz", {"x": BF16})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("array", "message"),
    [(BF16, "makes of bfloat16"), (np.array([{}]), "plain numeric"), (np.array(["a"]), "numeric")],
)
def test_npz_without_numbers_is_refused(tmp_path, array, message):
    np.savez(tmp_path / "a.npz", x=array)
    with pytest.raises(ValueError, match=message):
        load_tensors(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors"])
def test_a_file_cut_anywhere_is_refused(tmp_path, name):
    path = tmp_path / name
    save_tensors(path, {"x": np.arange(9)})
    data = path.read_bytes()
    for size in range(0, len(data), 7):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match="not a readable"):
            load_tensors(path)


def test_a_compressed_file_counts_at_its_full_size(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(10**6, np.int8))
    assert loaded_bytes(tmp_path / "a.npz") >= 10**6
