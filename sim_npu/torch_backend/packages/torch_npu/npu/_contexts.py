"""Contexts that a program makes once and enters many times."""

import threading
from contextlib import AbstractContextManager
from typing import Any


class Reusable:
    """It can be entered again, inside itself, and by several threads at once."""

    def _context(self) -> AbstractContextManager[Any]:
        """A new one for each entry."""
        raise NotImplementedError

    def _entries(self) -> list[AbstractContextManager[Any]]:
        return vars(self).setdefault("_open", {}).setdefault(threading.get_ident(), [])

    def __enter__(self) -> Any:
        (context := self._context()).__enter__()
        self._entries().append(context)

    def __exit__(self, *error: Any) -> None:
        self._entries().pop().__exit__(*error)
