"""SGLang's calls on a backend, as calls on Latens. This imports no SGLang, so it can be run without it."""

from typing import Any

import torch
from torch import Tensor

import latens
from latens._cache import FORMAT_OF
from latens.integrations._serving import Step


class Layers:
    """An `AttentionBackend`'s work. Its pool has a [slots, kv_heads, dim] buffer for each layer's K and V."""

    req_to_token_pool: Any
    token_to_kv_pool: Any
    page_size: int
    use_mla: bool
    forward_metadata: Step

    def init_forward_metadata(self, forward_batch: Any) -> None:
        lengths = forward_batch.seq_lens_cpu
        self._begin(forward_batch, None if lengths is None or not len(lengths) else int(lengths.max()))

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._begin(forward_batch, None)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph makes all that it needs from the runner's own buffers."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def _begin(self, batch: Any, longest: int | None) -> None:
        """Copies, since the scheduler may change its tables while the layers run."""
        table = self.req_to_token_pool.req_to_token[:, : longest : self.page_size][batch.req_pool_indices]
        if self.page_size > 1:
            table //= self.page_size
        starts, max_query_len = None, 1
        if batch.forward_mode.is_extend():
            if batch.bidir_blocks is not None:
                raise ValueError("latens: a request with bidir_prefix_len is not supported")
            starts = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
            max_query_len = max(batch.extend_seq_lens_cpu)
        self.forward_metadata = Step(table, batch.seq_lens.to(torch.int32, copy=True), starts, max_query_len)

    def _pages(self, buffer: Tensor) -> Tensor:
        pages = len(buffer) // self.page_size
        return buffer[: pages * self.page_size].view(pages, self.page_size, *buffer.shape[1:])

    def _cache(self, layer: Any) -> latens.MLACache | latens.KVCache:
        pool = self.token_to_kv_pool
        k = self._pages(pool.get_key_buffer(layer.layer_id))
        format = FORMAT_OF[k.dtype]
        if self.use_mla:  # with no scale, as the model itself writes some of the records that way
            dims = {"latent_dim": pool.kv_lora_rank, "rope_dim": pool.qk_rope_head_dim}
            return latens.MLACache.wrap(k[:, :, 0], format=format, **dims)
        scales = (layer.k_scale_float, layer.v_scale_float) if format == "fp8" else (None, None)
        v = self._pages(pool.get_value_buffer(layer.layer_id))
        return latens.KVCache.wrap(k, v, format=format, k_scale=scales[0] or 1.0, v_scale=scales[1] or 1.0)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: object,
    ) -> Tensor:
        for name, value in others.items():
            if value is not None:
                raise ValueError(f"latens: a model whose attention takes {name} is not supported")
        step, cache = self.forward_metadata, self._cache(layer)
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        window = layer.sliding_window_size + 1 if layer.sliding_window_size >= 0 else None
        options = {
            "scale": layer.scaling,
            "softcap": layer.logit_cap or None,
            "sinks": None if sinks is None else sinks.float(),
        }
        if isinstance(cache, latens.MLACache) and layer.v_head_dim != cache.latent_dim:
            # A prefill with no prefix comes expanded, and the model has stored its latents.
            starts = step.batch[2]
            assert k is not None and v is not None and starts is not None  # noqa: PT018
            return latens.varlen_attention(q, k, v, starts, starts, window=window, **options)[0].flatten(1)
        if save_kv_cache and k is not None:
            if isinstance(cache, latens.MLACache):
                k, v = k[:, 0, : cache.latent_dim], k[:, 0, cache.latent_dim :]
            cache.append(k, v, forward_batch.out_cache_loc)
        return step.attend(layer, q, cache, window, **options)[0].flatten(1)

    forward_decode = forward_extend
