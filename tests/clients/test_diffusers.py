"""Small random diffusers models on their NPU path, against their generic path on the CPU."""

import contextlib
import copy
from unittest import mock

import diffusers
import pytest
import torch
from diffusers.models.activations import GEGLU
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.attention_processor import Attention, AttnProcessorNPU
from diffusers.models.normalization import RMSNorm

import sim_npu


def generic():
    """Where `torch_npu` is installed, diffusers calls it even for tensors on the CPU."""
    return mock.patch("diffusers.utils.import_utils._torch_npu_available", False)


@contextlib.contextmanager
def launching(*operators):
    with sim_npu.torch_backend.install().trace() as trace:
        yield
        torch.npu.synchronize()
    assert set(operators) <= trace.summary().operators.keys()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def autoencoder():
    return diffusers.AutoencoderKL(
        block_out_channels=(8,), norm_num_groups=4, latent_channels=4, shift_factor=0.0
    )


def stable_diffusion():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
    )
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    parts = autoencoder(), None, None, unet, scheduler, None, None, None, False
    prompts = {name: torch.randn(1, 5, 16) for name in ("prompt_embeds", "negative_prompt_embeds")}
    return diffusers.StableDiffusionPipeline(*parts), prompts


def flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 4, 8),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, autoencoder(), *[None] * 4, transformer)
    prompts = {"prompt_embeds": torch.randn(1, 5, 16), "pooled_prompt_embeds": torch.randn(1, 16)}
    return pipeline, prompts


def compare(build, dtype, prepare, operators, tolerance):
    pipeline, prompts = build()
    pipeline.to(dtype=dtype).set_progress_bar_config(disable=True)

    def draw(device):
        given = {name: x.to(device, dtype) for name, x in prompts.items()}
        given |= {"height": 8, "width": 8, "generator": torch.Generator().manual_seed(1)}
        return pipeline(**given, num_inference_steps=2, output_type="pt").images.float().cpu()

    with generic():
        expected = draw("cpu")
    assert expected.std() > 0.01
    prepare(pipeline)
    with launching(*operators):
        torch.testing.assert_close(draw("npu"), expected, atol=tolerance, rtol=0)


def test_stable_diffusion_offloaded():
    def prepare(pipeline):
        pipeline.enable_model_cpu_offload(device="npu")

    compare(stable_diffusion, torch.float32, prepare, ["GeGlu"], 2e-3)


def test_stable_diffusion_with_fused_attention():
    def prepare(pipeline):
        pipeline.to("npu").unet.set_attn_processor(AttnProcessorNPU())

    compare(stable_diffusion, torch.float16, prepare, ["GeGlu", "FlashAttentionScore"], 0.03)


def test_flux_with_fused_attention():
    def prepare(pipeline):
        pipeline.to("npu").transformer.set_attention_backend("_native_npu")

    try:
        compare(flux, torch.bfloat16, prepare, ["FlashAttentionScore"], 0.05)
    finally:  # The choice is the whole process's.
        flux()[0].transformer.set_attention_backend("native")


def agree(on_cpu, on_npu, inputs, dtype, operator, tolerance):
    """In the result and in the inputs' gradients."""

    def step(function, device, dtype):
        given = [x.to(device, dtype, copy=True).requires_grad_() for x in inputs]
        y = function(*given)
        weights = torch.linspace(-1, 1, y.numel()).view(y.shape).to(device, y.dtype)
        return [x.float().cpu() for x in (y, *torch.autograd.grad(y, given, weights))]

    with generic():
        expected = step(on_cpu, "cpu", torch.float32)
    with launching(operator, f"{operator} backward"):
        torch.testing.assert_close(step(on_npu, "npu", dtype), expected, atol=tolerance, rtol=0)


def test_a_gated_gelu_trains():
    """diffusers asks for the tanh on an NPU alone."""
    layer = GEGLU(16, 32)
    agree(layer, copy.deepcopy(layer).npu(), [torch.randn(3, 16)], torch.float32, "GeGlu", 2e-3)


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
def test_an_rms_norm_trains(weights):
    layer = RMSNorm(16, 1e-6, bias=True)
    torch.nn.init.normal_(layer.weight)
    moved = copy.deepcopy(layer).to("npu", weights)
    agree(layer, moved, [torch.randn(2, 3, 16)], torch.float16, "AclRmsNorm", 0.01)


KEPT = torch.arange(7) < torch.tensor([[7], [4]])


def test_cross_attention_hides_padding():
    layer, bias = Attention(16, heads=2, dim_head=8), torch.where(KEPT, 0, -10000.0)[:, None]
    moved = copy.deepcopy(layer).to("npu", torch.float16)
    moved.set_processor(AttnProcessorNPU())
    agree(
        lambda *x: layer(*x, attention_mask=bias),
        lambda *x: moved(*x, attention_mask=bias.npu().half()),
        [torch.randn(2, 5, 16), torch.randn(2, 7, 16)],
        *(torch.float16, "FlashAttentionScore", 5e-3),
    )


@pytest.mark.parametrize("shape", [(2, 7), (2, 1, 1, 7)])
def test_the_attention_back_end_hides_padding(shape):
    agree(
        lambda *x: dispatch_attention_fn(*x, KEPT[:, None, None], backend="native"),
        lambda *x: dispatch_attention_fn(*x, KEPT.view(shape).npu(), backend="_native_npu"),
        [torch.randn(2, rows, 2, 8) for rows in (5, 7, 7)],
        *(torch.float16, "FlashAttentionScore", 5e-3),
    )


def test_attention_with_dropout_is_refused_by_name():
    x = torch.ones(1, 4, 2, 8).half().npu()
    with pytest.raises(sim_npu.UnsupportedError, match="without dropout"):
        dispatch_attention_fn(x, x, x, dropout_p=0.1, backend="_native_npu")
