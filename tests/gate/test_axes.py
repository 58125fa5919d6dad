import pytest

from sim_npu.gate.axes import pattern


@pytest.mark.parametrize(
    ("text", "shape", "axes"),
    [
        ("N N", (3, 3), {"N": 3}),
        ("N N", (3, 4), None),
        ("Hq Hkv", (8, 2), {"Hq": 8, "Hkv": 2}),
        ("... 2*half", (5, 6, 8), {"...": (5, 6), "half": 4}),
        ("... 2*half", (7,), None),
        ("experts+1 * 16", (9, 5, 16), {"experts": 8}),
        ("rows 1 | rows", (4,), {"rows": 4}),
        ("*lead width", (), None),
    ],
)
def test_a_pattern_binds_its_axes_or_none(text, shape, axes):
    sizes = {}
    assert pattern(text).bind(shape, sizes) == (axes is not None)
    assert sizes == (axes or {})
