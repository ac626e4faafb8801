"""Checked reading of a config's values."""

import math
from typing import Any

MAX_SIZE = 2**24


class Fields(dict[str, Any]):
    """A null counts as left out."""

    def size(self, key: str, default: int | None = None, most: int = MAX_SIZE) -> int:
        value = default if self.get(key) is None else self[key]
        if type(value) is not int or not 1 <= value <= most:
            raise ValueError(f"{key} must be an integer from 1 to {most}, got {value!r}")
        return value

    def number(self, key: str) -> float:
        value = self.get(key)
        if not isinstance(value, (int, float)) or not 0 < value < math.inf:
            raise ValueError(f"{key} must be a positive number, got {value!r}")
        return value

    def require(self, key: str, *allowed: object) -> None:
        if self.get(key) is not None and self[key] not in allowed:
            raise ValueError(f"{key} must be {' or '.join(map(repr, allowed))}, got {self[key]!r}")

    def part(self, key: str) -> "Fields":
        if not isinstance(self.get(key) or {}, dict):
            raise ValueError(f"{key} must be an object, got {self[key]!r}")
        return Fields(self.get(key) or {})

    def parts(self, key: str) -> list["Fields"]:
        """Those of an object of objects."""
        whole = self.part(key)
        return [whole.part(name) for name in whole]
