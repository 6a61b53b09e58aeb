"""Fails if a file uses a layer that is not below its own, or files use each other in a circle."""

import ast
import graphlib
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Uses = dict[Path, set[Path]]

PACKAGE = Path("python/recoup")
#: Each layer, and those right below it. It may also use whatever they may.
LAYERS = {
    "include": "",
    "src/os": "",
    "src/base": "include src/os",
    "src/graph": "src/base",
    "src/plan": "src/graph",
    "src/budget": "src/graph",
    "src/store": "src/graph",
    "src/device": "src/plan src/store",
    "src/history": "src/plan src/store src/budget",
    "src/tape": "src/device",
    "src/step": "src/tape src/history",
    "python/ext/base": "src/base",
    "python/ext/tape": "python/ext/base",
    "python/ext/types": "python/ext/tape src/store src/budget",
    "python/ext": "python/ext/types",
    "errors": "",
    "settings": "errors",
    "stats": "settings",
    "_json": "settings",
    "_pytorch": "settings",
    "_module_tree": "_pytorch",
    "blocks": "_module_tree",
    "_ranks": "_pytorch",
    "_devices": "_ranks",
    "_tape": "_devices",
    "_weights": "_tape",
    "_trained": "_weights",
    "_model": "_trained blocks",
    "profiles": "_model _json stats",
    "report": "profiles",
    "handle": "profiles",
    "flags": "handle",
    "compat": "handle",
    "fsdp": "handle",
    "checking": "handle",
    "estimating": "handle",
    "commands": "flags report checking estimating",
    "cli": "commands",
    "__main__": "cli",
}


def layer_of(file: Path) -> str:
    if PACKAGE in file.parents:
        return file.relative_to(PACKAGE).parts[0].removesuffix(".py")
    return next(str(folder) for folder in file.parents if str(folder) in LAYERS)


def allowed(layer: str) -> set[str]:
    return {layer}.union(*map(allowed, LAYERS[layer].split()))


def imports(file: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            base = file.parents[node.level - 1] if node.level else PACKAGE.parent
            module = base.joinpath(*(node.module or "").split("."))
            for path in (module, *(module / alias.name for alias in node.names)):
                if path != PACKAGE:
                    yield from filter(Path.exists, (Path(f"{path}.py"), path / "__init__.py"))


def includes(file: Path) -> Iterator[Path]:
    for name in re.findall(r'#include "(.+)"', file.read_text(encoding="utf-8")):
        roots = (file.parent, "include", "src", "python")
        yield next(path for root in roots if (path := Path(root, name)).exists())


def symbols(source: Path) -> dict[str, bool]:
    """For each, whether the file defines it or needs it."""
    folders = ("include", "src", "python", sysconfig.get_path("include"))
    with tempfile.NamedTemporaryFile(suffix=".o") as built:
        flags = ["-c", "-w", "-D_GNU_SOURCE", *(f"-I{folder}" for folder in folders)]
        subprocess.run(["cc", *flags, source, "-o", built.name], check=True)
        listing = subprocess.check_output(["nm", "-gP", built.name], text=True)
    return {name: kind != "U" for name, kind, *_ in map(str.split, listing.splitlines())}


def calls(sources: list[Path]) -> Uses:
    with ThreadPoolExecutor() as pool:
        found = dict(zip(sources, pool.map(symbols, sources), strict=True))
    homes = {name: file for file, names in found.items() for name in names if names[name]}
    return {file: {homes.get(name, file) for name in names} for file, names in found.items()}


def is_built_here(file: Path) -> bool:
    return file.suffix == ".c" and "windows" not in file.parts


def faults() -> Iterator[str]:
    native = [f for root in ("include", "src", "python/ext") for f in Path(root).rglob("*.[ch]")]
    modules = [file for file in PACKAGE.rglob("*.py") if file != PACKAGE / "__init__.py"]
    named = {f: set(includes(f)) for f in native} | {f: set(imports(f)) for f in modules}
    for file, used in named.items():
        for other in used:
            if layer_of(other) not in allowed(layer_of(file)):
                yield f"{file} uses {other}, which is not in a layer below it"
    for uses in (named, calls([file for file in native if is_built_here(file)])):
        graph = {
            f: {g for g in used if g != f and g.stem != "__init__"} for f, used in uses.items()
        }
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            yield "a circle: " + " <- ".join(map(str, error.args[1]))


if __name__ == "__main__":
    problems = list(faults())
    print(*problems, f"{len(problems)} faults in the layers", sep="\n")
    sys.exit(bool(problems))
