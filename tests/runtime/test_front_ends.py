"""Every front end takes the one launch path, and so reaches the same verdict."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import Decode, found, mla, refused
from ml_dtypes import bfloat16

import sim_npu as npu
from sim_npu import acl, parallel, testing
from sim_npu.graph import GraphBuilder
from sim_npu.runtime import Launcher

RING = mla(calc_type="ring", cache_mode="nzcache")


def pack_for(params, inputs, device):
    tensors = testing.to_device(params, inputs, device)
    outputs = Launcher(params, device).infer_shape(tensors)
    return npu.VariantPack(tensors, map(device.zeros, outputs))


def by_launcher(params, inputs, device):
    Launcher(params, device).launch(pack_for(params, inputs, device))


def by_acl(params, inputs, device):
    pack = pack_for(params, inputs, device)
    lists = *acl.describe(*pack.inputs), *acl.describe(*pack.outputs)
    acl.compile_and_execute(device, params.name, *lists, params.to_json())


def as_graph(params, inputs, device):
    builder, tensors = GraphBuilder(), testing.to_device(params, inputs, device)
    descs = dict(zip(inputs, (tensor.desc for tensor in tensors), strict=True))
    names = [builder.input(name, d.dtype, d.shape, d.format) for name, d in descs.items()]
    npu.Operation(builder.build(*builder.add(params, *names)), device)(*tensors)


def as_shards(params, inputs, device):
    parallel.split(params, inputs, context=2, device=device)


def verdict(front_end, params, inputs):
    try:
        front_end(params, inputs, npu.Device(sanitize="strict"))
    except npu.SanitizerError as error:
        return [finding.rule for finding in error.findings]
    except npu.LaunchError as error:
        return error.rule
    return None


MUTATIONS = {
    "bfloat16 cache": ("kvCache", lambda x: x.astype(bfloat16)),
    "bfloat16 rotary query": ("queryRope", lambda x: x.astype(bfloat16)),
    "narrow query": ("query", lambda x: x[..., :256]),
    "stray block": ("blockTables", lambda x: x + 1000),
    "short table": ("blockTables", lambda x: x[:, :1]),
    "negative length": ("contextLens", lambda x: -x),
}


@pytest.mark.parametrize("params", [mla(), RING], ids=["decode", "ring"])
@pytest.mark.parametrize("mutation", MUTATIONS)
def test_front_ends_agree_on_a_faulty_launch(params, mutation):
    slot, mutate = MUTATIONS[mutation]
    inputs = testing.make_inputs(params, dtype="float16", lengths=[130, 5])
    inputs[slot] = mutate(inputs[slot])
    native = verdict(testing.launch, params, inputs)
    assert native
    for front_end in (by_launcher, by_acl, as_graph, as_shards):
        assert verdict(front_end, params, inputs) == native, front_end.__name__


def test_a_launcher_has_no_setup_cache(device):
    it = Decode(device)
    launcher, lengths = Launcher(it.params, device), it.inputs[-1].host
    it.inputs[-1].host = None
    for _ in range(2):
        with refused("", "setup"):
            launcher.launch(it.pack)
    it.inputs[-1].host = lengths
    launcher.launch(it.pack)
    np.testing.assert_allclose(it.out.numpy(), it.expected, atol=0.02)


def test_threads_share_a_launcher(device):
    launcher = Launcher(npu.ops.ConcatD(n=2, concat_dim=0), device)

    def doubled(size):
        x = device.tensor(np.full(size, size, np.float16))
        out = device.empty(*launcher.infer_shape([x, x]))
        launcher.launch(npu.VariantPack([x, x], [out]))
        return out.numpy().tolist()

    sizes = [1, 2, 3] * 20
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(doubled, sizes)) == [[size] * 2 * size for size in sizes]


@pytest.mark.parametrize("front_end", [by_launcher, as_graph])
def test_the_caches_keep_no_device_or_buffer(front_end):
    device = npu.Device()
    front_end(mla(), testing.make_inputs(mla(), dtype="float16", lengths=[130, 5]), device)
    alive = [weakref.ref(each) for each in (device, device.memory, *device.memory.buffers())]
    del device
    gc.collect()
    gc.collect()  # The first only drops the device's default context.
    assert not any(each() for each in alive)


def test_another_devices_tensor_is_an_error(device):
    it = Decode(npu.Device(sanitize="strict"))
    it.inputs[0] = device.tensor(it.arrays["query"])
    with found("memory.other-device", match=r"query\): lies on another device"):
        it.op(*it.inputs)
