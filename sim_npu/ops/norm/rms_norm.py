"""AclRmsNorm and AddRmsNorm, behind `npu_rms_norm` and `npu_add_rms_norm`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Rule, Signature, shaped
from sim_npu.gate import aclnn
from sim_npu.kernels import norm as kernels
from sim_npu.ops.define import common
from sim_npu.ops.define.common import slot
from sim_npu.ops.define.params import Float, float32, param
from sim_npu.ops.define.protocol import Arrays, Cost, Operator, Tolerance, Write
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.rows import map_rows, row_taint, written
from sim_npu.ops.define.samples import normal
from sim_npu.reference import norm as oracle
from sim_npu.tensor import DType, TensorDesc

__all__ = ["AclRmsNorm", "AddRmsNorm"]


@dataclass(frozen=True, kw_only=True)
class _Norm(Operator):
    """The norm of the sum of the inputs named in `_terms`."""

    epsilon: float = param(1e-6, Float(), "Added to the mean square.")

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}}
    _prefix: ClassVar[str]
    _terms: ClassVar[tuple[str, ...]]

    @property
    def _adds(self) -> bool:
        return len(self._terms) > 1

    def signature(self) -> Signature:
        shape = "[..., *tail]"
        inputs = [*(slot(name, shape) for name in self._terms), slot("gamma", "[*tail]")]
        outputs = [slot("y", shape), slot("rstd", "[..., *ones]"), slot("x", shape)]
        return common.signature(
            self, self._prefix, inputs, outputs[: 2 + self._adds], self._rules()
        )

    def _rules(self) -> Iterator[Rule]:
        x = self._terms[0]
        text = "float16, bf16 or float32" + ", the same in both terms" * self._adds
        yield aclnn.one_dtype(f"{self._prefix}.dtype", self._terms, text, common.FLOATS)
        yield aclnn.each(
            f"{self._prefix}.gamma-dtype",
            ["gamma"],
            f"a gamma of {x}'s dtype or float32",
            lambda call, gamma: (
                gamma.dtype not in (call[x].dtype, DType.FLOAT)
                and f"{gamma.dtype} for {call[x].dtype}"
            ),
            "Cast it.",
        )
        yield shaped(
            f"{self._prefix}.gamma-shape",
            "gamma",
            f"the trailing axes of {x}",
            lambda call: call[x].shape[-call["gamma"].rank :],
            "Its shape says which axes are normalised.",
            status=aclnn.INVALID,
        )
        if self._adds:
            yield shaped(
                f"{self._prefix}.residual-shape",
                "x2",
                f"the shape of {x}",
                lambda call: call[x].shape,
                "Nothing is broadcast: expand it.",
                status=aclnn.INVALID,
            )

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        x, tail = call[self._terms[0]], call["gamma"].rank
        return [x, TensorDesc(DType.FLOAT, x.shape[:-tail] + (1,) * tail), x][: 2 + self._adds]

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        width = call["gamma"].numel
        count = call["y"].numel // width
        results = map_rows(
            kernels.add_rms_norm if self._adds else kernels.rms_norm,
            [call.array(name, (count, width)) for name in self._terms],
            call.bits("gamma", (width,)),
            float32(self.epsilon),
        )
        terms = dict.fromkeys(self._terms, (count,))
        scaled, plain = (row_taint(call, (count,), **terms, **more) for more in ({"gamma": ()}, {}))
        return {
            output.name: written(data, scaled if output.name == "y" else plain)
            for output, data in zip(call.signature.outputs, results, strict=True)
        }

    def cost(self, call: Call, plan: None) -> Cost:
        return Cost((4 + self._adds) * call["y"].numel, super().cost(call, plan).bytes)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `rows` and `width`."""
        return self._sample(rng, dtype, **sizes)

    def _sample(
        self, rng: np.random.Generator, dtype: np.dtype, *, rows: int = 5, width: int = 512
    ) -> Arrays:
        common.check_sizes(rows=rows, width=width)
        terms = {name: normal(rng, (rows, width), dtype, 3.0) for name in self._terms}
        return terms | {"gamma": common.gains(rng, width, dtype)}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        total = np.sum([inputs[name].astype(float) for name in self._terms], axis=0)
        return [*oracle.rms_norm(total, inputs["gamma"], self.epsilon), total][: 2 + self._adds]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return common.TOLERANCES[DType.FLOAT if output == "rstd" else descs[self._terms[0]].dtype]


@register
@dataclass(frozen=True, kw_only=True)
class AclRmsNorm(_Norm):
    """Divides x by its root mean square over the axes that gamma has, and multiplies by gamma.

    This is the ACL operator RmsNorm, behind `npu_rms_norm`. rstd is the float32 reciprocal of that
    root, with the normalised axes kept as ones.
    """

    _prefix: ClassVar[str] = "acl-rms-norm"
    _terms: ClassVar[tuple[str, ...]] = ("x",)


@register
@dataclass(frozen=True, kw_only=True)
class AddRmsNorm(_Norm):
    """Adds a residual and normalises the sum as AclRmsNorm does. The sum is returned too.

    This is the ACL operator behind `npu_add_rms_norm`. The norm sees the sum before it is rounded.
    """

    _prefix: ClassVar[str] = "add-rms-norm"
    _terms: ClassVar[tuple[str, ...]] = ("x1", "x2")
