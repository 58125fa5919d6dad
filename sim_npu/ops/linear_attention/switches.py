"""The switches of `fla_npu`, by which a layer hands over its raw projections."""

from sim_npu.ops.define import Bool, Float, Require, T, param
from sim_npu.ops.linear_attention.rule import DeltaRule, Preparation

GATE = Require(
    "gate", "not use_gate_in_kernel or None not in (g, aLog)", "Pass the raw gates and A_log."
)
BOUND = Require("lower-bound", "not safe_gate or -5 <= lower_bound < 0", "Try -5.")
RAW = dict.fromkeys(
    ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True
)
"""The parameters by which a layer leaves all preparation to the kernel."""
SWITCHES = ", ".join(f"bool {name}" for name in (*RAW, "allow_neg_eigval"))
SWITCHES += ", Tensor? A_log, Tensor? dt_bias"
"""As a schema has them, with the weights."""


class Switched(DeltaRule):
    """An operator that has the switches, and perhaps their `WEIGHTS`."""

    use_qk_l2norm_in_kernel: bool = param(False, Bool(), "Scales queries and keys to unit length.")
    use_gate_in_kernel: bool = param(False, Bool(), "Makes g `-exp(aLog) * softplus(g + dtBias)`.")
    use_beta_sigmoid_in_kernel: bool = param(False, Bool(), "Makes beta its own sigmoid.")
    allow_neg_eigval: bool = param(False, Bool(), "Doubles that sigmoid.")

    def switched(self, epsilon: float = 1e-6, *, rounds: bool = False) -> Preparation:
        return Preparation(
            epsilon if self.use_qk_l2norm_in_kernel else None,
            rounds and self.use_qk_l2norm_in_kernel,
            self.use_gate_in_kernel,
            self.bound,
            1.0 + self.allow_neg_eigval if self.use_beta_sigmoid_in_kernel else None,
        )

    @property
    def bound(self) -> float | None:
        """The strongest decay, if the gate has one."""
        return None


class Kimi(Switched):
    """Kimi's delta attention, in which each key channel has a decay of its own."""

    safe_gate: bool = param(
        False, Bool(), "Makes the gate `lower_bound * sigmoid(exp(aLog) * (g + dtBias))` instead."
    )
    lower_bound: float = param(-5.0, Float(), "The strongest decay of a safe gate.")

    @property
    def bound(self) -> float | None:
        return self.lower_bound if self.safe_gate else None


def gate_weights(gates: str) -> dict[str, T]:
    """`WEIGHTS`, for tokens that have so many gates."""
    return {"aLog": T("heads", "float", optional=True), "dtBias": T(gates, "float", optional=True)}
