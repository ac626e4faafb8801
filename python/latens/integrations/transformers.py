"""Latens as a transformers attention backend and cache. docs/transformers.md is the manual.

Importing this module registers `attn_implementation="latens"`.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import Cache, CacheLayerMixin
from transformers.masking_utils import causal_mask_function, sliding_window_overlay

import latens

__all__ = ["LatensCache"]

_PAGE = 64
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_FORMATS = [*_DTYPES, "fp8", "nvfp4"]
_UNSUPPORTED = {
    "position_bias": "a position bias",
    "indices": "a selection of tokens",
    "block_indices": "a selection of blocks",
    "cu_seq_lens_q": "packed sequences",
    "dropout": "dropout",
    "output_attentions": "attention weights as an output",
}


class LatensCache(Cache):
    """A model's keys and values in paged Latens caches, which grow as needed.

    `format` is "bf16", "fp16", "fp8", "nvfp4" or, on the CPU, "fp32". By default it is the model's dtype.
    """

    def __init__(self, format: str | None = None) -> None:
        if format is not None and format not in _FORMATS:
            raise ValueError(f"LatensCache: format must be one of {', '.join(_FORMATS)}, got {format!r}")
        super().__init__(layer_class_to_replicate=partial(_Layer, format))  # type: ignore[arg-type]

    @property
    def bytes_per_token(self) -> int:
        """What one token takes over all layers, with its block scales. 0 until the model has run."""
        return sum(layer.pages.bytes_per_token for layer in self._layers() if layer.pages is not None)

    @property
    def kernels(self) -> list[str]:
        """`plan.kernels` of the latest forward pass."""
        return list(dict.fromkeys(name for layer in self._layers() for name in layer.kernels))

    def _layers(self) -> list["_Layer"]:
        return [layer for layer in self.layers if isinstance(layer, _Layer)]


class _Layer(CacheLayerMixin):
    """One layer's pages. Padding is never stored, and page `p` of row `b` is page `p * batch + b`."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, format: str | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.format = format
        self.reset()

    def reset(self) -> None:
        self.pages: latens.KVCache | None = None
        self.mask = torch.ones(0, 0, dtype=torch.bool)  # which positions so far were tokens
        self.kernels: list[str] = []

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        format = self.format or {dtype: name for name, dtype in _DTYPES.items()}[key_states.dtype]
        batch, kv_heads, _, dim = key_states.shape
        self.pages = latens.KVCache(
            batch, _PAGE, kv_heads, dim, v_dim=value_states.shape[3], format=format, device=key_states.device
        )

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Leaves the writing to the attention function, because only that is told the padding."""
        pending = _Pending(self, key_states, value_states)
        return pending, pending

    def append(self, step: "_Step", keys: Tensor, values: Tensor) -> latens.KVCache:
        """Writes the step's last positions, [B, kv_heads, n, dim]."""
        past = step.mask[:, : -keys.shape[2]]
        if (past.numel() or self.mask.numel()) and not torch.equal(past, self.mask):
            raise ValueError(
                "latens: attention_mask must begin with the mask of the tokens that the cache holds, "
                f"of shape {list(self.mask.shape)}; got a different one, of shape {list(past.shape)}"
            )
        if not past.numel():
            self.lazy_initialization(keys, values)
        assert self.pages is not None
        if (held := self.pages.num_pages) < step.num_pages:
            more = max(step.num_pages - held, held)  # doubling keeps the copying linear
            self._remake(lambda pages: torch.cat([pages, pages.new_empty(more, *pages.shape[1:])]))
        slots = step.slots(keys.shape[2], keys.device)
        self.pages.append(_token_major(keys), _token_major(values), slots)
        self.mask = step.mask
        return self.pages

    def _remake(self, change: Callable[[Tensor], Tensor]) -> None:
        assert self.pages is not None
        memory: dict[str, Any] = {}
        for name in ("k", "v", "k_block_scales", "v_block_scales"):
            if (tensor := getattr(self.pages, name)) is not None:
                memory[name] = change(tensor.view(torch.uint8)).view(tensor.dtype)
        self.pages = latens.KVCache.wrap(**memory, format=self.pages.format)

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


class _Pending:
    """Stands in for keys and values on their way to the attention function.

    The new ones alone would give any other attention function a wrong result, and no error.
    """

    def __init__(self, layer: _Layer, keys: Tensor, values: Tensor) -> None:
        self.parts = layer, keys, values

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            'LatensCache needs attn_implementation="latens", and a model that hands its cached keys '
            "and values straight to attention"
        )

    __getattr__ = __getitem__ = __torch_function__


