"""The reference for Kimi's attention residuals, on cases with known answers."""

import numpy as np
import pytest

from sim_npu.reference.residual import attn_res_fwd


def test_candidates_are_scored_when_normalised_and_mixed_as_they_are():
    prefix, addend = np.array([[[0.0, 1]], [[0, 7]]])
    bank = np.array([[[4, 0], [np.nan] * 2, [np.nan] * 2]])
    proj, norm = np.array([[np.log(3), 0]]), np.full(2, 0.5**0.5)  # The odds are 3 to 1.
    out, raw, mixed, new = attn_res_fwd(
        prefix, addend, bank, proj, norm, 0, 1, np.array([1, 2]), 2.5, write_index=2
    )
    np.testing.assert_allclose(raw, [[0, 8]])
    np.testing.assert_allclose(mixed, [[3, 2]])
    np.testing.assert_allclose(out, [[1, 4 / 3]])
    np.testing.assert_allclose(new, [[[4, 0], [np.nan] * 2, [0, 8]]])


@pytest.mark.parametrize(("valid", "mix"), [(0, True), (1, False)])
def test_without_mixing_every_result_is_the_rounded_sum(valid, mix):
    prefix, addend = np.array([[[2048, 1]], [[1, 1]]], np.float16)
    bank = np.full((1, 1, 2), np.nan)
    *results, new = attn_res_fwd(prefix, addend, bank, prefix, addend[0], 1e-5, valid, mix=mix)
    assert [result.tolist() for result in results] == [[[2048, 2]]] * 3
    assert np.isnan(new).all()
