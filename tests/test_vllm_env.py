"""What the installer of vLLM decides without installing anything."""

import platform

import pytest
import vllm_env as script


@pytest.mark.parametrize(
    ("system", "machine", "libc", "said"),
    [
        ("Darwin", "arm64", ("", ""), "Triton, which has no wheel.*macOS on arm64"),
        ("Linux", "ppc64le", ("glibc", "2.36"), "no wheel.*ppc64le"),
        ("Linux", "x86_64", ("", ""), "no wheel.*without glibc"),
        ("Linux", "x86_64", ("glibc", "2.17"), "no wheel.*glibc 2.17"),
        ("Linux", "x86_64", ("glibc", "2.36"), "pip was started"),
        ("Linux", "aarch64", ("glibc", "2.28"), "pip was started"),
    ],
)
def test_a_system_without_triton_is_named_before_pip_runs(monkeypatch, system, machine, libc, said):
    def pip(*_):
        raise SystemExit("pip was started")

    monkeypatch.setattr(script, "pip", pip)
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(platform, "libc_ver", lambda: libc)
    with pytest.raises(SystemExit, match=said):
        script.main("0.35.0", "0.35.0rc1")


def test_a_default_is_set_only_for_a_plugin_that_lacks_it(tmp_path):
    (tmp_path / "vllm_ascend").mkdir()
    source, defaults = tmp_path / "vllm_ascend/platform.py", tmp_path / "vllm_defaults.pth"
    source.touch()
    script.set_defaults(tmp_path)
    assert 'setdefault("VLLM_USE_AOT_COMPILE", "0")' in defaults.read_text()
    source.write_text("NAME = 'VLLM_USE_MEGA_AOT_ARTIFACT'")
    script.set_defaults(tmp_path)
    assert not defaults.exists()
