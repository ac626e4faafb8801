"""A transformers cache whose layers are Latens caches."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DYNAMIC_LAYER_TYPE_MAPPING,
    Cache,
    CacheLayerMixin,
    DynamicCache,
    LinearAttentionLayer,
)

import latens
from latens._formats import CACHE_FORMATS, FORMAT_OF, FORMATS
from latens._statistics.layer import Recorder, can_transform
from latens._statistics.model import Setting, check_setting
from latens.integrations.transformers._calibration import Fitted, fitted_for
from latens.integrations.transformers._recent import Pages, Recent
from latens.integrations.transformers._step import PAGE, FirstOffset, Opaque, Step, token_major

DTYPES = {name: traits.dtype for name, traits in FORMATS.items() if traits.bits >= 16}
_Fit = Callable[[], dict[str, Any]]  # gives a layer's transform and scales


class LatensCache(Cache):
    """A model's keys and values in paged Latens caches, which grow as needed.

    `format` is "bf16", "fp16", "fp8", "nvfp4", "fp8_block" for MLA and DeepSeek-V4, or "fp32" on the CPU.
    By default it is the model's dtype, or autocast's. Recurrent layers keep transformers' own state.
    "fp8" and "nvfp4" are fitted to the model. `statistics` is a file in which to keep that, or "none".
    """

    def __init__(self, format: str | None = None, *, statistics: Setting = None) -> None:
        if format not in (None, *CACHE_FORMATS):
            raise ValueError(f"LatensCache: format must be one of {', '.join(CACHE_FORMATS)}, got {format!r}")
        check_setting("LatensCache", statistics, format)
        super().__init__(layer_class_to_replicate=partial(Layer, format))  # type: ignore[arg-type]
        self._format, self._statistics = format, statistics
        self._recorders: dict[str, Recorder] | None = None  # while a model is measured
        self._recording: dict[str, Any] | None = None
        self.reset()

    def reset(self) -> None:
        # Recurrent layers that are only zeroed would keep their batch size.
        self.layers = _Layers()
        self._fitted: Fitted | None = None

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **named: Any
    ) -> Any:
        pending: Any = super().update(key_states, value_states, layer_idx, *args, **named)[0]
        pending.cache, pending.name = self, str(layer_idx)
        return pending, pending

    def _options_for(
        self, module: torch.nn.Module, name: str, latent_dim: int, softcap: bool, device: torch.device
    ) -> dict[str, Any]:
        """Of the cache of the layer that `module` has just updated."""
        if self._fitted is None:
            self._fitted = fitted_for(module, self._statistics, LatensCache)
        (statistics, options), key = self._fitted, (name, device)
        if key not in options:
            options[key] = statistics[name].cache_options(latent_dim, softcap, device) if statistics else {}
        return options[key]

    @property
    def bytes_per_token(self) -> int:
        """What one token takes over all layers, with its block scales. 0 until the model has run."""
        return math.ceil(sum(layer.bytes_per_token for layer in self._layers()))

    @property
    def kernels(self) -> list[str]:
        """`plan.kernels` of the latest forward pass. MLA layers have no plan, and add none."""
        return list(dict.fromkeys(name for layer in self._layers() for name in layer.kernels))

    # Only an indexer or a compressor that has not been converted calls these.
    update_indexer = update_compressed_states = get_compression_tail = Opaque.__torch_function__

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """A layer without keys answers as the first that has them."""
        asked = self.layers[layer_idx : layer_idx + 1]
        candidates = (*asked, *self.layers) if asked else ()
        return next((layer.get_seq_length() for layer in candidates if isinstance(layer, Layer)), 0)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        """Asked for before any layer of a forward pass runs."""
        if not self.layers:
            offset = FirstOffset(0)
            offset.tell_config = self._lay_out
            return offset
        if any(layer.is_pending for layer in self._layers()) and self._recurrent_layers():
            raise ValueError(
                "LatensCache: a call that failed has advanced the recurrent layers alone; reset() the cache"
            )
        return self.get_seq_length(layer_idx)

    def activate_past_recording(self, **options: Any) -> None:
        self._recording = options  # for the layers that are yet to be made
        super().activate_past_recording(**options)  # type: ignore[no-untyped-call]

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"LatensCache: crop takes a negative count of tokens, got {tokens_to_remove}")
        if not all(layer.record_past for layer in self._recurrent_layers()):
            raise ValueError("LatensCache: to crop recurrent layers, call activate_past_recording() first")
        if tokens_to_remove and not self.is_croppable:
            raise ValueError("LatensCache: this release of transformers cannot crop a recurrent state")
        # transformers' layers go first, as only they can fail: for want of recorded states.
        layer: Any
        for layer in sorted(self.layers, key=lambda layer: type(layer) is Layer):
            layer.crop(tokens_to_remove)

    def batch_select_indices(self, indices: Tensor) -> None:
        if rows := max((len(layer.mask) for layer in self._layers()), default=0):
            # Recurrent layers have no other way to select rows, and take only row numbers.
            numbers = torch.arange(rows, device="cpu")[torch.as_tensor(indices, device="cpu")]
            self.reorder_cache(numbers)  # type: ignore[arg-type]

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = max((len(layer.mask) for layer in self._layers()), default=0)
        self.batch_select_indices(torch.arange(rows, device="cpu").repeat_interleave(repeats))

    def _lay_out(self, config: Any) -> None:
        kinds = (DYNAMIC_LAYER_TYPE_MAPPING.get(name) for name in getattr(config, "layer_types", None) or ())
        if not self.layers and any(kind and issubclass(kind, LinearAttentionLayer) for kind in kinds):
            self._take_layers(DynamicCache(config=config))

    def _take_layers(self, empty: DynamicCache) -> None:
        """Takes the layers of an unused cache, and pages those that hold keys."""
        layer: Any
        for layer in empty.layers:
            if isinstance(layer, CacheLayerMixin):
                is_recurrent, theirs = isinstance(layer, LinearAttentionLayer), layer
                layer = ParallelLayer(self._format, layer) if is_recurrent else Layer(self._format)
                layer.record_past = getattr(theirs, "record_past", False)  # as a draft model's cache does
            self.layers.append(layer)
        if self._recording is not None:
            self.activate_past_recording(**self._recording)

    def _layers(self) -> list["Layer"]:
        return [layer for layer in self.layers if isinstance(layer, Layer)]

    def _recurrent_layers(self) -> list[LinearAttentionLayer]:
        return [layer for layer in self.layers if isinstance(layer, LinearAttentionLayer)]


def in_place_of(empty: DynamicCache, format: str | None, statistics: Setting) -> LatensCache:
    cache = LatensCache(format, statistics=statistics)
    cache._take_layers(empty)
    return cache


class _Layers(list[Any]):
    """A recurrent layer finds its own missing if the model made no mask through Latens."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and not self:
            raise ValueError(
                'LatensCache needs a model with attention layers, attn_implementation="latens", and an '
                "attention_mask of [batch, tokens] padding or none"
            )
        return super().__getitem__(index)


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
        self.pages: Pages | None = None
        self.recent: Recent | None = None
        self.index: latens.KVCache | None = None  # an indexer's keys, paged alike
        self.mask = torch.ones(0, 0, dtype=torch.bool, device="cpu")  # which positions so far were tokens
        self.kernels: list[str] = []
        self.is_pending = False  # between `update` and the end of `append`

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Left to `append`, which is told what kind of layer this is."""

    def _allocate(
        self, keys: Tensor, values: Tensor, is_latent: bool, index_keys: Tensor | None, fit: _Fit
    ) -> None:
        batch, kv_heads, _, dim = keys.shape
        common: dict[str, Any] = {"format": self.format or FORMAT_OF[keys.dtype], "device": keys.device}
        fitted = fit() if can_transform(self.format, dim, values.shape[3]) else {}
        keeps_exact = bool(fitted) and index_keys is None  # a selection cannot be split between two caches
        options: dict[str, Any] = common | fitted | {"residuals": keeps_exact}
        if is_latent:
            if keeps_exact:  # latents are values too, and lose as much by score-aware rounding as they gain
                options["transform"] = fitted["transform"]._replace(query=None)
            self.pages = latens.MLACache(batch, PAGE, latent_dim=dim, rope_dim=values.shape[3], **options)
        else:
            self.pages = latens.KVCache(batch, PAGE, kv_heads, dim, v_dim=values.shape[3], **options)
        self.recent = Recent(self.pages, batch, keys.dtype) if keeps_exact else None
        if index_keys is not None:
            common["format"] = FORMAT_OF[index_keys.dtype]
            self.index = latens.KVCache(batch, PAGE, 1, index_keys.shape[3], v_dim=0, **common)

    def caches(self) -> list[Pages]:
        return [cache for cache in (self.pages, self.index) if cache is not None]

    @property
    def bytes_per_token(self) -> float:
        return sum(cache.bytes_per_token for cache in self.caches())

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Leaves the writing to the attention function, because only that is told the padding."""
        pending, self.is_pending = Pending(self, key_states, value_states), True
        return pending, pending

    # Only an indexer or a compressor that has not been converted calls these.
    update_index = store_compression_weights = Opaque.__torch_function__

    def is_first(self, step: Step, count: int) -> bool:
        """Whether nothing precedes the step's last `count` positions. What does must be what is held."""
        past = step.mask[:, :-count]
        if (past.numel() or self.mask.numel()) and not torch.equal(past, self.mask):
            raise ValueError(
                "latens: attention_mask must begin with the mask of the tokens that the cache holds, "
                f"of shape {list(self.mask.shape)}; got a different one, of shape {list(past.shape)}"
            )
        return not past.numel()

    def append(
        self,
        step: "Step",
        keys: Tensor,
        values: Tensor,
        is_latent: bool,
        index_keys: Tensor | None,
        fit: _Fit,
    ) -> tuple[Pages, Pages | None]:
        """Writes the step's last positions, [B, kv_heads, n, dim]. For MLA, those are of one head.

        Returns the pages, and the rings of recent tokens if the layer keeps any.
        """
        if self.is_first(step, keys.shape[2]):
            self._allocate(keys, values, is_latent, index_keys, fit)
        assert self.pages is not None
        if (held := self.pages.num_pages) < step.num_pages:
            more = max(step.num_pages - held, held)  # doubling keeps the copying linear
            self._remake(lambda pages: torch.cat([pages, pages.new_empty(more, *pages.shape[1:])]))
        count = keys.shape[2]
        slots = step.slots(count, keys.device)
        keys, values = (token_major(x)[:, 0] if is_latent else token_major(x) for x in (keys, values))
        self.pages.append(keys, values, slots)
        rings = self.recent.append(step, count, keys, values) if self.recent else None
        if self.index is not None and index_keys is not None:
            self.index.append(token_major(index_keys), None, slots)
        self.mask, self.is_pending = step.mask, False
        return self.pages, rings

    def _remake(self, change: Callable[[Tensor], Tensor]) -> None:
        # All are made before any is kept, so that running out of memory leaves the layer as it was.
        changed = [
            (cache, name, change(tensor.view(torch.uint8)).view(tensor.dtype))
            for cache in self.caches()
            for name in ("data", "k", "v", "k_block_scales", "v_block_scales", "residuals")
            if (tensor := getattr(cache, name, None)) is not None
        ]
        for cache, name, tensor in changed:
            setattr(cache, name, tensor)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.pages is not None:
            batch, rows = len(self.mask), beam_idx.to(self.pages.device)
            self._remake(lambda pages: torch.unflatten(pages, 0, (-1, batch))[:, rows].flatten(0, 1))
            if self.recent:
                self.recent.select(rows)
            self.mask = self.mask[beam_idx.cpu()]

    def crop(self, tokens_to_remove: int) -> None:
        self.mask = self.mask[:, : tokens_to_remove or None]
        if self.recent and self.pages:
            self.recent.crop(-tokens_to_remove, self.mask, self.pages)

    def get_seq_length(self) -> int:
        return self.mask.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1


class ParallelLayer(Layer, LinearAttentionLayer):  # type: ignore[no-untyped-call]
    """For a layer that has attention and a recurrent state side by side, as Falcon-H1's do."""

    lazy_initialization = LinearAttentionLayer.lazy_initialization  # type: ignore[assignment]
    is_croppable = LinearAttentionLayer.is_croppable

    def __init__(self, format: str | None, theirs: object) -> None:
        vars(self).update(vars(theirs))  # its recurrent half, which each release sets up in its own way
        super().__init__(format)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)  # type: ignore[arg-type]
        super().reorder_cache(beam_idx)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        super().crop(tokens_to_remove)


class Pending(Opaque):
    """Stands in for keys and values on their way to the attention function.

    The new ones alone would give any other attention function a wrong result, and no error.
    """

    def __init__(self, layer: Layer, keys: Tensor, values: Tensor) -> None:
        self.parts = layer, keys, values
        self.cache: LatensCache | None = None
        self.name = ""  # of the layer
        self.written: tuple[Pages, Pages | None] | None = None  # for layers that share them

    def to(self, *args: object, **kwargs: object) -> "Pending":
        """A layer that shares keys asks for them on its device. Its queries go to the pages instead."""
        return self
