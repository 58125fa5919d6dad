"""Limits that are too large for the contract suite to launch, at and just past their edge."""

import dataclasses

import pytest

import sim_npu as npu
from sim_npu import ops, testing


def test_mla_takes_a_batch_of_8192_and_no_more(device):
    params = ops.MultiLatentAttention(head_num=16, kv_head_num=1, cache_mode="krope_ctkv")
    sample = testing.to_device(params, testing.make_inputs(params, lengths=[5, 5, 5]), device)

    def infer(batch):
        descs = [
            dataclasses.replace(each.desc, shape=(batch, *each.desc.shape[1:]))
            if at not in (2, 3)
            else each.desc
            for at, each in enumerate(sample)
        ]
        return npu.Operation(params, device).infer_shape(descs)

    assert infer(8192)[0].shape == (8192, 16, 512)
    with pytest.raises(npu.LaunchError) as caught:
        infer(8193)
    assert caught.value.rule == "mla.batch-limit"
