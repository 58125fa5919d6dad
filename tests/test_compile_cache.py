"""Compiled programs are kept only where no other user can change them."""

import grp
import os
import pwd
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest

from sim_npu import _compile_cache

FOLDER, SWITCH = "JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE"


@pytest.fixture
def enable(monkeypatch, capsys):
    """Gives the folder that JAX would use, if any, and what was said."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    monkeypatch.delitem(sys.modules, "jax", raising=False)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)

    def call(**settings):
        monkeypatch.setattr(os, "environ", plain | {k: str(v) for k, v in settings.items()})
        _compile_cache.enable()
        used = None if SWITCH in os.environ else os.environ.get(FOLDER)
        return used, capsys.readouterr().err

    return call


def made(path, mode):
    path.mkdir()
    path.chmod(mode)
    return path


def test_a_new_cache_is_private_whatever_the_umask(enable, tmp_path):
    before, folder = os.umask(0), tmp_path / "new/sim-npu"
    try:
        assert enable(XDG_CACHE_HOME=folder.parent) == (str(folder), "")
    finally:
        os.umask(before)
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("mode", [0o777, 0o770, 0o1777])
def test_an_open_folder_is_not_used(enable, tmp_path, mode):
    folder = made(tmp_path / "sim-npu", mode)
    for used, said in enable(XDG_CACHE_HOME=tmp_path), enable(**{FOLDER: folder}):
        assert used is None and said.count("\n") == 1 and f"can write to '{folder}'" in said
    assert enable(XDG_CACHE_HOME=tmp_path, **{SWITCH: "false"}) == (None, "")
    folder.chmod(0o755)
    assert enable(**{FOLDER: folder}) == (str(folder), "")


def test_a_folder_that_others_could_swap_is_not_used(enable, tmp_path):
    above = made(tmp_path / "above", 0o777)
    used, said = enable(XDG_CACHE_HOME=above / "mine")
    assert used is None and f"can write to '{above}'" in said
    above.chmod(0o1777)
    assert enable(XDG_CACHE_HOME=above / "mine") == (str(above / "mine/sim-npu"), "")


def test_a_link_is_judged_by_where_it_leads_and_where_it_lies(enable, tmp_path):
    above, private = made(tmp_path / "above", 0o777), made(tmp_path / "private", 0o700)
    (tmp_path / "inwards").symlink_to(made(above / "cache", 0o700))
    (above / "outwards").symlink_to(private)
    (tmp_path / "sound").symlink_to(private)
    for link in tmp_path / "inwards", above / "outwards":
        assert enable(**{FOLDER: link})[0] is None
    assert enable(**{FOLDER: tmp_path / "sound"}) == (str(private), "")


def test_an_open_program_matters_only_where_others_can_reach_it(enable, tmp_path):
    folder = made(tmp_path / "cache", 0o755)
    (folder / "jit_f-1-cache").touch()
    (folder / "jit_f-1-cache").chmod(0o666)
    assert "jit_f-1-cache" in enable(**{FOLDER: folder})[1]
    folder.chmod(0o700)
    assert enable(**{FOLDER: folder}) == (str(folder), "")


def test_another_users_folder_is_not_used(enable, tmp_path, monkeypatch):
    folder = made(tmp_path / "cache", 0o755)
    if user := os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: user + 1)
    else:
        os.chown(folder, 12345, -1)
    used, said = enable(**{FOLDER: folder})
    assert used is None and f"another user owns '{folder}'" in said


@pytest.mark.parametrize(
    ("name", "members", "own"), [("me", [], True), ("me", ["you"], False), ("staff", [], False)]
)
def test_a_group_of_one_is_no_other_user(monkeypatch, name, members, own):
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="me", pw_gid=7))
    monkeypatch.setattr(grp, "getgrgid", lambda _: SimpleNamespace(gr_name=name, gr_mem=members))
    assert _compile_cache._is_own_group.__wrapped__(7) == own


def test_the_command_leaves_an_open_folder_empty(tmp_path):
    folder = made(tmp_path / "cache", 0o777)
    settings = {FOLDER: str(folder), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [sys.executable, "-m", "sim_npu", "run", "--op=SwiGlu"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0 and not any(folder.iterdir())


def test_a_damaged_program_is_removed(enable, tmp_path):
    for name in ("jit_f-1-cache", "jit_g-2-cache"):
        (tmp_path / name).touch()
    enable(**{FOLDER: tmp_path})
    warnings.warn("Error reading persistent compilation cache entry for 'jit_f': x", stacklevel=1)
    assert [each.name for each in tmp_path.iterdir()] == ["jit_g-2-cache"]
