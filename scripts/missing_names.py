"""Lists the device's names that a client's source uses and the stand-in lacks.

    python scripts/missing_names.py [PACKAGE_OR_FOLDER] [--json]

The client, by default the installed vLLM-Ascend, is read and never imported. So the list has names
on paths that no run may take, such as other chips', and lacks those that are computed.
"""

import argparse
import ast
import importlib
import importlib.util
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import sim_npu


class Use(NamedTuple):
    name: str
    file: str
    line: int


class Names:
    """The dotted names in one file, with its imports and plain aliases resolved."""

    def __init__(self, tree: ast.AST) -> None:
        self.nodes = list(ast.walk(tree))
        self.imports = [each for node in self.nodes for each in _imports(node)]
        self.aliases = {alias: meaning for alias, meaning, _, _ in self.imports}
        for node in self.nodes:
            match node:
                case ast.Assign([ast.Name(alias)], value) if meaning := self.dotted(value):
                    self.aliases.setdefault(alias, meaning)

    def dotted(self, node: ast.AST) -> str | None:
        match node:
            case ast.Name(name):
                return self.aliases.get(name)
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]
            ):
                return (start := self.dotted(owner)) and f"{start}.{name}"
            case ast.Call(function, [ast.Constant(str(name))]):
                return name if self.dotted(function) == "importlib.import_module" else None
        return None

    def __iter__(self) -> Iterator[tuple[str, int]]:
        yield from ((name, line) for _, _, name, line in self.imports)
        for node in self.nodes:
            assigned = isinstance(getattr(node, "ctx", None), ast.Store)
            if not (assigned or isinstance(node, ast.Name)) and (name := self.dotted(node)):
                yield name, node.lineno


def _imports(node: ast.AST) -> Iterator[tuple[str, str, str, int]]:
    """Each alias that a statement binds, what it stands for, what is imported, and the line."""
    match node:
        case ast.Import(names):
            for each in names:
                meaning = each.name if each.asname else each.name.partition(".")[0]
                yield each.asname or meaning, meaning, each.name, each.lineno
        case ast.ImportFrom(module, names, level=0):
            for each in names:
                name = f"{module}.{each.name}".removesuffix(".*")
                yield each.asname or each.name, name, name, each.lineno


def uses(folder: Path) -> Iterator[Use]:
    for path in sorted(folder.rglob("*.py")):
        try:
            tree = ast.parse(path.read_bytes(), path)
        except (OSError, SyntaxError, ValueError) as error:
            print(f"Skipped {path}: {error}", file=sys.stderr)
            continue
        found = sorted(set(Names(tree)), key=lambda each: each[1])
        yield from (Use(name, path.relative_to(folder).as_posix(), line) for name, line in found)


def stand_ins() -> dict[str, object]:
    """What stands in for the device's modules and namespaces, by the names that clients write."""
    sim_npu.torch_backend.install()
    import torch

    from sim_npu.torch_backend import absent
    from sim_npu.torch_backend.calls import extension, overloads

    found: dict[str, object] = {"torch.npu": torch.get_device_module("npu")}
    found |= {f"torch.ops.{name}": getattr(torch.ops, name) for name in overloads.NAMESPACES}
    found |= {name: importlib.import_module(name) for name in absent.PACKAGES}
    # Importing the extension by its name would import the plug-in first.
    specs = (finder.find_spec(extension.MODULE, []) for finder in sys.meta_path)
    spec = next(filter(None, specs))
    found[extension.MODULE] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return found


def lack(name: str, ours: dict[str, object]) -> tuple[str, str] | None:
    """The first part of a name that cannot be used, and why."""
    root = next((each for each in ours if f"{name}.".startswith(f"{each}.")), None)
    if root is None:
        package = name.partition(".")[0]
        present = not package or package in sys.modules or importlib.util.find_spec(package)
        return None if present else (package, "not installed")
    owner, reached = ours[root], root
    for part in name.removeprefix(root).split(".")[1:]:
        reached = f"{reached}.{part}"
        if not hasattr(owner, part):
            return reached, "absent"
        owner = getattr(owner, part)
        if getattr(owner, "__module__", "") == "sim_npu.torch_backend.absent":
            return reached, "refuses"
    return None


def missing(folder: Path) -> list[dict[str, str]]:
    ours, rows = stand_ins(), dict[str, dict[str, str]]()
    for name, file, line in uses(folder):
        if (found := lack(name, ours)) and found[0] != folder.name:
            row = {"name": found[0], "state": found[1], "first_use": f"{file}:{line}"}
            rows.setdefault(found[0], row)
    return [rows[name] for name in sorted(rows)]


def source_of(client: str) -> Path | None:
    spec = importlib.util.find_spec(client) if client.isidentifier() else None
    places = spec and spec.submodule_search_locations
    folder = Path(next(iter(places)) if places else client)
    return folder.resolve() if any(folder.rglob("*.py")) else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("client", nargs="?", default="vllm_ascend", help="a package, or a folder")
    parser.add_argument("--json", action="store_true", help="print one JSON list")
    options = parser.parse_args()
    if (folder := source_of(options.client)) is None:
        parser.error(f"{options.client} is neither an installed package nor a folder of Python.")
    rows = missing(folder)
    if options.json:
        print(json.dumps(rows, indent=1))
        return
    width = max((len(row["name"]) for row in rows), default=0)
    for row in rows:
        print(f"{row['name']:{width}}  {row['state']:13}  {row['first_use']}")
    print(f"Missing names: {len(rows)}")


if __name__ == "__main__":
    main()
