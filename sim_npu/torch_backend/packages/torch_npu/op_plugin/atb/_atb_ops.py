from sim_npu.torch_backend import absent


def _register_atb_extensions() -> None:
    """The ATB calls are there from the start."""


__getattr__ = absent.getter(__name__)
