"""The calls that no `TorchCall` can state. Importing a module defines them in `torch.ops`."""
