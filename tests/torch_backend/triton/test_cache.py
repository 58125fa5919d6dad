"""Compiled kernels are kept on disk, and what is there is trusted only if it is whole and ours."""

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Launches a kernel as a new process would. Returns how many modules LLVM compiled."""
    from sim_npu.torch_backend.triton.compiler import machine

    compiled, compile = [], machine._Machine._compile
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        machine._Machine, "_compile", lambda *a, **k: compiled.append(a) or compile(*a, **k)
    )

    def start(step=1):
        @triton.jit
        def add(x, STEP: tl.constexpr):
            tl.store(x, tl.load(x) + STEP)

        compiled.clear()
        monkeypatch.setattr(machine, "build", machine._Machine().build)
        add[(1,)](x := torch.ones(1).npu(), step)
        assert x.item() == 1 + step
        return len(compiled)

    return start


def test_a_later_run_compiles_only_what_is_new_or_damaged(start, tmp_path):
    assert [start(), start(), start(step=2)] == [2, 0, 1]
    for number, path in enumerate(tmp_path.glob("sim-npu/*")):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data if number else b"")
    assert [start(), start()] == [2, 0]


def test_a_folder_that_others_can_write_to_is_not_used(start, tmp_path, capsys):
    start()
    (tmp_path / "sim-npu").chmod(0o777)
    assert start() == 2
    assert "Triton kernels are not cached" in capsys.readouterr().err


def test_kernels_run_where_no_folder_can_be_made(start, tmp_path):
    (tmp_path / "sim-npu").touch()
    assert [start(), start()] == [2, 2]
