"""A DeepSeek-V4 layer's cache: a window of recent tokens, compressed entries, and unfinished groups."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

import latens
from latens._formats import FORMAT_OF
from latens._statistics.model import NONE, Setting
from latens.integrations.transformers._cache import DTYPES, LatensCache, Layer
from latens.integrations.transformers._compressor import span
from latens.integrations.transformers._groups import Tokens
from latens.integrations.transformers._ring import Ring
from latens.integrations.transformers._step import PAGE, Opaque, Step

# The bytes of a window's entries and of compressed ones. V4.1 was trained with only the latter in 4 bits.
_RECORDS = {"fp8_block": (584, 584), "fp8": (528, 528), "nvfp4": (528, 288)}
_RECORD_DIM = 512


def check_options(operation: str, module: Any, format: str | None, statistics: Setting) -> None:
    if format in _RECORDS and module.head_dim != _RECORD_DIM:
        raise ValueError(
            f"{operation}: DeepSeek-V4 in {format} needs a head_dim of {_RECORD_DIM}, got {module.head_dim}"
        )
    if statistics not in (None, NONE):
        raise ValueError(f"{operation}: DeepSeek-V4's records are not fitted, and take no file of statistics")


class EntryLayer(Layer):  # type: ignore[no-untyped-call]
    """Of what does not grow, it keeps only what the next call reads and what `crop` may return to."""

    update = Opaque.__torch_function__  # only a model that has been switched back calls it

    def __init__(self, format: str | None, record_past: bool) -> None:
        super().__init__(format)
        self.record_past = record_past

    def reset(self) -> None:
        super().reset()
        # "window", the entries of "compressor" and "indexer", and the tokens that each is yet to pool.
        self.rings: dict[str, Ring] = {}
        self._settled = 0  # the positions that `crop` can no longer remove

    def _lay_out(self, module: Any, batch: int, dtype: torch.dtype, device: torch.device) -> None:
        def ring(width: int, dtype: torch.dtype) -> Ring:
            return Ring(torch.empty(batch, 1, PAGE, width, dtype=dtype, device=device))

        if self.format in _RECORDS:
            window, entries = (ring(size, torch.uint8) for size in _RECORDS[self.format])
        else:
            window, entries = (ring(module.head_dim, DTYPES.get(self.format or "", dtype)) for _ in range(2))
        self.rings, self._window = {"window": window}, module.sliding_window
        if (compressor := module.compressor) is None:
            return
        self._rate, self._span = compressor.compress_rate, span(compressor)
        self.rings["compressor"] = entries
        self.rings["compressor pool"] = ring(2 * self._span * compressor.head_dim, dtype)
        if (indexer := getattr(compressor, "indexer", None)) is not None:
            self.rings["indexer"] = ring(indexer.head_dim, dtype)
            self.rings["indexer pool"] = ring(2 * self._span * indexer.head_dim, dtype)

    def _hold(self, first: Tensor, end: Tensor) -> None:
        """Fits what rows of any length from `first` to `end` read."""
        for name, ring in self.rings.items():
            if name == "window":
                ring.hold(first - self._window + 1, end)
            elif name.endswith("pool"):
                ring.hold((first // self._rate + 1 - self._span) * self._rate, end)
            else:
                ring.hold(torch.zeros_like(first), end // self._rate)

    def begin(self, module: Any, step: Step, tokens: Tokens, dtype: torch.dtype) -> None:
        """Makes room for a step. Until `finish`, the layer still stands for the tokens before it."""
        if self.is_first(step, step.queries):
            self._lay_out(module, len(step.mask), dtype, tokens.rows.device)
        self._hold(self.mask[:, : self._settled].sum(1) if self._settled else 0 * tokens.after, tokens.after)

    def finish(self, step: Step, tokens: Tokens) -> None:
        self.mask = step.mask
        if not self.record_past:
            self._settle(tokens.after)

    def _settle(self, lens: Tensor) -> None:
        self._settled = self.get_seq_length()
        self._hold(lens, lens)

    def entries(self, name: str) -> latens.EntryCache | latens.MLACache:
        pages = self.rings[name].pages
        if self.format in _RECORDS:
            return latens.EntryCache.wrap(
                pages, scales_after="page" if self.format == "fp8_block" else "entry"
            )
        # A latent, too, is both key and value.
        return latens.MLACache.wrap(
            pages, format=FORMAT_OF[pages.dtype], latent_dim=pages.shape[2], rope_dim=0
        )

    def index_keys(self) -> latens.KVCache:
        pages = self.rings["indexer"].pages
        return latens.KVCache.wrap(pages[:, :, None], None, format=FORMAT_OF[pages.dtype])

    @property
    def bytes_per_token(self) -> float:
        growing = (self.rings[name].data for name in ("compressor", "indexer") if name in self.rings)
        return sum(data.shape[3] * data.element_size() / self._rate for data in growing)

    def activate_past_recording(self, **options: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"latens: crop takes a negative count of tokens, got {tokens_to_remove}")
        if max(self.get_seq_length() + tokens_to_remove, 0) < self._settled:
            raise ValueError(
                "latens: DeepSeek-V4's cache can crop only what ran since activate_past_recording() "
                f"and the last crop, {self.get_seq_length() - self._settled}; got {-tokens_to_remove}"
            )
        super().crop(tokens_to_remove)
        if self.mask.numel():
            self._settle(self.mask.sum(1))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.mask.numel():
            self.rings = {
                name: Ring(ring.data[beam_idx.to(ring.data.device)]) for name, ring in self.rings.items()
            }
            self.mask = self.mask[beam_idx.cpu()]

    # A `DynamicCache` leaves these two to its layers.
    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(torch.as_tensor(indices))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self.mask), device="cpu").repeat_interleave(repeats))


def layer_in(cache: Any, module: Any) -> EntryLayer:
    """`module`'s layer of a cache. It takes the place of an empty one, in transformers' own cache too.

    Those layers keep unfinished groups in another way in each release, and some lose them in beam search.
    """
    if cache is None:
        return EntryLayer(None, False)
    index = module.layer_idx
    held = cache.layers[index] if index < len(cache.layers) else None
    if isinstance(held, EntryLayer):
        return held
    format, record_past = None, getattr(held, "record_past", False)
    if isinstance(cache, LatensCache):
        check_options("LatensCache", module, cache._format, cache._statistics)
        format, record_past = cache._format, record_past or cache._recording is not None
    elif type(cache) is not DynamicCache or cache.offloading:
        raise ValueError(
            "latens: DeepSeek-V4 takes no offloaded, quantized or static cache; pass a LatensCache"
        )
    if held is not None and held.get_seq_length():
        raise ValueError(
            "latens: DeepSeek-V4 cannot go on from a cache that was filled before convert(model)"
        )
    layer = EntryLayer(format, record_past)
    cache.layers[index : index + 1] = [layer]
    return layer
