"""Lets PyPI's torchvision, a CUDA build, be imported beside a CPU build of PyTorch.

Its compiled operators then fail to load, which it survives except where it registers shape
functions for two of them. Our clients use only its transforms, so declaring those two is enough.
`environment.py` copies this file into an environment that needs it.
"""

import sys


class _BeforeTorchvision:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "torchvision._meta_registrations":
            import torch

            for operator in ("nms", "qnms"):
                schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
                torch.library.define(f"torchvision::{operator}", schema)


sys.meta_path.insert(0, _BeforeTorchvision())
