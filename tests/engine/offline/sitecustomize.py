"""Refuses every address but loopback. The plug-in learns its own by aiming a socket at 8.8.8.8."""

import errno
import sys


def _refuse(event, args):
    if event == "socket.connect" and isinstance(address := args[1], tuple):
        host = address[0]
        if not (host.startswith("127.") or host in ("localhost", "::1")):
            raise OSError(errno.ENETUNREACH, f"These tests do not connect to {host}")


sys.addaudithook(_refuse)
