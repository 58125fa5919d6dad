"""What SGLang alone asks for, above all the library of its kernel package."""

import os

import pytest

import sim_npu as npu

torch = pytest.importorskip("torch")

from sim_npu.torch_backend.calls import overloads, sgl_kernel  # noqa: E402

NAMES = [name for names in sgl_kernel.REFUSED.values() for name in names]


@pytest.fixture
def library(tmp_path):
    """Its path. The calls come with loading it, and are taken away again."""
    path = tmp_path / "sgl_kernel_npu/lib/libsgl_kernel_npu.so"
    yield path
    for name in (*NAMES, "batch_matmul_transpose"):
        vars(torch.ops.npu).pop(name, None)
    torch.ops.loaded_libraries.discard(str(path))


@pytest.mark.parametrize("built", [False, True])
def test_the_calls_come_with_the_library_and_are_refused_by_name(library, built):
    if built:
        library.parent.mkdir(parents=True)
        library.write_bytes(b"For another machine.")
    assert not hasattr(torch.ops.npu, "cache_loc_update")
    torch.ops.load_library(library if built else str(library))
    assert hasattr(torch.ops.npu, "cache_loc_update") and str(library) in torch.ops.loaded_libraries
    for name in NAMES:
        with pytest.raises(npu.UnsupportedError, match=f"^torch.ops.npu.{name} .*sgl_kernel_npu's"):
            getattr(torch.ops.npu, name)(torch.ones(2), mode=1)


def test_no_call_of_torch_npu_is_hidden():
    assert not set(NAMES) & set(overloads.calls_in("npu"))


def test_other_libraries_load_as_ever(library):
    with pytest.raises(OSError, match="Could not load"):
        torch.ops.load_library(library.with_name("libsgl_kernel.so"))
    real = torch._C.__file__
    torch.ops.load_library(real)
    assert os.path.realpath(real) in torch.ops.loaded_libraries
    assert not hasattr(torch.ops.npu, "cache_loc_update")


def test_the_product_for_each_head_is_bound(library):
    torch.ops.load_library(library)
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-3, 4, x, generator=generator).half() for x in [(5, 2, 32), (2, 32, 16)])
    out = torch.empty(5, 2, 16, dtype=torch.half, device="npu")
    torch.ops.npu.batch_matmul_transpose(a.npu(), b.npu(), out)
    assert torch.equal(out.cpu().double(), torch.einsum("thk,hkn->thn", a.double(), b.double()))
    with pytest.raises(npu.LaunchError):
        torch.ops.npu.batch_matmul_transpose(a.npu(), b[:1].npu(), out)
    many = a.repeat(205, 1, 1).npu(), b.npu(), out.repeat(205, 1, 1)
    with pytest.raises(npu.UnsupportedError, match="so many tokens"):
        torch.ops.npu.batch_matmul_transpose(*many)


@pytest.mark.parametrize(("chip", "architecture"), [("A2", 2201), ("A3", 2201), ("310P", 2002)])
def test_acl_tells_the_architecture(chip, architecture):
    npu.torch_backend.install(npu.Device(chip=chip))
    import acl

    assert acl.rt.get_device_info(0, 601) == (architecture, 0)
    for missing in (-1, torch.npu.device_count()):
        assert acl.rt.get_device_info(missing, 601) == (0, 107001)
    with pytest.raises(npu.UnsupportedError, match="attribute 101"):
        acl.rt.get_device_info(0, 101)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_rows_may_meet_a_weight_in_half_precision(dtype):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(size, generator=generator) for size in [(5, 48), (16, 48)])
    rows, narrow = x.npu(), weight.to(dtype).npu()
    eager, graph = torch.nn.functional.linear(rows, narrow), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        replayed = torch.nn.functional.linear(rows, narrow)
    graph.replay()
    for each in (eager, replayed):
        torch.testing.assert_close(each.cpu(), (x.double() @ narrow.cpu().double().T).float())
    with pytest.raises(RuntimeError, match="dtype"):
        narrow @ rows.T
