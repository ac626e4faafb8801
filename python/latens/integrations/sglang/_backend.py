"""The class that SGLang loads once Latens is chosen, and what it refuses."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.runtime_context import get_exec, get_parallel

from latens import _core
from latens._cache import FORMAT_OF
from latens.integrations._serving import takes_dim
from latens.integrations.sglang._layers import Layers


def _unsupported(runner: Any) -> Iterator[str]:
    pool, device = runner.token_to_kv_pool, torch.device(runner.device).type
    if type(pool) not in (MHATokenToKVPool, MLATokenToKVPool):
        yield f"a {type(pool).__name__} (for sliding windows, pass --disable-hybrid-swa-memory)"
    elif pool.dtype not in FORMAT_OF or getattr(pool, "is_quantized_kv_cache", False):
        yield "a --kv-cache-dtype other than the model's or fp8_e4m3"
    elif pool.dtype not in (runner.dtype, torch.float8_e4m3fn):
        yield f"a {pool.dtype} cache in a {runner.dtype} model"
    layers = [module for module in runner.model.modules() if isinstance(module, RadixAttention)]
    graphs = get_exec().graph.cuda_graph_config
    findings = {
        f"the device {device}": device not in ("cpu", "cuda"),
        "a float32 model on a GPU": device == "cuda" and runner.dtype == torch.float32,
        "this GPU, in this build": device == "cuda" and not any(backend for *_, backend in _core.gpus()),
        "a cache layout other than nhd": getattr(pool, "kv_cache_layout", "nhd") != "nhd",
        "virtual cache slots": runner.token_to_kv_pool_allocator.hands_out_virtual_ids,
        "speculative decoding": not runner.spec_algorithm.is_none(),
        "SGLang's context parallelism": get_parallel().dcp_enabled or get_parallel().attn_cp_size > 1,
        "full CUDA graphs for prefill": graphs is not None and graphs.prefill.backend == "full",
        "diffusion decoding": get_exec().dllm.dllm_algorithm is not None,
        "chunked attention": runner.attention_chunk_size is not None and any(x.use_irope for x in layers),
        "attention that is not causal": any(
            x.is_cross_attention or x.attn_type != AttentionType.DECODER for x in layers
        ),
        "an output in another type than the model's": any(
            x.out_dtype not in (None, runner.dtype) for x in layers
        ),
        "a temperature that follows the position": any(x.xai_temperature_len > 0 for x in layers),
        "a head size above 576 or not a multiple of 16": not all(
            takes_dim(x.qk_head_dim) and takes_dim(x.v_head_dim) for x in layers
        ),
    }
    yield from (what for what, found in findings.items() if found)


class LatensBackend(Layers, AttentionBackend):
    def __init__(self, model_runner: Any) -> None:
        if faults := list(_unsupported(model_runner)):
            raise ValueError(f"The latens attention backend does not support {'; '.join(faults)}")
        self.req_to_token_pool = model_runner.req_to_token_pool
        self.token_to_kv_pool = model_runner.token_to_kv_pool
        self.page_size = model_runner.page_size
        self.use_mla = isinstance(self.token_to_kv_pool, MLATokenToKVPool)
