"""The same on absltest, with and without `jit`: `python examples/test_with_absltest.py`."""

import functools

import chex
import jax
from absl.testing import absltest, parameterized

import sim_npu as npu

DECODE = npu.ops.MultiLatentAttention(
    head_num=16, kv_head_num=1, qk_scale=192**-0.5, cache_mode="krope_ctkv"
)


class DecodeTest(chex.TestCase):
    def setUp(self):
        super().setUp()
        self.inputs = npu.testing.make_inputs(DECODE, dtype="float16", lengths=[127, 300])
        self.expected = npu.testing.reference(DECODE, self.inputs)

    @parameterized.parameters(npu.testing.devices(sanitize="strict"))
    def test_operator(self, device):
        npu.testing.assert_close(npu.testing.launch(DECODE, self.inputs, device), self.expected)

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(npu.testing.platforms())
    def test_kernel(self, platform):
        decode = self.variant(functools.partial(npu.kernels.mla_decode, scale=DECODE.qk_scale))
        arrays = jax.device_put(list(self.inputs.values()), jax.local_devices(backend=platform)[0])
        npu.testing.assert_close(decode(*arrays), self.expected)


if __name__ == "__main__":
    absltest.main()