class _Step:
    """One forward pass, which the model hands to every layer as its mask. The layers share its plan."""

    def __init__(self, mask: Tensor, queries: int, window: int | None) -> None:
        self.mask = mask  # on the CPU: [B, positions], False at padding
        self.window = window
        self._queries = queries
        self._kv_lens = mask.sum(1, dtype=torch.int32)
        batch, pages = len(mask), -(-mask.shape[1] // _PAGE)
        self.num_pages = pages * batch
        self._page_table = torch.arange(self.num_pages, dtype=torch.int32).view(pages, batch).T.contiguous()
        new = mask[:, -queries:]
        self._query_starts = torch.nn.functional.pad(new.sum(1).cumsum(0), (1, 0)).int()
        self._rows = None if new.all() else new.flatten().nonzero().flatten()
        self._slots: dict[tuple[int, torch.device], Tensor] = {}
        self._plans: dict[object, latens.Plan] = {}

    def slots(self, count: int, device: torch.device) -> Tensor:
        """Where the last `count` positions go; -1 for padding."""
        if (count, device) not in self._slots:
            offsets = (self.mask.cumsum(1)[:, -count:] - 1).clamp(min=0)
            slots = self._page_table.gather(1, offsets // _PAGE).long() * _PAGE + offsets % _PAGE
            self._slots[count, device] = slots.masked_fill(~self.mask[:, -count:], -1).flatten().to(device)
        return self._slots[count, device]

    def attend(self, q: Tensor, pages: latens.KVCache, **options: Any) -> tuple[Tensor, list[str]]:
        """The output for q [B * S, H, D], which is 0 at padding, and the kernels that made it."""
        if self._rows is not None:
            self._rows = self._rows.to(q.device)
        packed = q if self._rows is None else q[self._rows]
        kind = q.device, q.dtype, q.shape, pages.format, pages.k.shape[2:], pages.v_dim
        if kind not in self._plans:
            table, lens, starts = (
                t.to(q.device) for t in (self._page_table, self._kv_lens, self._query_starts)
            )
            self._plans[kind] = latens.plan(
                packed, pages, table, lens, starts, window=self.window, max_query_len=self._queries
            )
        out, _ = self._plans[kind](packed, pages, **options)
        if self._rows is not None:
            out = out.new_zeros(len(q), *out.shape[1:]).index_copy(0, self._rows, out)
        return out, self._plans[kind].kernels


def _token_major(states: Tensor) -> Tensor:
    """[B, H, S, D] as [B * S, H, D]."""
    states = states.transpose(1, 2).flatten(0, 1)
    return states if states.stride(2) == 1 else states.contiguous()


def _is_causal_window(mask_function: Any, window: int) -> bool:
    """Chunked masks come with a size too, so only the function's parts tell the two apart."""
    parts = inspect.getclosurevars(mask_function).nonlocals.get("mask_functions", ())
    expected = sliding_window_overlay(window), causal_mask_function
    return [getattr(part, "__code__", None) for part in parts] == [part.__code__ for part in expected]


def _has_gaps(mask: Tensor) -> bool:
    """Whether any row has padding between two of its tokens."""
    runs = mask[:, 0] + (mask[:, 1:] & ~mask[:, :-1]).sum(1)
    return bool((runs > 1).any())


def _mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int = 0,
    kv_offset: int = 0,
    mask_function: object = causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    **kwargs: Any,
) -> _Step | str:
    """A step, or what is unsupported. That is raised on use: models make masks that no layer reads."""
    if local_size is None and mask_function is not causal_mask_function:
        return "a mask other than the causal one with padding"
    if local_size is not None and not _is_causal_window(mask_function, local_size):
        return "chunked attention, or a local mask other than a causal sliding window,"
    positions = q_offset + q_length
    if kv_offset + kv_length != positions:
        raise ValueError(
            f"latens: expected {positions - kv_offset} keys, got {kv_length}: pass a LatensCache in place "
            "of a static cache, and an attention_mask with a column for every token"
        )
    if attention_mask is None:
        attention_mask = torch.ones(batch_size, positions, dtype=torch.bool)
    if attention_mask.shape != (batch_size, positions):
        raise ValueError(
            f"latens: attention_mask must have shape {[batch_size, positions]}, "
            f"got {list(attention_mask.shape)}"
        )
    mask = attention_mask[:, kv_offset:].to("cpu", copy=True)  # a sliding cache has dropped the rest
    if local_size is not None and kv_length > local_size and _has_gaps(mask):
        return "a sliding window over padding between tokens"  # which transformers counts, and pages omit
    return _Step(mask, q_length, local_size)


def _refuse_the_unsupported(
    module: torch.nn.Module, query: Tensor, mask: object, options: dict[str, Any]
) -> None:
    for name, meaning in _UNSUPPORTED.items():
        if isinstance(options.get(name), Tensor) or options.get(name):
            raise ValueError(f"latens: {meaning} ({name}) is not supported")
    if isinstance(mask, str):
        raise ValueError(f"latens: {mask} is not supported")
    if mask is not None and not isinstance(mask, _Step):
        raise ValueError("latens: an arbitrary attention_mask is not supported; pass [batch, tokens] padding")
    if isinstance(mask, _Step) and options.get("sliding_window") not in (None, mask.window):
        raise ValueError("latens: a sliding_window that differs from the layer's mask is not supported")
    is_causal = options.get("is_causal")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise ValueError("latens: attention that is not causal (is_causal) is not supported")
    if query.requires_grad:
        raise ValueError("latens: gradients are not supported; run the model under torch.no_grad()")


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | _Pending,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    _refuse_the_unsupported(module, query, attention_mask, options)
    # With another cache, or none, all the keys come each time and are paged for this call alone.
    layer, keys, values = key.parts if isinstance(key, _Pending) else (_Layer(None), key, value)
    batch, _, queries, dim = query.shape
    step = attention_mask
    if not isinstance(step, _Step):
        mask = torch.ones(batch, layer.get_seq_length() + keys.shape[2], dtype=torch.bool)
        step = _Step(mask, queries, options.get("sliding_window"))
    pages = layer.append(step, keys, values)
    q = _token_major(query).to(_DTYPES.get(pages.format, query.dtype))
    scale = dim**-0.5 if scaling is None else scaling
    sinks = None if s_aux is None else s_aux.detach().float()
    out, layer.kernels = step.attend(q, pages, scale=scale, softcap=softcap, sinks=sinks)
    return torch.unflatten(out.to(query.dtype), 0, (batch, queries)), None


AttentionInterface.register("latens", _attention)
AttentionMaskInterface.register("latens", _mask)
