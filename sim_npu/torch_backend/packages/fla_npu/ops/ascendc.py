"""Linear attention. Clients read these signatures to choose their path, so each name counts."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sim_npu.torch_backend.calls.linear_attention import host_list, left_out, zero_states

_calls = torch.ops.fla_npu


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: str | None = "silu",
    pad_slot_id: int = -1,
    null_block_id: int = 0,
    block_idx_first_scheduled_token: Tensor | None = None,
    block_idx_last_scheduled_token: Tensor | None = None,
    initial_state_idx: Tensor | None = None,
    num_computed_tokens: Tensor | None = None,
    block_size_to_align: int = 0,
    metadata: Any = None,
    validate_data: bool = False,
    *,
    head_num: int = 0,
) -> Tensor:
    """Convolves prompts, and leaves their history in `conv_states`. See `CausalConv1dFn`."""
    left_out(
        "causal_conv1d_fn",
        block_idx_first_scheduled_token=block_idx_first_scheduled_token,
        block_idx_last_scheduled_token=block_idx_last_scheduled_token,
        initial_state_idx=initial_state_idx,
        num_computed_tokens=num_computed_tokens,
        block_size_to_align=block_size_to_align or None,
        metadata=metadata,
        validate_data=validate_data or None,
    )
    return _calls.causal_conv1d_fn(
        *(x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state),
        *(activation, pad_slot_id, null_block_id, head_num),
    )


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int = 0,
    block_idx_last_scheduled_token: Tensor | None = None,
    initial_state_idx: Tensor | None = None,
    validate_data: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Convolves new tokens into `out`, or else into x itself. See `CausalConv1dUpdate`."""
    left_out(
        "causal_conv1d_update",
        block_idx_last_scheduled_token=block_idx_last_scheduled_token,
        initial_state_idx=initial_state_idx,
        validate_data=validate_data or None,
    )
    out = x if out is None else out
    _calls.causal_conv1d_update(
        *(x, conv_state, weight, bias, activation, conv_state_indices, num_accepted_tokens),
        *(query_start_loc, null_block_id, out),
    )
    return out


def chunk_gated_delta_rule_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    chunk_size: int = 64,
    cu_seqlens: Sequence[int] | None = None,
    chunk_indices: Sequence[int] | None = None,
    scale: float | None = None,
    use_exp2: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    disable_recompute: bool = True,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    layout: str = "BNSD",
) -> tuple[Any, ...]:
    """The output, the final state, and `None` for what serves training.

    See `ChunkGatedDeltaRuleFwd`.
    """
    name = "chunk_gated_delta_rule_fwd"
    left_out(name, return_intermediate_states=return_intermediate_states or None)
    out, final_state = _calls.chunk_gated_delta_rule_fwd(
        *(q, k, v, g, beta, scale, chunk_size, layout, initial_state, output_final_state),
        host_list(name, "cu_seqlens", cu_seqlens),
        host_list(name, "chunk_indices", chunk_indices),
        *(state_v_first, use_qk_l2norm_in_kernel, use_gate_in_kernel),
        *(use_beta_sigmoid_in_kernel, allow_neg_eigval, a_log, dt_bias),
    )
    return out, final_state, *[None] * 8


def recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor,
    scale: float = 1.0,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None = None,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
) -> Tensor:
    """Advances the states in their pool, and gives the output. See `RecurrentGatedDeltaRule`."""
    return _calls.recurrent_gated_delta_rule(
        *(query, key, value, state, beta, scale, actual_seq_lengths, ssm_state_indices),
        *(num_accepted_tokens, g, gk, use_qk_l2norm_in_kernel, use_gate_in_kernel),
        *(use_beta_sigmoid_in_kernel, allow_neg_eigval, A_log, dt_bias),
    )


def chunk_kda_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    chunk_size: int = 64,
    *,
    layout: str = "BSND",
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Sequence[int] | None = None,
    chunk_indices: Sequence[int] | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    epsilon: float = 1e-6,
    use_exp2: bool = True,
) -> tuple[Any, ...]:
    """The output, the final state, `None` for what serves training, and the initial state.

    See `ChunkKdaFwd`.
    """
    name = "chunk_kda_fwd"
    left_out(name, return_intermediate_states=return_intermediate_states or None)
    out, final_state = _calls.chunk_kda_fwd(
        *(q, k, v, g, beta, scale, chunk_size, layout, initial_state, output_final_state),
        host_list(name, "cu_seqlens", cu_seqlens),
        host_list(name, "chunk_indices", chunk_indices),
        *(state_v_first, use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel),
        *(allow_neg_eigval, A_log, dt_bias, safe_gate, lower_bound, epsilon),
    )
    return out, final_state, *[None] * 9, initial_state


def recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    layout: str = "BSND",
    scale: float | None = None,
    output_final_state: bool = False,
    inplace_final_state: bool = True,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output and, if asked for, the pool, which has been advanced. See `RecurrentKda`."""
    left_out("recurrent_kda", inplace_final_state=None if inplace_final_state else False)
    pool = initial_state
    if pool is None and k is not None and v is not None:  # The call names one that is missing.
        pool = zero_states(k, v, cu_seqlens, state_v_first)
    out = _calls.recurrent_kda(
        *(q, k, v, g, beta, pool, cu_seqlens, ssm_state_indices, num_accepted_tokens, layout),
        *(scale, state_v_first, use_qk_l2norm_in_kernel, use_gate_in_kernel),
        *(use_beta_sigmoid_in_kernel, allow_neg_eigval, A_log, dt_bias, safe_gate, lower_bound),
    )
    return out, pool if output_final_state else None


def _get_direct_op(name: str) -> Callable[..., Any]:
    """The function that does a call's work, which clients inspect. Here it is the call itself."""
    return getattr(sys.modules[__name__], name)


npu_causal_conv1d_fn = causal_conv1d_fn
npu_causal_conv1d_update = causal_conv1d_update
npu_chunk_gated_delta_rule_fwd = chunk_gated_delta_rule_fwd
npu_recurrent_gated_delta_rule = recurrent_gated_delta_rule
npu_chunk_kda_fwd = chunk_kda_fwd
npu_recurrent_kda = recurrent_kda
