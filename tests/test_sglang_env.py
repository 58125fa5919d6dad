"""How the installer of SGLang gets its kernel package. Every source here is a tiny fake."""

import http.server
import os
import socket
import subprocess
import sys
import threading

import pytest
import sglang_env
import sglang_kernels
from sglang_kernels import IN_CHECKOUT, NAME, Unavailable, install


def git(folder, *words):
    who = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    return subprocess.check_output(["git", "-C", folder, *who, *words], text=True).strip()


def write(root, edition):
    package = root / IN_CHECKOUT
    (package / "norm").mkdir(parents=True, exist_ok=True)
    (package / "__init__.py").write_text(f"LIBRARY = 'lib{NAME}.so'")
    (package / "norm/edition.py").write_text(edition)
    (package / f"lib{NAME}.so").touch()
    (package.parent / "setup.py").write_text("raise SystemExit('It was run.')")
    return root


def edition(site):
    return (site / NAME / "norm/edition.py").read_text()


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """An empty environment, in which neither the default source nor pip can be reached."""
    (site := tmp_path / "the site").mkdir()
    monkeypatch.setattr(sglang_kernels, "TESTED", (tmp_path / "default").as_uri())
    monkeypatch.setattr(sglang_env, "HOME", tmp_path)
    monkeypatch.setattr(sglang_env, "SITE", site)
    monkeypatch.setattr(sglang_env, "check_system", lambda _: None)
    monkeypatch.setattr(sglang_env, "pip", lambda *_: pytest.fail("pip was started"))
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)
    return site


@pytest.fixture
def repository(tmp_path):
    """The edition "old" is tagged v1, and "new" follows it."""
    root = write(tmp_path / "a repository", "old")
    for words in ("init -q", "add .", "commit -qm old", "tag v1", "branch feature/old"):
        git(root, *words.split())
    git(write(root, "new"), "commit", "-qam", "new")
    return root


@pytest.mark.parametrize("inside", ["", "python", f"python/{NAME}/", IN_CHECKOUT])
def test_only_the_python_of_a_folder_is_copied(site, tmp_path, inside):
    write(tmp_path / "my work@2", "mine")
    install(f"my work@2/{inside}", site)
    files = {str(x.relative_to(site)) for x in site.rglob("*") if x.is_file()}
    assert files == {f"{NAME}/{name}" for name in ("__init__.py", "norm/edition.py", "SOURCE")}


def test_a_url_may_name_a_revision(site, repository):
    old, url = git(repository, "rev-parse", "v1"), f"file://{repository}"
    for revision in (old, old[:8], "v1", "feature/old"):
        install(f"{url}@{revision}", site)
        assert edition(site) == "old"
        install(f"git+{url}", site)
        assert edition(site) == "new"


def test_the_copy_follows_its_source(site, tmp_path, repository):
    mine = write(tmp_path / "mine", "first")
    (mine / IN_CHECKOUT / "gone.py").touch()
    install("mine", site)
    write(mine, "edited")
    install("", site)
    assert edition(site) == "first"
    install("mine", site)
    assert edition(site) == "edited"
    install(repository.as_uri(), site)
    assert edition(site) == "new" and not (site / NAME / "gone.py").exists()
    repository.rename(tmp_path / "default")
    install(repository.as_uri(), site)  # It is not asked again.
    assert edition(site) == "new"


def test_the_default_serves_an_empty_environment(site, tmp_path, repository):
    repository.rename(tmp_path / "default")
    install("", site)
    assert edition(site) == "new"


def test_a_bad_source_is_explained_and_leaves_the_old_copy(site, tmp_path, repository):
    install(str(repository), site)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/__init__.py").touch()
    for source, said in {
        "nowhere": "neither a folder nor a git URL",
        f"{repository}@v1": "write file:///FOLDER@REVISION",
        "other": "not that package",
        f"{repository.as_uri()}@v2": "git said.*v2",
        f"{repository.as_uri()}@--all": "neither a folder nor a git URL",
    }.items():
        with pytest.raises(Unavailable, match=said):
            install(source, site)
    assert edition(site) == "new" and os.listdir(site) == [NAME]


def test_a_closed_port_ends_the_script_before_pip_and_a_rerun_works(site, tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/kernels.git"
        with pytest.raises(SystemExit, match=f"(?s){url}.*Set SGL_KERNEL_NPU") as caught:
            sglang_env.main("0.5.23", url)
    assert (tmp_path / "no-kernels.txt").read_text() == caught.value.code
    mine = str(write(tmp_path / "mine", "mine"))
    with pytest.raises(pytest.fail.Exception, match="pip was started"):
        sglang_env.main("0.5.23", mine)
    installed = []
    monkeypatch.setattr(sglang_env, "install_packages", installed.append)
    for version in ("0.5.23", "0.5.23", "0.5.24"):
        sglang_env.main(version, mine)
    assert installed == ["0.5.23", "0.5.24"] and edition(site) == "mine"


@pytest.mark.parametrize("target", ["sglang", "test-clients"])
@pytest.mark.parametrize("exported", [False, True])
def test_make_gives_the_source_to_the_installer_and_hides_it_from_sglang(
    tmp_path, monkeypatch, target, exported
):
    (tmp_path / "bin").mkdir()
    for tool in ("pip", "python", "sim-npu"):
        (fake := tmp_path / "bin" / tool).write_text(
            f'#!/bin/sh\necho "{tool} $3"; env | grep SGL_; :'
        )
        fake.chmod(0o755)
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    source = ["SGL_KERNEL_NPU=my kernels"]
    homes = [f"{name}_VENV={tmp_path}" for name in ("SGLANG", "CLIENTS")]
    make = ["make", "-sC", sglang_env.ROOT, target, f"PYTHON={sys.executable}", *homes]
    make.append(f"--old-file={tmp_path}/.installed-clients")
    command = ["env", *source, *make] if exported else [*make, *source]
    said = subprocess.check_output(command, text=True).splitlines()
    assert "python my kernels" in said and any(line.startswith("sim-npu") for line in said)
    assert source[0] not in said


def test_a_server_that_never_answers_is_given_up(site, monkeypatch):
    monkeypatch.setattr(sglang_kernels, "SECONDS_TO_ANSWER", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/kernels.git"
        with pytest.raises(Unavailable, match="no answer"):
            install(url, site)


def test_nobody_is_asked_for_a_password(site, tmp_path, monkeypatch):
    class Locked(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="kernels"')
            self.end_headers()

    (ask := tmp_path / "ask").write_text("#!/bin/sh\ntouch asked\n")
    ask.chmod(0o755)
    monkeypatch.setenv("GIT_ASKPASS", str(ask))
    monkeypatch.setenv("SSH_ASKPASS", str(ask))
    with http.server.HTTPServer(("127.0.0.1", 0), Locked) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with pytest.raises(Unavailable, match="git said"):
                install(f"http://127.0.0.1:{server.server_port}/kernels.git", site)
        finally:
            server.shutdown()
    assert not (tmp_path / "asked").exists()
