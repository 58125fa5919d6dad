"""Clients build the real package's extension ahead of a capture. There is none to build here."""


class _Builder:
    def load(self) -> None:
        pass


comm_context_op_builder = _Builder()
