"""Which arguments of PyTorch's operators are indices, and which elements they pick."""

import pytest

torch = pytest.importorskip("torch")

from sim_npu.torch_backend.tensors import picks  # noqa: E402


def test_only_arguments_that_steer_addresses_are_indices():
    """What an operator writes is never its index."""
    found = {}
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("aten::"):
            name = schema.name.removeprefix("aten::").strip("_")
            tensors = [each for each in schema.arguments if "Tensor" in str(each.type)]
            indices = picks.indices_of(name, [each.name for each in tensors])
            assert not indices & {x.name for x in tensors if x.is_write}, schema
            found.setdefault(name, set()).update(indices)
    assert found["gather"] == found["put"] == found["index_add"] == {"index"}
    assert found["embedding_bag"] == {"indices", "offsets"}
    assert found["nll_loss_backward"] == {"target"} and found["bincount"] == {"self"}
    assert found["masked_select"] == {"mask"} and found["searchsorted"] == {"sorter"}
    assert not found["mse_loss"] | found["masked_fill"] | found["where"] | found["sort"]
