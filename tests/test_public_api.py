"""The public names, parameters and flags are those in public_api.txt, and the manual shows them.

A module's names are those in its `__all__`. A class's members are those that the manual shows on a
page that names the class.

After a change that is meant, regenerate that file and review its diff:

    python tests/test_public_api.py
"""

import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import io
import re
import subprocess
import sys
from pathlib import Path

import sim_npu as npu
from sim_npu import cli

ROOT = Path(__file__).parents[1]
GENERATED = ("operators.md", "calls.md")
PINNED = Path(__file__).with_name("public_api.txt")
HEADER = "# What is public. To regenerate: python tests/test_public_api.py"


@functools.cache
def manual():
    """The words in each hand-written page's code, both inline and in blocks."""
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    texts = (page.read_text() for page in pages if page.name not in GENERATED)
    code = (" ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)) for text in texts)
    return [{*re.findall(r"\w+", each), *re.findall(r"--\w+", each)} for each in code]


def shown(*words):
    return any(page.issuperset(words) for page in manual())


def unshown(pins):
    """The pinned names, members and flags that the manual lacks."""
    reference = (ROOT / "docs/operators.md").read_text()
    for line in pins.splitlines():
        if found := re.match(r"(?:class|enum|def|constant|module) (\w+)|(\w+) is ", line):
            known = shown(owner := found[1] or found[2])
        elif found := re.match(r"    \.(\w+)", line):
            known, line = shown(owner, found[1]), owner + line.strip()
        elif line.startswith("operator "):
            known = f"\n## {line.split()[1]}\n" in reference
        else:
            known = not line.startswith("--") or shown(line) or shown(f"--no{line[2:]}")
        if not known:
            yield line


def parameters(function):
    """Names, order and kinds; `=` marks a parameter that has a default."""
    signature = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in signature.parameters.values()
        if each.name not in ("self", "cls") and not each.name.startswith("_")
    ]
    return str(inspect.Signature(bare)).replace("=0", "=")


def ours(thing):
    return getattr(thing, "__module__", "").startswith("sim_npu.")


def describe_class(name, kind):
    if issubclass(kind, enum.Enum):
        yield f"enum {name}"
        yield from (f"    {key} = {member.value!r}" for key, member in kind.__members__.items())
    else:
        has_signature = not issubclass(kind, Exception) or ours(kind.__init__)
        yield f"class {name}{parameters(kind) if has_signature else ''}"
    members = {}
    inherited = dir(npu.ops.Operator) if npu.ops.Operator in kind.__mro__[1:] else ()
    for base in filter(ours, reversed(kind.__mro__)):
        members |= vars(base)
    for key, member in sorted(members.items()):
        function = getattr(member, "__func__", member)
        if key.startswith("_") or key in inherited or not shown(name, key):
            continue
        if isinstance(member, property | functools.cached_property):
            yield f"    .{key}"
        elif inspect.isfunction(function) and ours(function):
            yield f"    .{key}{parameters(function)}"


def describe_module(name, seen):
    module = importlib.import_module(name)
    yield f"\n[{name}]"
    children = []
    for key in sorted(module.__all__):
        value = getattr(module, key)
        if inspect.ismodule(value):
            yield f"module {key}"
            children.append(f"{name}.{key}")
        elif not callable(value):
            yield f"constant {key}"
        elif value in npu.ops.operators():
            yield f"operator {key}"
        elif value in seen:
            yield f"{key} is {seen[value]}"
        else:
            seen[value] = f"{name}.{key}"
            if inspect.isclass(value):
                yield from describe_class(key, value)
            else:
                yield f"def {key}{parameters(value)}"
    for child in children:
        yield from describe_module(child, seen)


def flags_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert cli.main([command, "--help"]) == 0
    listed = out.getvalue().partition("\nFlags:\n")[2]
    return sorted(re.findall(r"^  --(?:\[no\])?(\w+)", listed, re.MULTILINE))


def surface():
    lines = [HEADER, *describe_module("sim_npu", {})]
    for operator in sorted(filter(ours, npu.ops.operators()), key=lambda kind: kind.__name__):
        lines.append(f"\n[operator {operator.__name__}]")
        lines += (field.name for field in dataclasses.fields(operator))
    for command in cli.COMMANDS:
        lines.append(f"\n[sim-npu {command}]")
        lines += (f"--{flag}" for flag in flags_of(command))
    return "\n".join(lines) + "\n"


def test_the_public_surface_is_as_pinned():
    hint = "If the change is meant, run: python tests/test_public_api.py"
    assert surface() == PINNED.read_text(), hint


def test_the_manual_shows_all_that_is_pinned():
    hint = "Document each, or take it out of `__all__` or the command's flags."
    assert list(unshown(PINNED.read_text())) == [], hint


def test_what_the_manual_lacks_is_found():
    pins = "class Device()\n    .empty()\n    .shh()\ndef secret()\n--chip\n--hush\noperator X"
    assert list(unshown(pins)) == ["Device.shh()", "def secret()", "--hush", "operator X"]


def test_help_shows_lists_as_they_are_typed(capsys):
    cli.main(["fit", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "(default: 1,16,128)" in text
    assert "[]" not in text and "repeat this option" not in text


def test_an_operator_is_found_by_name_whatever_has_been_imported():
    script = "import sim_npu; sim_npu.ops.from_json('DeepseekAttention', {})"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    PINNED.write_text(surface())
