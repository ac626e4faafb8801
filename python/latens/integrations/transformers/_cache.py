"""A transformers cache whose layers are Latens caches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

import latens
from latens._cache import FORMAT_OF
from latens.integrations.transformers._step import PAGE, Opaque, Step, token_major

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_FORMATS = [*DTYPES, "fp8", "fp8_block", "nvfp4"]


class LatensCache(Cache):
    """A model's keys and values in paged Latens caches, which grow as needed.

    `format` is "bf16", "fp16", "fp8", "nvfp4", "fp8_block" for MLA, or "fp32" on the CPU. By default it is
    the model's dtype.
    """

    def __init__(self, format: str | None = None) -> None:
        if format is not None and format not in _FORMATS:
            raise ValueError(f"LatensCache: format must be one of {', '.join(_FORMATS)}, got {format!r}")
        super().__init__(layer_class_to_replicate=partial(Layer, format))  # type: ignore[arg-type]

    @property
    def bytes_per_token(self) -> int:
        """What one token takes over all layers, with its block scales. 0 until the model has run."""
        return sum(cache.bytes_per_token for layer in self._layers() for cache in layer.caches())

    @property
    def kernels(self) -> list[str]:
        """`plan.kernels` of the latest forward pass. MLA layers have no plan, and add none."""
        return list(dict.fromkeys(name for layer in self._layers() for name in layer.kernels))

    # Only an indexer that has not been converted calls these.
    update_indexer = update_compressed_states = Opaque.__torch_function__

    def _layers(self) -> list["Layer"]:
        return [layer for layer in self.layers if isinstance(layer, Layer)]


class Layer(CacheLayerMixin):
    """One layer's pages. Padding is never stored, and page `p` of row `b` is page `p * batch + b`."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, format: str | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.format = format
        self.reset()

    def reset(self) -> None:
        self.pages: latens.KVCache | latens.MLACache | None = None
        self.index: latens.KVCache | None = None  # an indexer's keys, paged alike
        self.mask = torch.ones(0, 0, dtype=torch.bool)  # which positions so far were tokens
        self.kernels: list[str] = []

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Left to `append`, which is told what kind of layer this is."""

    def _allocate(self, keys: Tensor, values: Tensor, is_latent: bool, index_keys: Tensor | None) -> None:
        batch, kv_heads, _, dim = keys.shape
        common: dict[str, Any] = {"format": self.format or FORMAT_OF[keys.dtype], "device": keys.device}
        if is_latent:
            self.pages = latens.MLACache(batch, PAGE, latent_dim=dim, rope_dim=values.shape[3], **common)
        else:
            self.pages = latens.KVCache(batch, PAGE, kv_heads, dim, v_dim=values.shape[3], **common)
        if index_keys is not None:
            common["format"] = FORMAT_OF[index_keys.dtype]
            self.index = latens.KVCache(batch, PAGE, 1, index_keys.shape[3], v_dim=0, **common)

    def caches(self) -> list[latens.KVCache | latens.MLACache]:
        return [cache for cache in (self.pages, self.index) if cache is not None]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Leaves the writing to the attention function, because only that is told the padding."""
        pending = Pending(self, key_states, value_states)
        return pending, pending

    update_index = Opaque.__torch_function__  # only an indexer that has not been converted calls it

    def append(
        self, step: "Step", keys: Tensor, values: Tensor, is_latent: bool, index_keys: Tensor | None
    ) -> latens.KVCache | latens.MLACache:
        """Writes the step's last positions, [B, kv_heads, n, dim]. For MLA, those are of one head."""
        past = step.mask[:, : -keys.shape[2]]
        if (past.numel() or self.mask.numel()) and not torch.equal(past, self.mask):
            raise ValueError(
                "latens: attention_mask must begin with the mask of the tokens that the cache holds, "
                f"of shape {list(self.mask.shape)}; got a different one, of shape {list(past.shape)}"
            )
        if not past.numel():
            self._allocate(keys, values, is_latent, index_keys)
        assert self.pages is not None
        if (held := self.pages.num_pages) < step.num_pages:
            more = max(step.num_pages - held, held)  # doubling keeps the copying linear
            self._remake(lambda pages: torch.cat([pages, pages.new_empty(more, *pages.shape[1:])]))
        slots = step.slots(keys.shape[2], keys.device)
        keys, values = token_major(keys), token_major(values)
        self.pages.append(keys[:, 0] if is_latent else keys, values[:, 0] if is_latent else values, slots)
        if self.index is not None and index_keys is not None:
            self.index.append(token_major(index_keys), None, slots)
        self.mask = step.mask
        return self.pages

    def _remake(self, change: Callable[[Tensor], Tensor]) -> None:
        # All are made before any is kept, so that running out of memory leaves the layer as it was.
        changed = [
            (cache, name, change(tensor.view(torch.uint8)).view(tensor.dtype))
            for cache in self.caches()
            for name in ("data", "k", "v", "k_block_scales", "v_block_scales")
            if (tensor := getattr(cache, name, None)) is not None
        ]
        for cache, name, tensor in changed:
            setattr(cache, name, tensor)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.pages is not None:
            batch, rows = len(self.mask), indices.to(self.pages.device)
            self._remake(lambda pages: torch.unflatten(pages, 0, (-1, batch))[:, rows].flatten(0, 1))
            self.mask = self.mask[indices.cpu()]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.mask)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"LatensCache: crop takes a negative count of tokens, got {tokens_to_remove}")
        self.mask = self.mask[:, : tokens_to_remove or None]

    def get_seq_length(self) -> int:
        return self.mask.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1


class Pending(Opaque):
    """Stands in for keys and values on their way to the attention function.

    The new ones alone would give any other attention function a wrong result, and no error.
    """

    def __init__(self, layer: Layer, keys: Tensor, values: Tensor) -> None:
        self.parts = layer, keys, values
