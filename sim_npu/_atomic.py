"""Writing a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

__all__ = ["check_writable", "write_atomically"]


def check_writable(path: str | Path) -> None:
    """Refuses a destination that cannot be written, so that callers can do so before long work."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"{path}: exists and is not a regular file. Choose another name.")
    if not target.parent.is_dir():
        raise ValueError(f"{path}: there is no directory {target.parent}. Create it first.")
    if not all(os.access(each, os.W_OK) for each in (target.parent, target) if each.exists()):
        raise ValueError(f"{path}: no permission to write there. Choose another place.")


@contextlib.contextmanager
def write_atomically(path: str | Path) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` if the block succeeds, and vanishes otherwise.

    A symbolic link is followed, and an existing file keeps its permissions.
    """
    check_writable(path)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".sim-npu-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, draft, str(draft)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        draft.unlink(missing_ok=True)
