"""SGLang's pools of keys and values, with Latens behind the methods that write them, and in NVFP4 too."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache import memory_pool
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import (
    attention_backends,
    get_disagg,
    get_memory,
    get_model,
    get_parallel,
    get_spec,
)
from torch import Tensor

import latens
from latens._formats import FORMAT_OF
from latens._statistics.layer import can_transform
from latens._statistics.model import NONE
from latens.integrations._fitting import VARIABLE
from latens.integrations.sglang._arguments import offloads
from latens.integrations.sglang._interface import NAME

_FORMATS = FORMAT_OF | {torch.float4_e2m1fn_x2: "nvfp4"}
_NVFP4_BLOCK = 16
_LEAST_RESIDUAL_PAGE = 16  # with smaller pages, residuals would take much of the memory


def exchanges_pages() -> bool:
    """With the host or another engine. They would leave their residuals behind."""
    return bool(offloads(get_memory()) or get_disagg().disaggregation_mode != "null")


def _own_scales(layers: Sequence[Any]) -> dict[int, tuple[float, float]]:
    """By id. Layers with one id share a buffer, as MLA's two forms do, and only one may have scales."""
    pairs = [(layer.layer_id, (float(layer.k_scale or 1), float(layer.v_scale or 1))) for layer in layers]
    # A checkpoint with no scales leaves -1 or 1.
    return {layer_id: pair for layer_id, pair in pairs if min(pair) > 0 and pair != (1, 1)}


def _will_have_residuals(kvc: Any, format: str) -> bool:
    """SGLang sizes its pool before the model is measured."""
    if kvc.page_size < _LEAST_RESIDUAL_PAGE or exchanges_pages() or os.environ.get(VARIABLE) == NONE:
        return False
    if format == "nvfp4":
        return True
    layers = [module for module in kvc.model.modules() if isinstance(module, RadixAttention)]
    is_scaled = _own_scales(layers).keys() == {layer.layer_id for layer in layers}
    return not (is_scaled or get_model().is_startup_weight_load_overlap)


def _record_bytes(latent_dim: int, rope_dim: int) -> int:
    return latens.MLACache(1, 1, format="nvfp4", latent_dim=latent_dim, rope_dim=rope_dim).bytes_per_token


class Pool:
    """What both kinds add to SGLang's pool, whose buffers are [slots, kv_heads, dim], one for each layer."""

    dtype: torch.dtype
    page_size: int
    start_layer: int
    layer_num: int
    layer_transfer_counter: Any
    _is_fitted = False

    @property
    def format(self) -> str | None:
        return _FORMATS.get(self.dtype)

    def wrap_layers(self, layers: Sequence[Any]) -> None:
        self._layers = {layer.layer_id: layer for layer in layers}
        scales = _own_scales(layers) if self.dtype.itemsize == 1 else {}
        self._scaled = set(scales)
        ids = range(self.start_layer, self.start_layer + self.layer_num)
        self._caches = [self._wrap(i - self.start_layer, *scales.get(i, (1.0, 1.0))) for i in ids]

    def fit_layers(self, options_for: Callable[[Any, Any], dict[str, Any]], *, residuals: bool) -> None:
        """`options_for` takes a layer and its cache. In FP8, a layer with scales of its own keeps to them."""
        for layer_id, layer in self._layers.items():
            if self.format == "fp8" and layer_id in self._scaled:
                continue
            cache = self._caches[layer_id - self.start_layer] = self._wrap(
                layer_id - self.start_layer, 1.0, 1.0
            )
            vars(cache).update(options_for(layer, cache))
            if residuals and self.page_size >= _LEAST_RESIDUAL_PAGE:
                shape = cache.num_pages, cache.bytes_per_token
                cache.residuals = torch.zeros(shape, dtype=torch.uint8, device=cache.device)
            self._is_fitted = True

    def _wrap(self, index: int, k_scale: float, v_scale: float) -> Any:
        raise NotImplementedError

    def _pages(self, buffer: Tensor) -> Tensor:
        pages = len(buffer) // self.page_size
        return buffer[: pages * self.page_size].view(pages, self.page_size, *buffer.shape[1:])

    def cache(self, layer_id: int) -> Any:
        if self.layer_transfer_counter is not None:  # the layer may be on its way back from the host
            self.layer_transfer_counter.wait_until(layer_id - self.start_layer)
        return self._caches[layer_id - self.start_layer]

    def _append(self, layer: Any, layer_id: int | None, where: Any, a: Tensor, b: Tensor | None) -> None:
        slots = memory_pool.unwrap_write_loc(where)[0]
        self.cache(layer.layer_id if layer_id is None else layer_id).append(a, b, slots)

    def _raw_buffers(self) -> Any:
        """SGLang's own pool. Its kernels would take NVFP4's bytes for something else."""
        if self.format == "nvfp4":
            raise ValueError("latens: this model reads or writes the cache itself, so it cannot use nvfp4")
        if self._is_fitted:
            raise ValueError(
                f"latens: this model reads or writes the cache itself, so it needs {VARIABLE}=none"
            )
        return super()

    def get_key_buffer(self, layer_id: int) -> Any:
        return self._raw_buffers().get_key_buffer(layer_id)

    def get_value_buffer(self, layer_id: int) -> Any:
        return self._raw_buffers().get_value_buffer(layer_id)


