"""Copies the Python of SGLang's kernel package, which has no release, from a folder or with git.

Nothing of it is built or run: its `setup.py` wants the real `torch_npu`, and its library CANN.
"""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

NAME = "sgl_kernel_npu"
IN_CHECKOUT = f"python/{NAME}/{NAME}"
TESTED = (
    "https://github.com/sgl-project/sgl-kernel-npu.git@f425bdf1e191a7682296d3b2ed0b927d4e37d671"
)
SECONDS_TO_ANSWER, SECONDS_TO_FETCH = 20, 600

_URL = re.compile(r"(?:git\+)?(?P<url>(?:\w+://[^/]*/|[^/:]+:)[^@]+)(?:@(?P<revision>[^-].*))?")
_NO_PROMPTS = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "GCM_INTERACTIVE": "never",
    "SSH_ASKPASS_REQUIRE": "never",
}


class Unavailable(Exception):
    """The source does not give the package."""


def git(repository: Path, *words: str, seconds: float = SECONDS_TO_FETCH) -> None:
    """It runs in a session of its own, where not even ssh finds a terminal to ask on."""
    if not shutil.which("git"):
        raise Unavailable("git is not installed.")
    with subprocess.Popen(
        ["git", f"--git-dir={repository}", *words],
        env=os.environ | _NO_PROMPTS,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            said = process.communicate(timeout=seconds)[1]
        except subprocess.TimeoutExpired:
            raise Unavailable(f"git had no answer in {seconds} seconds.") from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise Unavailable(f"git said: {said.strip()}")


def download(url: str, revision: str, scratch: Path) -> Path:
    repository, archive = scratch / "git", scratch / "package.zip"
    git(repository, "init", "--bare")
    git(repository, "ls-remote", "--", url, "HEAD", seconds=SECONDS_TO_ANSWER)
    if re.fullmatch("[0-9a-f]{4,39}", revision):  # A server cannot be asked for a short hash.
        git(repository, "fetch", "--quiet", "--tags", "--", url, "refs/heads/*:refs/heads/*")
    else:
        git(repository, "fetch", "--quiet", "--depth=1", "--", url, revision)
        revision = "FETCH_HEAD"
    git(repository, "archive", f"--output={archive}", revision, IN_CHECKOUT)
    shutil.unpack_archive(archive, scratch)
    return scratch


def package_in(folder: Path) -> Path:
    """`folder` is a checkout's root, the package itself, or any folder between the two."""
    for each in (folder / IN_CHECKOUT, folder / NAME / NAME, folder / NAME, folder):
        if (first := each / "__init__.py").is_file() and NAME.encode() in first.read_bytes():
            return each
    raise Unavailable(f"It is not that package, nor a checkout with {IN_CHECKOUT}/__init__.py.")


def install(source: str, site: Path) -> None:
    """A folder is copied each time, a URL once. With no source, what is there stays.

    The old copy is replaced only when the new one is whole.
    """
    target, record = site / NAME, site / NAME / "SOURCE"
    if record.is_file() and not source:
        return
    source = source or TESTED
    folder = Path(os.path.expanduser(source))
    with tempfile.TemporaryDirectory(dir=site) as name:
        scratch = Path(name)
        if not os.path.isdir(folder):
            if not (parts := _URL.fullmatch(source)):
                raise Unavailable(
                    "It is neither a folder nor a git URL. For a revision of a local repository, "
                    "write file:///FOLDER@REVISION."
                )
            if record.is_file() and record.read_text() == source:
                return
            folder = download(parts["url"], parts["revision"] or "HEAD", scratch)
        package, fresh = package_in(folder), scratch / "fresh"
        for file in package.rglob("*.py"):
            copy = fresh / file.relative_to(package)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        (fresh / record.name).write_text(source)
        if target.exists():
            target.rename(scratch / "old")
        fresh.rename(target)
