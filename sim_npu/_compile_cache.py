"""Where compiled programs are kept between runs.

JAX's are kept only for the command and for `pytest --sim-npu`, as the library changes no setting.
"""

import contextlib
import functools
import grp
import itertools
import os
import pwd
import re
import stat
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_FOLDER, _SWITCH = "JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE"
_VOUCHED = "SIM_NPU_SAFE_CACHES"
_OFF = ("0", "f", "false", "n", "no", "off")
_DAMAGED = re.compile(r"Error reading persistent compilation cache entry for '([\w<>.-]+)'")


def enable() -> None:
    """Points JAX, before it is imported, at a folder under the user's cache directory.

    JAX's own variables win: `JAX_COMPILATION_CACHE_DIR` moves the cache, and
    `JAX_ENABLE_COMPILATION_CACHE=false` turns it off. Without a writable folder there is none.
    It holds code that we run, so one that another user could change is not used.
    """
    given = os.environ.get(_FOLDER)
    if os.environ.get(_SWITCH, "").lower() in _OFF or given == "":
        return
    if not (given and "://" in given):  # A bucket has no owner or mode to look at.
        try:
            real, exposure = _made(Path(given) if given else _home())
        except (OSError, RuntimeError) as error:
            return _turn_off(str(error)) if given else None
        if exposure:
            return _turn_off(f"{exposure}. Set {_FOLDER} to a new folder that is yours alone")
        if not (given or os.access(real, os.W_OK)):
            return
        os.environ[_FOLDER] = str(real)  # So that a link which changes later changes nothing.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    _heal_on_warning(Path(os.environ[_FOLDER]))


def triton_folder() -> Path | None:
    """For Triton kernels, unless none is to be had that only this user can change."""
    try:
        real, exposure = _made(_for_triton())
    except (OSError, RuntimeError):
        return None
    if exposure and sys.stderr:
        advice = "Set TRITON_CACHE_DIR to a new folder that is yours alone"
        print(f"sim-npu: Triton kernels are not cached: {exposure}. {advice}.", file=sys.stderr)
    return None if exposure else real


def vouchers() -> dict[str, str]:
    """For the environment of a user namespace, which shows root's folders as a stranger's."""
    with contextlib.suppress(OSError, RuntimeError):
        given = os.environ.get(_FOLDER, "")
        checked = map(_made, [_for_triton(), *[Path(given)] * os.path.isdir(given)])
        return {_VOUCHED: os.pathsep.join(str(real) for real, exposure in checked if not exposure)}
    return {}


def _for_triton() -> Path:
    given = os.environ.get("TRITON_CACHE_DIR")
    return Path(given, "sim-npu") if given else _home() / "triton"


def _home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sim-npu")


def _made(folder: Path) -> tuple[Path, str | None]:
    """Makes the folder. Returns where it really is, and why it is not safe if it is not."""
    folder = folder.absolute()
    for part in (*reversed(folder.parents), folder):
        if not part.exists():
            part.mkdir(mode=0o700, exist_ok=True)
    real = folder.resolve(strict=True)
    if str(real) in os.environ.get(_VOUCHED, "").split(os.pathsep):
        return real, None
    return real, next(_exposures(folder, real), None)


def _exposures(folder: Path, real: Path) -> Iterator[str]:
    """The ways in which a user other than this one or root could put a program in the cache."""
    mode = real.stat().st_mode
    if mode & (stat.S_IWGRP | stat.S_IWOTH):
        yield f"other users can write to {str(real)!r}"
    reachable = real.glob("*-cache") if mode & (stat.S_IXGRP | stat.S_IXOTH) else ()
    for path in itertools.chain((folder, *folder.parents, real, *real.parents), reachable):
        try:
            status = path.lstat()
        except FileNotFoundError:  # Another run has removed this entry.
            continue
        if status.st_uid not in (os.geteuid(), 0):
            yield f"another user owns {str(path)!r}"
        if _is_open(status):
            yield f"other users can write to {str(path)!r}"


def _is_open(status: os.stat_result) -> bool:
    """A link's mode means nothing, and in a sticky folder nobody can replace another's entry."""
    mode = status.st_mode
    if stat.S_ISLNK(mode) or (stat.S_ISDIR(mode) and mode & stat.S_ISVTX):
        return False
    return bool(mode & stat.S_IWOTH or (mode & stat.S_IWGRP and not _is_own_group(status.st_gid)))


@functools.cache
def _is_own_group(gid: int) -> bool:
    """Many systems give each user but root a group of their own, which can write their files."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return gid == user.pw_gid != 0 and {group.gr_name, *group.gr_mem} == {user.pw_name}


def _turn_off(reason: str) -> None:
    """For child processes too, which then have nothing to say."""
    os.environ[_SWITCH] = "false"
    if jax := sys.modules.get("jax"):
        jax.config.update(_SWITCH.lower(), False)
    if sys.stderr:
        print(f"sim-npu: the compile cache is not used: {reason}.", file=sys.stderr)


def _heal_on_warning(folder: Path) -> None:
    """JAX warns of a damaged entry and compiles afresh, but would never replace the file."""
    show = warnings.showwarning

    def heal(message: Any, *details: Any, **more: Any) -> None:
        if damaged := _DAMAGED.match(str(message)):
            with contextlib.suppress(OSError):
                for entry in folder.glob(f"{damaged[1]}-*-cache"):
                    entry.unlink(missing_ok=True)
                return
        show(message, *details, **more)

    warnings.showwarning = heal
