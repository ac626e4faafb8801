"""Paged caches. Each is a few torch tensors and a format; docs/formats.md gives the bytes."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from latens import _core, _ops
from latens._checks import require_sizes, require_tensor, usable_device
from latens._formats import FORMATS


def _zeros(rows: tuple[int, ...], width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made as bytes, since torch 2.4 cannot fill a tensor of 8-bit floats."""
    zeros = torch.zeros((*rows, width), dtype=torch.uint8 if dtype.itemsize == 1 else dtype, device=device)
    return zeros.view(dtype)


class KeyTransform(NamedTuple):
    """A cache with one holds `(key - mean) / scales`, rotated. Each is float32 [kv_heads, key dim].

    `query` is the mean query, scaled and rotated. With it, NVFP4 keys are rounded so that scores err least.
    """

    scales: Tensor
    mean: Tensor | None = None
    query: Tensor | None = None


class Cache:
    """What all kinds share. The extension reads their attributes, by `wrap`'s names, on every call."""

    _kind: ClassVar[str]
    format: str
    transform: KeyTransform | None = None
    residuals: Tensor | None = None

    def _finish(self, transform: KeyTransform | None, residuals: Tensor | None) -> None:
        self.transform, self.residuals = transform, residuals
        _ops.check_cache(self._kind, self)

    def _new_residuals(self, wanted: bool) -> Tensor | None:
        if not isinstance(wanted, bool):
            raise TypeError(f"{type(self).__name__}: residuals must be a bool, got {type(wanted).__name__}")
        return _zeros((self.num_pages,), self.bytes_per_token, torch.uint8, self.device) if wanted else None

    def _tensors(self) -> list[Tensor]:
        raise NotImplementedError

    def _row_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        raise NotImplementedError

    def _contents(self) -> str:
        return f"rows={self._row_shapes()}, format={self.format!r}"

    @property
    def v_dim(self) -> int:
        """The last axis of attention's output."""
        raise NotImplementedError

    @property
    def num_pages(self) -> int:
        return self._tensors()[0].shape[0]

    @property
    def page_size(self) -> int:
        return self._tensors()[0].shape[1]

    @property
    def device(self) -> torch.device:
        return self._tensors()[0].device

    @property
    def bytes_per_token(self) -> int:
        """What one token takes, over all KV heads and with its block scales."""
        return sum(tensor.shape[2:].numel() * tensor.element_size() for tensor in self._tensors())

    def append(self, a: Tensor, b: Tensor | None, slots: Tensor, *, method: str = "search") -> None:
        """Quantizes (latent, rope) or (k, v) into `slots`, and skips negative slots.

        A slot is `page * page_size + offset`. `method` chooses NVFP4's block scales: "search" or "nearest".
        """
        _ops.append(self, a, b, slots, method)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Returns what the cache holds at `slots`, as float32 (latent, rope) or (k, v)."""
        require_tensor("read", "slots", slots)
        a, b = (
            torch.empty((*slots.shape[:1], *shape), dtype=torch.float32, device=self.device)
            for shape in self._row_shapes()
        )
        _ops.read(self, slots, a, b)
        return a, b

    def copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        """Copies page `sources[i]` to `targets[i]`, with its scales and residuals. Skips negative targets."""
        _ops.copy_pages(self, sources, targets)

    def __repr__(self) -> str:
        sizes = f"num_pages={self.num_pages}, page_size={self.page_size}"
        return f"{type(self).__name__}({sizes}, {self._contents()}, device='{self.device}')"


class MLACache(Cache):
    """One record for each token: a latent, which is both key and value, and a RoPE key."""

    _kind = "MLACache"

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        *,
        format: str = "bf16",
        latent_dim: int = 512,
        rope_dim: int = 64,
        scale: float | Tensor = 1.0,
        transform: KeyTransform | None = None,
        residuals: bool = False,
        device: str | torch.device = "cpu",
    ) -> None:
        require_sizes("MLACache", 1, num_pages=num_pages, page_size=page_size)
        record_bytes = _core.mla_record_bytes(format, latent_dim, rope_dim)
        dtype = torch.uint8 if FORMATS[format].block else FORMATS[format].dtype  # scales mix its types
        device = usable_device("MLACache", device)
        data = _zeros((num_pages, page_size), record_bytes // dtype.itemsize, dtype, device)
        self._adopt(data, format, latent_dim, rope_dim, scale)
        self._finish(transform, self._new_residuals(residuals))

    @classmethod
    def wrap(
        cls,
        data: Tensor,
        *,
        format: str,
        latent_dim: int = 512,
        rope_dim: int = 64,
        scale: float | Tensor = 1.0,
        transform: KeyTransform | None = None,
        residuals: Tensor | None = None,
    ) -> MLACache:
        """A cache in the memory of `data`, [pages, page_size, record]. Nothing is copied."""
        cache = cls.__new__(cls)
        cache._adopt(data, format, latent_dim, rope_dim, scale)
        cache._finish(transform, residuals)
        return cache

    def _adopt(
        self, data: Tensor, format: str, latent_dim: int, rope_dim: int, scale: float | Tensor
    ) -> None:
        self.data = data
        self.format = format
        self.latent_dim = latent_dim
        self.rope_dim = rope_dim
        self.scale = scale

    @property
    def v_dim(self) -> int:
        return self.latent_dim

    def _tensors(self) -> list[Tensor]:
        return [self.data]

    def _row_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (self.latent_dim,), (self.rope_dim,)


def _allocate_rows(
    pages: tuple[int, int, int], name: str, dim: int, format: str, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Zeroed codes and block scales, for K or for V."""
    traits = FORMATS[format]
    if traits.block > 0 and dim % traits.block:
        raise ValueError(f"KVCache: {name} must be a multiple of {traits.block} in {format}, got {dim}")
    codes = _zeros(pages, dim // traits.packing, traits.dtype, device)
    return codes, _zeros(
        pages, traits.block_scales(dim), traits.scale_dtype, device
    ) if traits.block else None


class KVCache(Cache):
    """A key and a value for each token and KV head. With `v_dim=0` it holds keys alone."""

    _kind = "KVCache"

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        *,
        v_dim: int | None = None,
        format: str = "bf16",
        k_scale: float | Tensor = 1.0,
        v_scale: float | Tensor = 1.0,
        transform: KeyTransform | None = None,
        residuals: bool = False,
        device: str | torch.device = "cpu",
    ) -> None:
        v_dim = head_dim if v_dim is None else v_dim
        require_sizes(
            "KVCache", 1, num_pages=num_pages, page_size=page_size, kv_heads=kv_heads, head_dim=head_dim
        )
        require_sizes("KVCache", 0, v_dim=v_dim)
        if not isinstance(format, str) or format not in FORMATS:
            raise ValueError(f"KVCache: format must be one of {', '.join(FORMATS)}, got {format!r}")
        device = usable_device("KVCache", device)
        pages = (num_pages, page_size, kv_heads)
        k, k_block_scales = _allocate_rows(pages, "head_dim", head_dim, format, device)
        v, v_block_scales = _allocate_rows(pages, "v_dim", v_dim, format, device) if v_dim else (None, None)
        self._adopt(k, v, format, k_block_scales, v_block_scales, k_scale, v_scale, False)
        self._finish(transform, self._new_residuals(residuals))

    @classmethod
    def wrap(
        cls,
        k: Tensor,
        v: Tensor | None,
        *,
        format: str,
        k_block_scales: Tensor | None = None,
        v_block_scales: Tensor | None = None,
        k_scale: float | Tensor = 1.0,
        v_scale: float | Tensor = 1.0,
        interleaved_v_scales: bool = False,
        transform: KeyTransform | None = None,
        residuals: Tensor | None = None,
    ) -> KVCache:
        """A cache in the memory of `k` and `v`, [pages, page_size, kv_heads, dim]. Nothing is copied."""
        cache = cls.__new__(cls)
        cache._adopt(k, v, format, k_block_scales, v_block_scales, k_scale, v_scale, interleaved_v_scales)
        cache._finish(transform, residuals)
        return cache

    def _adopt(
        self,
        k: Tensor,
        v: Tensor | None,
        format: str,
        k_block_scales: Tensor | None,
        v_block_scales: Tensor | None,
        k_scale: float | Tensor,
        v_scale: float | Tensor,
        interleaved_v_scales: bool,
    ) -> None:
        self.k, self.k_block_scales, self.k_scale = k, k_block_scales, k_scale
        self.v, self.v_block_scales, self.v_scale = v, v_block_scales, v_scale
        self.format = format
        self.interleaved_v_scales = interleaved_v_scales

    @property
    def kv_heads(self) -> int:
        return self.k.shape[2]

    @property
    def head_dim(self) -> int:
        return self._dim(self.k)

    @property
    def v_dim(self) -> int:
        """The last axis of attention's output."""
        return 0 if self.v is None else self._dim(self.v)

    def _dim(self, codes: Tensor) -> int:
        return codes.shape[3] * FORMATS[self.format].packing

    def _tensors(self) -> list[Tensor]:
        return [t for t in (self.k, self.v, self.k_block_scales, self.v_block_scales) if t is not None]

    def _row_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (self.kv_heads, self.head_dim), (self.kv_heads, self.v_dim)