class PerHeadPool(Pool, memory_pool.MHATokenToKVPool):
    """NVFP4's block scales lie where SGLang keeps its own, so it moves and counts them with the codes."""

    def _kv_buffer_shapes(self) -> list[tuple[int, ...]]:
        packing = 2 if self.format == "nvfp4" else 1
        return [(*shape[:-1], shape[-1] // packing) for shape in super()._kv_buffer_shapes()]

    def _create_buffers_normal(self) -> None:
        if self.format == "nvfp4":
            self.store_dtype = torch.uint8
        super()._create_buffers_normal()
        if self.format == "nvfp4":
            with self.memory_saver_adapter.region(memory_pool.GPU_MEMORY_TYPE_KV_CACHE):
                self.k_scale_buffer, self.v_scale_buffer = (
                    [codes.new_zeros(*codes.shape[:-1], dim // _NVFP4_BLOCK) for codes in buffers]
                    for buffers, dim in [(self.k_buffer, self.head_dim), (self.v_buffer, self.v_head_dim)]
                )

    def _wrap(self, index: int, k_scale: float, v_scale: float) -> latens.KVCache:
        k, v = self._pages(self.k_buffer[index]), self._pages(self.v_buffer[index])
        options: dict[str, Any] = {"format": self.format, "k_scale": k_scale, "v_scale": v_scale}
        if self.format == "nvfp4":
            options["k_block_scales"] = self._pages(self.k_scale_buffer[index])
            options["v_block_scales"] = self._pages(self.v_scale_buffer[index])
        return latens.KVCache.wrap(k, v, **options)

    def set_kv_buffer(
        self,
        layer: Any,
        loc_info: Any,
        cache_k: Tensor,
        cache_v: Tensor,
        k_scale: object = None,
        v_scale: object = None,
        layer_id_override: int | None = None,
    ) -> None:
        """The scales that a caller passes are the layer's, which its cache already has."""
        k = cache_k.reshape(-1, self.head_num, self.head_dim)
        self._append(layer, layer_id_override, loc_info, k, cache_v.reshape(len(k), self.head_num, -1))


class LatentPool(Pool, memory_pool.MLATokenToKVPool):
    def _create_buffers(self) -> None:
        if self.format == "nvfp4":
            self.store_dtype = torch.uint8
            self.kv_cache_dim = _record_bytes(self.kv_lora_rank, self.qk_rope_head_dim)
        super()._create_buffers()

    def _wrap(self, index: int, k_scale: float, v_scale: float) -> latens.MLACache:
        options: dict[str, Any] = {"latent_dim": self.kv_lora_rank, "rope_dim": self.qk_rope_head_dim}
        records = self._pages(self.kv_buffer[index])[:, :, 0]
        return latens.MLACache.wrap(records, format=str(self.format), scale=k_scale, **options)

    def set_mla_kv_buffer(
        self,
        layer: Any,
        loc_info: Any,
        cache_k_nope: Tensor,
        cache_k_rope: Tensor | None,
        layer_id_override: int | None = None,
    ) -> None:
        rope = None if cache_k_rope is None else cache_k_rope.flatten(1)
        self._append(layer, layer_id_override, loc_info, cache_k_nope.flatten(1), rope)

    def set_kv_buffer(
        self,
        layer: Any,
        loc_info: Any,
        cache_k: Tensor,
        cache_v: Tensor | None,
        layer_id_override: int | None = None,
    ) -> None:
        latent, rope = cache_k[..., : self.kv_lora_rank], cache_k[..., self.kv_lora_rank :]
        self.set_mla_kv_buffer(layer, loc_info, latent, rope, layer_id_override)

    def get_mla_kv_buffer(
        self,
        layer: Any,
        loc: Tensor,
        dst_dtype: torch.dtype | None = None,
        layer_id_override: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        latent, rope = self.cache(layer.layer_id if layer_id_override is None else layer_id_override).read(
            loc
        )
        return latent[:, None].to(dst_dtype or self.dtype), rope[:, None].to(dst_dtype or self.dtype)


def _chosen(configurator: Any) -> bool:
    draft = get_spec().speculative_draft_attention_backend if configurator.is_draft_worker else None
    return NAME in ([draft] if draft else attention_backends())


def _pool_class(original: Callable[..., type], configurator: Any, **options: Any) -> type:
    ours = {memory_pool.MHATokenToKVPool: PerHeadPool, memory_pool.MLATokenToKVPool: LatentPool}
    found = original(configurator, **options)
    return ours.get(found, found) if _chosen(configurator) else found


def _quantizer(original: Callable[..., object], configurator: Any, **options: Any) -> object:
    return None if _chosen(configurator) else original(configurator, **options)


def _latent_fp4_pool(original: Callable[..., object], configurator: Any, **options: Any) -> object:
    if not _chosen(configurator):
        return original(configurator, **options)
    return configurator._build_mla_kv_pool(mla_pool_class=LatentPool, **options)


def _token_bytes(
    original: Callable[..., int], sizer: Any, kvc: Any, num_layers: int, *others: Any, **options: Any
) -> int:
    """Over all layers. SGLang divides its memory by this."""
    format, model = _FORMATS.get(kvc.kv_cache_dtype), kvc.model_config
    if not _chosen(kvc) or not can_transform(format):
        return original(sizer, kvc, num_layers, *others, **options)
    if format == "fp8":
        total = original(sizer, kvc, num_layers, *others, **options)
    elif kvc.use_mla_backend:
        total = num_layers * _record_bytes(model.kv_lora_rank, model.qk_rope_head_dim)
    else:
        heads = model.get_num_kv_heads(get_parallel().attn_tp_size)
        page = latens.KVCache(1, 1, heads, model.head_dim, v_dim=model.v_head_dim, format="nvfp4")
        total = num_layers * page.bytes_per_token
    return total + _will_have_residuals(kvc, str(format)) * -(-total // int(kvc.page_size))


def install() -> None:
    builder = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator"
    for target, hook in [
        (f"{builder}._resolve_kv_pool_class", _pool_class),
        (f"{builder}._build_mha_quant_method", _quantizer),
        (f"{builder}._build_mla_fp4_kv_pool", _latent_fp4_pool),
        (
            "sglang.srt.model_executor.pool_configurator.DefaultPoolConfigurator._compute_cell_size",
            _token_bytes,
        ),
    ]:
        HookRegistry.register(target, hook, HookType.AROUND)
