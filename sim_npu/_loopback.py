"""A network that has only loopback, for programs that listen on every interface.

`start` runs this file as a script, since a process with threads cannot enter a user namespace.
"""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

_NEW_USER, _NEW_NETWORK = 0x10000000, 0x40000000
_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1
_REQUEST = struct.Struct("16sH22x")
_READY = "ready\n"
_ADVICE = (
    "Allow user namespaces (the sysctl user.max_user_namespaces, and on Ubuntu "
    "kernel.apparmor_restrict_unprivileged_userns), or start the container with --network=none."
)


class Unavailable(OSError):
    """The system does not let this user make a network."""


def _control(request: int, interface: str, flags: int = 0) -> int:
    with socket.socket() as each:
        answer = fcntl.ioctl(each, request, _REQUEST.pack(os.fsencode(interface), flags))
    return _REQUEST.unpack(answer)[1]


def other_interfaces() -> list[str]:
    """Those that are up. Even a new network may have tunnels that are not."""
    names = (name for _, name in socket.if_nameindex() if name != "lo")
    return [name for name in names if _control(_GET_FLAGS, name) & _UP]


@contextlib.contextmanager
def start(
    argv: Sequence[str], env: Mapping[str, str] | None = None, stdout: int | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """`Popen`, in a new network. All that runs there is killed when the block or we have ended."""
    if sys.platform != "linux":
        raise Unavailable("Only Linux can give a program a network of its own.")
    ours, theirs = socket.socketpair()
    with ours, ours.makefile() as answers:
        with theirs:
            theirs.set_inheritable(True)
            script = [sys.executable, "-I", "-S", __file__, str(theirs.fileno())]
            child = subprocess.Popen([*script, *argv], env=env, stdout=stdout, close_fds=False)
        if (answer := answers.readline()) != _READY:
            child.wait()
            raise Unavailable(f"Cannot make a network for the program: {answer.strip()} {_ADVICE}")
        try:
            yield child
        finally:
            ours.shutdown(socket.SHUT_WR)
            answers.read()


def _enter() -> None:
    """A user who is not root needs a user namespace for it, and stays the same user in that."""
    user, group, unshare = os.geteuid(), os.getegid(), ctypes.CDLL(None, use_errno=True).unshare
    if unshare(_NEW_NETWORK):
        if unshare(_NEW_USER | _NEW_NETWORK):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _control(_SET_FLAGS, "lo", _UP)


def _kill_the_others() -> bool:
    """Whether this network had any other process."""
    network, found = os.readlink("/proc/self/ns/net"), False
    for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        with contextlib.suppress(OSError):
            if pid != os.getpid() and os.readlink(f"/proc/{pid}/ns/net") == network:
                os.kill(pid, signal.SIGKILL)
                found = True
    return found


def _leave_a_sweeper(line: socket.socket) -> None:
    """It is nobody's child, and waits for the `line` to close."""
    if first := os.fork():
        os.waitpid(first, 0)
        return
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `pkill -f` takes it for the program.
        if not os.fork():
            with contextlib.suppress(OSError):
                line.recv(1)
            while _kill_the_others():
                pass
    finally:
        os._exit(0)


def _main(descriptor: str, *argv: str) -> None:
    with socket.socket(fileno=int(descriptor)) as line:
        try:
            _enter()
        except OSError as error:
            if other_interfaces() or not _control(_GET_FLAGS, "lo") & _UP:
                line.sendall(f"{error.strerror}.\n".encode())
                return
        else:
            _leave_a_sweeper(line)
        line.sendall(_READY.encode())
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and `exec` keeps that.
        signal.signal(number, signal.SIG_DFL)
    os.execv(argv[0], argv)


if __name__ == "__main__":
    _main(*sys.argv[1:])
