"""vLLM's calls on a layer, as calls on Latens. This imports no vLLM, so it can be run where there is none."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

import latens
from latens._formats import FORMAT_OF
from latens._mla_prefill import Chunk, gather, prefill
from latens.integrations._serving import Step
from latens.integrations.vllm._shards import ShardedChunk, Shards

# By `kv_cache_dtype`. Any other name leaves the format to the buffer's own type.
KV_FORMATS = {"fp8": "fp8", "fp8_e4m3": "fp8", "nvfp4": "nvfp4"}
MLA_FORMATS = {"fp8": "fp8", "fp8_e4m3": "fp8", "fp8_ds_mla": "fp8_block", "nvfp4_ds_mla": "nvfp4"}
_Cache = TypeVar("_Cache", latens.KVCache, latens.MLACache)
_View = TypeVar("_View")


def _nvfp4_parts(head_size: int, v_size: int) -> list[int]:
    """The bytes of a token and head: K's and V's codes, their block scales, and padding for bulk copies."""
    parts = [head_size // 2, v_size // 2, head_size // 16, v_size // 16]
    return [*parts, -sum(parts) % 16]


def nvfp4_record_bytes(head_size: int, v_size: int) -> int:
    return sum(_nvfp4_parts(head_size, v_size))


def wrap_heads(buffer: Tensor, format: str, head_size: int, v_size: int, **options: Any) -> latens.KVCache:
    """A cache in `buffer`, which is [pages, kv_heads, page_size, K and V] in any order."""
    records = buffer.transpose(1, 2)
    if format == "nvfp4":
        parts = records.split_with_sizes(_nvfp4_parts(head_size, v_size), 3)
        k, v, options["k_block_scales"], options["v_block_scales"], _ = parts
    else:
        k, v = records.tensor_split((head_size,), 3)
    return latens.KVCache.wrap(k, v, format=format, **options)


@dataclass
class Metadata:
    num_actual_tokens: int
    slot_mapping: Tensor
    step: Step


class Wrapped(Generic[_View]):
    """A cache for each of vLLM's buffers, while that lives. Wrapping takes the host longer than attending."""

    def __init__(self) -> None:
        self._held: Any = WeakTensorKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]

    def of(self, buffer: Tensor, wrap: Callable[[Tensor], _View]) -> _View:
        cache: _View | None = self._held.get(buffer)
        if cache is None:
            cache = self._held[buffer] = wrap(buffer.detach())
        return cache


class Adapted:
    """Marks Latens' subclass of a model's own attention layer."""

    is_fitted = True
    # While the model is measured, this takes the arguments of a plain layer's `forward` and attends.
    observe: Callable[..., Tensor] | None = None


class Residuals:
    """vLLM's pages have no room for them. Layers whose buffers overlay each other share theirs too."""

    def __init__(self) -> None:
        # A graph keeps their address, so they outlive the views that vLLM makes anew when it sizes its cache.
        self._held: dict[tuple[int, ...], Tensor] = {}

    def beside(self, buffer: Tensor, token_bytes: int) -> Tensor:
        key = buffer.data_ptr(), buffer.stride(0), token_bytes
        if key not in self._held or len(self._held[key]) < len(buffer):
            self._held[key] = buffer.new_zeros(len(buffer), token_bytes, dtype=torch.uint8)
        return self._held[key][: len(buffer)]


class Fitted:
    """What a layer's cache has once its model has been measured."""

    options: Mapping[str, Any] = MappingProxyType({})
    residuals: Residuals | None = None

    def _with_residuals(self, cache: _Cache, buffer: Tensor) -> _Cache:
        if self.residuals is not None:
            cache.residuals = self.residuals.beside(buffer, cache.bytes_per_token)
        return cache


