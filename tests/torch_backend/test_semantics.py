"""Ordinary PyTorch on `npu` does what it does on the CPU, and is told what the device lacks."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest

import sim_npu as npu
from tests.helpers import found

torch = pytest.importorskip("torch")
nn = torch.nn


def grown(x):
    view = x.view(2, 2)
    x.resize_(8)[0] = 9
    return view


def out_into_a_view(x):
    torch.add(x[2:].clone(), 1, out=x[:0])
    return x


def out_too_small(x):
    view = x[:2]
    with pytest.warns(UserWarning, match="resized"):
        torch.arange(9.0, 15.0, out=x)
    return torch.cat([view, x])


def storage_released_and_refilled(x):
    view, storage = x[1:], x.untyped_storage()
    storage.resize_(0)
    storage.resize_(16)
    x.fill_(5)
    return view


def saved(x, **options):
    torch.save([x, x[1:]], file := io.BytesIO(), **options)
    whole, tail = torch.load(io.BytesIO(file.getvalue()))
    assert whole.device == x.device
    tail.zero_()
    return whole


def sent(x):
    pickle.loads(ForkingPickler.dumps(x[2:])).add_(10)
    return x


ALIASING = [grown, out_into_a_view, out_too_small, storage_released_and_refilled, saved, sent]
ALIASING += [lambda x: saved(x, _use_new_zipfile_serialization=False)]
ALIASING += [lambda x: pickle.loads(pickle.dumps(x)) + 1]


@pytest.mark.parametrize("program", ALIASING)
def test_aliasing(program):
    cpu, ours = (program(torch.arange(1.0, 5.0, device=each)) for each in ("cpu", "npu"))
    assert ours.tolist() == cpu.tolist()


def test_moving_a_module_keeps_its_ties_and_its_optimizer():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    twin = copy.deepcopy(model)
    for each, device in ((model, "npu"), (twin, "cpu")):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        each.to(device)(torch.tensor([1], device=device)).sum().backward()
        optimizer.step()
    assert model.cpu()[1].weight is model[0].weight
    torch.testing.assert_close(model[0].weight, twin[0].weight)


LAYERS = {
    "convolution": lambda: nn.Conv1d(2, 2, 3),
    "transposed": lambda: nn.ConvTranspose1d(2, 3, 2, bias=False),
    "lstm": lambda: nn.LSTM(4, 4, 2, bidirectional=True),
    "gru": lambda: nn.GRU(4, 4),
    "rnn": lambda: nn.RNN(4, 4),
    "batch norm": lambda: nn.BatchNorm1d(2),
    "frozen batch norm": lambda: nn.BatchNorm1d(2).eval(),
}


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_forward_backward_and_replayed(name, captured):
    torch.manual_seed(0)
    cpu, x = LAYERS[name](), torch.randn(3, 2, 4)
    ours, on_device = copy.deepcopy(cpu).npu(), x.npu()

    def step(layer, x):
        y = torch.utils._pytree.tree_leaves(layer(x))[0]
        y.sin().sum().backward()
        return [y, *(each.grad for each in layer.parameters()), *layer.buffers()]

    if captured:
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            got = step(ours, on_device)
        graph.replay()
    else:
        got = step(ours, on_device)
    torch.testing.assert_close([each.cpu() for each in got], step(cpu, x))


def test_a_replay_keeps_the_default_dtype_of_its_capture():
    x, graph = torch.tensor([1]).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = x / 7
    torch.set_default_dtype(torch.bfloat16)
    try:
        graph.replay()
    finally:
        torch.set_default_dtype(torch.float32)
    assert y.item() == pytest.approx(1 / 7)


def test_sparse_tensors_are_refused_by_name():
    with pytest.raises(npu.UnsupportedError, match="dense"):
        torch.ones(2).npu().to_sparse()


@pytest.mark.parametrize(
    ("rule", "dtype", "call"),
    [
        ("aten.host-fallback", "float32", torch.lgamma),
        ("aten.ai-cpu", "int64", torch.argsort),
    ],
)
def test_what_is_only_slow_is_a_warning_once_for_each_line(device, rule, dtype, call):
    x = torch.ones(4, 4, dtype=getattr(torch, dtype)).npu()
    with found(rule, "warning", match="test_semantics.py"):
        call(x)
    device.sanitizer.mode = "raise"
    device.sanitizer.clear()
    for _ in range(2):
        got = call(x)
    assert len(device.findings) == 1
    torch.testing.assert_close(got, call(x.cpu()), check_device=False)


def test_what_is_listed_is_silent():
    x = torch.ones(2, dtype=torch.float64, device="npu")
    assert (x + x).exp().sum().item() == pytest.approx(14.778112) and "float64" in str(x)


@pytest.mark.parametrize(
    "family", ["DeepseekV2", "DeepseekV3", "DeepseekV32", "Glm4Moe", "Qwen3Moe"]
)
def test_transformers_generates_as_on_the_cpu(device, family):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "v_head_dim": 16, "index_topk": 6}
    mla = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
    moe = {"n_routed_experts": 8, "num_experts": 8, "num_experts_per_tok": 2, "n_group": 2}
    moe |= {"topk_group": 1, "first_k_dense_replace": 1, "moe_intermediate_size": 32}
    config = getattr(transformers, f"{family}Config")(
        **sizes | heads | mla | moe, initializer_range=0.3
    )
    torch.manual_seed(0)
    model, ids = (
        transformers.AutoModelForCausalLM.from_config(config),
        torch.randint(3, 128, (1, 8)),
    )
    want = model.eval().generate(ids, max_new_tokens=4)
    device.sanitizer.mode = "raise"
    assert model.to("npu").generate(ids.npu(), max_new_tokens=4).tolist() == want.tolist()
