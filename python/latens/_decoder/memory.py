"""Whether an allocation fits. A GPU refuses one that is too large. Linux grants it, and later kills."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch

_ROOT = Path("/")
# For each version of cgroups: where its tree is, and its files of the limit and the use.
_VERSION_1 = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
_VERSION_2 = "sys/fs/cgroup", "memory.max", "memory.current"


def require_memory(what: str, needed: float, device: torch.device) -> None:
    if device.type == "cpu" and needed > (free := min(_free_bytes(), default=needed)):
        raise MemoryError(f"{what} would take {needed / 1e9:.2f} GB, and {max(free, 0) / 1e9:.2f} GB is free")


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def _free_bytes() -> Iterator[int]:
    """The host's, and what each limit on this process's cgroup or one above it leaves."""
    if match := re.search(r"MemAvailable: *(\d+) kB", _read(_ROOT / "proc/meminfo")):
        yield 1024 * int(match[1])
    for controller, path in re.findall(r"(?m)^\d+:(memory|):/(.*)", _read(_ROOT / "proc/self/cgroup")):
        tree, *files = _VERSION_1 if controller else _VERSION_2
        for group in (_ROOT / tree / part for part in (path, *Path(path).parents)):
            limit, used = (_read(group / file) for file in files)
            if limit.isdigit() and used.isdigit():
                # The use includes cached files, which the kernel drops before it kills.
                key = "total_(?:in)?active_file" if controller else "(?:in)?active_file"
                cached = re.findall(rf"(?m)^{key} (\d+)", _read(group / "memory.stat"))
                yield int(limit) - int(used) + sum(map(int, cached))
