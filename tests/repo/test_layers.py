"""The source's layering: includes run one way, no backend includes another, and PTX stays in one folder."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = sorted(
    path.relative_to(ROOT).as_posix()
    for folder in ("include", "src", "python")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in {".h", ".cpp", ".cu", ".cuh"}
)

# Each layer, and those that it builds on directly. A file belongs to the longest name that begins its path.
LAYERS = {
    "include/": [],
    "src/core/": ["include/"],
    "src/formats/": ["src/core/"],
    "src/problems/": ["src/formats/"],
    "src/cpu/": ["src/problems/"],
    "src/cuda/": ["src/core/"],
    "src/cuda/ptx/": ["src/core/"],
    "src/cuda/common/": ["src/problems/", "src/cuda/", "src/cuda/ptx/"],
    "src/cuda/portable/": ["src/cuda/common/"],
    "src/cuda/sm90/": ["src/cuda/common/"],
    "src/cuda/sm100/": ["src/cuda/common/"],
    "src/ops/": ["src/cpu/", "src/cuda/portable/", "src/cuda/sm90/", "src/cuda/sm100/"],
    "src/model/": ["src/ops/"],
    "python/": ["src/model/"],
}


def layer_of(path):
    return max((layer for layer in LAYERS if path.startswith(layer)), key=len)


def reach_of(layer):
    return {layer}.union(*map(reach_of, LAYERS[layer]))


def includes_of(path):
    """Yields the paths of the project's files that `path` includes."""
    for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', (ROOT / path).read_text(), re.MULTILINE):
        places = [(ROOT / path).parent / name, ROOT / "src" / name, ROOT / "include" / name]
        ours = next((place for place in places if place.is_file()), None)
        if ours:
            yield ours.resolve().relative_to(ROOT.resolve()).as_posix()


@pytest.mark.parametrize("layer", LAYERS)
def test_includes_run_one_way(layer):
    files = [path for path in SOURCES if layer_of(path) == layer]
    assert files
    upward = [
        (path, included)
        for path in files
        for included in includes_of(path)
        if layer_of(included) not in reach_of(layer)
    ]
    assert upward == []


def test_inline_ptx_is_only_in_its_folder():
    asm = re.compile(r"\b(asm|__asm__)\s*(volatile\s*)?\(")
    users = [
        path for path in SOURCES if not path.startswith("src/cpu/") and asm.search((ROOT / path).read_text())
    ]
    assert {layer_of(path) for path in users} == {"src/cuda/ptx/"}, users
