"""How many calls, of Python and of C, PyTorch's own operators cost. It does not vary with load."""

import cProfile
import pstats

import pytest

torch = pytest.importorskip("torch")

CASES = {
    "sum of two": (100, lambda x, y, host: x + y),
    "product": (125, lambda x, y, host: x @ y.T),
    "write in place": (65, lambda x, y, host: x.mul_(1)),
    "fill": (75, lambda x, y, host: x.zero_()),
    "empty": (65, lambda x, y, host: torch.empty(4, device="npu")),
    "cast": (120, lambda x, y, host: x.half()),
    "copy within": (80, lambda x, y, host: x.copy_(y)),
    "upload": (100, lambda x, y, host: x.copy_(host)),
    "download": (100, lambda x, y, host: host.copy_(x)),
}


def calls(function, *args):
    for _ in range(3):
        function(*args)
    (profile := cProfile.Profile()).runcall(function, *args)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("inference", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_an_operator_stays_cheap(case, inference):
    most, function = CASES[case]
    with torch.inference_mode(inference):
        host = torch.ones(2, 64)
        assert calls(function, host.npu(), host.npu(), host) <= most
