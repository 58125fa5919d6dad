def _register_atb_extensions() -> None:
    """The ATB calls are there from the start."""
