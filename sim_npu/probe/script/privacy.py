"""Keeps the names of hosts, users and files out of what is saved."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import socket

MOST_CHARACTERS = 800
PRIVATE_PATTERNS = (
    r"""(?:'[^'\n]*[/\\][^'\n]*'|"[^"\n]*[/\\][^"\n]*")""",
    r"\S*[/\\](?:.*[/\\])?\S*",  # To the line's last slash, since a path may hold spaces.
    r"\S+@\S+",
    r"\b\d{1,3}(?:\.\d{1,3}){3}\b",
    r"(?<![\w:])(?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{0,4}(?![\w:])",
    r"\b[\w.-]*[a-z][\w.-]*:\d{2,5}\b",
)


def private_names() -> list[str]:
    """Nothing is looked up on the network, so a host's domain goes with the word that holds it."""
    names = [os.environ.get(key, "") for key in ("USER", "LOGNAME", "SUDO_USER", "HOSTNAME")]
    names += [socket.gethostname().partition(".")[0], os.path.basename(os.path.expanduser("~"))]
    with contextlib.suppress(KeyError):
        names.append(pwd.getpwuid(os.getuid()).pw_name)
    return " ".join(names).split()


def without_names(text: str) -> str:
    for name in private_names():
        text = re.sub(rf"(?i)\S*(?<![^\W_]){re.escape(name)}(?![^\W_])\S*", "...", text)
    return text


def scrubbed(text: str) -> str:
    """The start of an error's text, on one line."""
    if len(text) > 2 * MOST_CHARACTERS:  # Half a name would not be recognised.
        text = text[: 2 * MOST_CHARACTERS].rpartition(" ")[0]
    for pattern in PRIVATE_PATTERNS:
        text = re.sub(pattern, "...", text, flags=re.IGNORECASE)
    return " ".join(without_names(text).split())[:MOST_CHARACTERS]