class PerHead(Fitted):
    """An `AttentionImpl`'s work."""

    head_size: int
    scale: float
    kv_cache_dtype: str
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    shards: Shards | None = None

    def __init__(self) -> None:
        self._caches: Wrapped[latens.KVCache] = Wrapped()

    @property
    def format(self) -> str | None:
        return KV_FORMATS.get(self.kv_cache_dtype)

    def scoring(self) -> dict[str, Any]:
        sinks = None if self.sinks is None else self.sinks.float()
        return {"scale": self.scale, "softcap": self.softcap, "sinks": sinks}

    def cache(self, layer: Any, buffer: Tensor) -> latens.KVCache:
        return self._caches.of(buffer, lambda pages: self._wrap(layer, pages))

    def _wrap(self, layer: Any, buffer: Tensor) -> latens.KVCache:
        sizes = self.head_size, layer.head_size_v
        if self.format is None:
            return wrap_heads(buffer, FORMAT_OF[buffer.dtype], *sizes)
        options = dict(self.options) or {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        return self._with_residuals(wrap_heads(buffer, self.format, *sizes, **options), buffer)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if kv_cache.numel():  # there is none while vLLM measures its memory
            tokens = len(slot_mapping)
            self.cache(layer, kv_cache).append(key[:tokens], value[:tokens], slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("LATENS: a quantized output (output_scale) is not supported")
        if key is None and layer.kv_sharing_target_layer_name is None:
            raise ValueError(f"LATENS: {layer.layer_name} writes the cache itself, which is not supported")
        if attn_metadata is None:
            return output.zero_()
        tokens, step = attn_metadata.num_actual_tokens, attn_metadata.step
        q, cache, options = query[:tokens], self.cache(layer, kv_cache), self.scoring()
        if (shards := self.shards) is None:
            step.attend(self, q, cache, self.window, out=output[:tokens], **options)
            return output
        if options["sinks"] is not None:
            options["sinks"] = shards.all_heads(options["sinks"], 0)
        partial = step.attend(self, shards.all_heads(q, 1), cache, self.window, shards.shard, **options)
        output[:tokens] = shards.combine(*partial, shards.group)
        return output


class Latent(Fitted):
    """An `MLACommonImpl`'s work. Its buffer is [pages, page_size, record]."""

    num_heads: int
    scale: float
    kv_cache_dtype: str
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    kv_b_proj: Any
    shards: Shards | None = None

    @property
    def format(self) -> str | None:
        return MLA_FORMATS.get(self.kv_cache_dtype)

    def _cache(self, buffer: Tensor, k_scale: Tensor) -> latens.MLACache:
        format = self.format or FORMAT_OF[buffer.dtype]
        cache = latens.MLACache.wrap(
            buffer,
            format=format,
            latent_dim=self.kv_lora_rank,
            rope_dim=self.qk_rope_head_dim,
            scale=k_scale if format == "fp8" else 1.0,
            **self.options,
        )
        return self._with_residuals(cache, buffer)

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            slots = slot_mapping.flatten()
            self._cache(kv_cache, k_scale).append(kv_c_normed[: len(slots)], k_pe[: len(slots), 0], slots)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor]:
        """Decode, in the absorbed form. vLLM itself gathers the ranks' heads, and merges their results."""
        step: Step = attn_metadata.decode.step
        cache, shard = (
            self._cache(kv_c_and_k_pe_cache, layer._k_scale),
            self.shards.shard if self.shards else None,
        )
        if (tokens := self.selection(len(q[0] if isinstance(q, tuple) else q))) is not None:
            return step.attend_selected(q, cache, tokens=tokens, shard=shard, scale=self.scale)
        return step.attend(self, q, cache, shard=shard, scale=self.scale)

    def selection(self, tokens: int) -> Tensor | None:
        """The positions that each of the step's first tokens attends to, in a sparse layer."""
        return None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        """Prefill, in the expanded form: the new tokens, then each chunk that vLLM has cut of the old."""
        if output_scale is not None:
            raise ValueError("LATENS_MLA: a quantized output (output_scale) is not supported")
        batch = attn_metadata.prefill
        context = [] if batch.chunked_context is None else batch.chunked_context.chunks
        prefill(
            q,
            (kv_c_normed, k_pe[:, 0]),
            batch.query_start_loc,
            batch.query_start_loc,
            cache=self._cache(kv_c_and_k_pe_cache, k_scale),
            chunks=[_chunk(chunk, batch.block_table, self.shards is not None) for chunk in context],
            fetch=self.shards.gather if self.shards else gather,
            project=self._project,
            out=output.view(len(q), self.num_heads, -1),
            scale=self.scale,
        )

    def _project(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        both = self.kv_b_proj(latent)[0].view(len(latent), self.num_heads, -1)
        k_nope, v = both.tensor_split((self.qk_nope_head_dim,), 2)
        return k_nope, v


def _chunk(chunk: Any, page_table: Tensor, is_sharded: bool) -> Chunk:
    whole = Chunk(
        rows=chunk.token_slice,
        query_starts=chunk.query_start_loc,
        page_table=page_table[chunk.request_slice],
        first_positions=chunk.starts,
        kv_starts=chunk.cu_seq_lens,
        keys=chunk.num_context_tokens,
    )
    if not is_sharded:
        return whole
    return ShardedChunk(
        **vars(whole),
        requests=chunk.token_to_seq,
        local_starts=chunk.padded_local_cu_seq_lens,
        local_keys=chunk.num_local_context_tokens,
    )
