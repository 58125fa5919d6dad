"""Writes small dumps in the form of msProbe's."""

import json
import sys
import types
from unittest import mock

import torch


def _rebuild_npu_tensor(*_):
    raise AssertionError("A dump's tensors are read without torch_npu.")


class _OnDevice:
    """Pickles as a tensor on a real device does: by a function of torch_npu's, with its format."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce_ex__(self, protocol):
        return _rebuild_npu_tensor, (*self.tensor.__reduce_ex__(protocol)[1][:6], 2)


def save_as_a_device_does(tensor, path):
    name = _rebuild_npu_tensor.__module__ = "torch_npu.utils.storage"
    storage = types.SimpleNamespace(_rebuild_npu_tensor=_rebuild_npu_tensor)
    with mock.patch.dict(sys.modules, {name: storage, "torch_npu": storage}):
        torch.save(_OnDevice(tensor), path)


class Writer:
    """One step of one rank. Tensors count as the device's, unless they are marked `on_host`."""

    def __init__(self, folder, *, task="tensor", level="L1"):
        self.folder, self.data = folder, {}
        self.header = {"task": task, "level": level, "framework": "pytorch"}
        self.header["dump_data_dir"] = "/on/another/machine/dump_tensor_data"
        (folder / "dump_tensor_data").mkdir(parents=True)

    def add(self, call, outputs, /, *args, **kwargs):
        """Gives the entry's name."""
        name = f"{call}.{sum(x.startswith(f'{call}.') for x in self.data)}.forward"
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        self.data[name] = {
            "input_args": self._record(args, f"{name}.input"),
            "input_kwargs": {
                key: {"type": f"torch.{key}", "value": str(x)}
                if key in ("dtype", "device") and x is not None
                else self._record(x, f"{name}.kwargs.{key}")
                for key, x in kwargs.items()
            },
            "output": self._record(outputs, f"{name}.output"),
        }
        return name

    def write(self):
        text = json.dumps(self.header | {"data": self.data}, indent=1)
        (self.folder / "dump.json").write_text(text)
        return self.folder

    def _record(self, value, name):
        match value:
            case None:
                return None
            case tuple() | list():
                return [self._record(each, f"{name}.{at}") for at, each in enumerate(value)]
            case slice():
                return {"type": "slice", "value": [value.start, value.stop, value.step]}
            case bool() | int() | float() | str():
                return {"type": type(value).__name__, "value": value}
            case torch.Tensor():
                return self._tensor(value, f"{name}.pt")
        return {}

    def _tensor(self, tensor, file):
        record = {"type": "torch.Tensor", "dtype": str(tensor.dtype), "shape": list(tensor.shape)}
        if tensor.numel():
            values = (tensor.abs() if tensor.is_complex() else tensor).double()
            record |= {"Max": values.max().item(), "Min": values.min().item()}
            record["Norm"] = values.norm().item()
            if self.header["task"] == "tensor":
                record["data_name"] = file
                save = torch.save if hasattr(tensor, "on_host") else save_as_a_device_does
                save(tensor.detach().contiguous().clone(), self.folder / "dump_tensor_data" / file)
        return record


def write_example(folder, **header):
    """A product and an activation in a module, with the files that say where they were called."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 64, generator=generator).bfloat16() for rows in (4, 32))
    writer, module = Writer(folder, **header), "Module.mlp.Mlp.forward.0"
    y = (x.double() @ weight.double().T).bfloat16()
    z = (y.double() * y.double().sigmoid()).bfloat16()
    names = writer.add("Functional.linear", y, x, weight, None), writer.add("Functional.silu", z, y)
    writer.data[module] = writer.data[names[1]]
    frames = [
        "File /env/site-packages/torch/nn/modules/linear.py, line 134, in forward, \n return ...",
        "File /home/me/model.py, line 12, in forward, \n return F.silu(self.up(x))",
    ]
    (folder / "stack.json").write_text(json.dumps({"0": [names, frames]}))
    (folder / "construct.json").write_text(json.dumps(dict.fromkeys(names, module)))
    return writer.write()
