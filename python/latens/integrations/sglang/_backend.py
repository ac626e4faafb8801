"""The class that SGLang loads once Latens is chosen, and what it refuses of a loaded model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import TreeMaskMode, VerifyMask
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import (
    attention_backends,
    get_exec,
    get_parallel,
    get_spec,
    max_speculative_num_draft_tokens,
)

from latens import _core
from latens.integrations._serving import takes_dim
from latens.integrations.sglang._arguments import refuse
from latens.integrations.sglang._interface import NAME
from latens.integrations.sglang._layers import DraftSteps, Layers
from latens.integrations.sglang._pools import Pool


def _unsupported(runner: Any, layers: list[Any]) -> Iterator[str]:
    pool, device = runner.token_to_kv_pool, torch.device(runner.device).type
    if not isinstance(pool, Pool):
        yield f"a {type(pool).__name__}"
    elif pool.format is None or (pool.dtype.itemsize > 1 and pool.dtype != runner.dtype):
        yield f"a {pool.dtype} cache in a {runner.dtype} model"
    elif pool.dtype.itemsize == 1 and not runner.is_draft_worker and set(attention_backends()) != {NAME}:
        yield "a quantized cache that another backend reads too"
    elif pool.format == "nvfp4" and getattr(pool, "post_capture_active", False):
        yield "an NVFP4 cache that is sized after capture"
    graphs = get_exec().graph.cuda_graph_config
    findings = {
        f"the device {device}": device not in ("cpu", "cuda"),
        "a float32 model on a GPU": device == "cuda" and runner.dtype == torch.float32,
        "this GPU, in this build": device == "cuda" and not any(backend for *_, backend in _core.gpus()),
        "a model whose attention is not SGLang's RadixAttention": not layers,
        "a cache layout other than nhd": getattr(pool, "kv_cache_layout", "nhd") != "nhd",
        "virtual cache slots": runner.token_to_kv_pool_allocator.hands_out_virtual_ids,
        "SGLang's context parallelism": get_parallel().dcp_enabled or get_parallel().attn_cp_size > 1,
        "full CUDA graphs for prefill": graphs is not None and graphs.prefill.backend == "full",
        "diffusion decoding": get_exec().dllm.dllm_algorithm is not None,
        "chunked attention": runner.attention_chunk_size is not None and any(x.use_irope for x in layers),
        "attention that is not causal": any(
            x.is_cross_attention or x.attn_type != AttentionType.DECODER for x in layers
        ),
        "a window that a block of queries shares": any(x.window_anchor_at_start for x in layers),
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
    def __init__(self, runner: Any) -> None:
        layers = [module for module in runner.model.modules() if isinstance(module, RadixAttention)]
        refuse(_unsupported(runner, layers))
        pool = runner.token_to_kv_pool
        pool.wrap_layers(layers)
        super().__init__(runner.req_to_token_pool, pool, ngrams=runner.spec_algorithm.is_ngram())
        self._verifies = not runner.spec_algorithm.is_none() and not runner.is_draft_worker
        self._mask = None
        self._reserve_masks(len(runner.req_to_token_pool.req_to_token))

    def _reserve_masks(self, requests: int) -> None:
        """A chain is causal and needs no mask, but SGLang writes one, and this kind is the smallest."""
        if self._verifies and (self._mask is None or not self._mask.fits(requests)):
            size = requests * max_speculative_num_draft_tokens() ** 2
            masks = self.req_to_token_pool.req_to_token.new_ones(size, dtype=torch.bool)
            self._mask = VerifyMask(buffer=masks, mode=TreeMaskMode.QLEN_ONLY, max_bs=requests)
            self._trees = masks if self._ngrams or get_spec().speculative_eagle_topk > 1 else None

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._reserve_masks(max_bs)

    @property
    def verify_mask(self) -> Any:
        return self._mask


def _draft_backend(
    original: Callable[..., object],
    factory: Any,
    backend_name: str,
    backend_map: dict[str, object],
    error_template: str,
    stamps_children: bool = False,
) -> object:
    """SGLang has a fixed table of the backends that a draft model can use."""

    def create() -> tuple[str, object]:
        runner = factory.draft_model_runner
        if not stamps_children:
            return NAME, LatensBackend(runner)
        backends: list[Layers] = [LatensBackend(runner) for _ in range(factory.speculative_num_steps - 1)]
        return NAME, DraftSteps(backends, factory.topk)

    return original(factory, backend_name, backend_map | {NAME: create}, error_template, stamps_children)


def _draft_graphs(found: type | None, **_: object) -> type | None:
    """SGLang also has a fixed list of those whose draft extend it captures."""
    from sglang.srt.speculative.eagle_worker_v2 import EAGLEDraftExtendCudaGraphRunner

    return found or EAGLEDraftExtendCudaGraphRunner


@functools.cache
def install_drafts() -> None:
    """Called only in a process whose draft model runs on Latens."""
    package = "sglang.srt.speculative"
    HookRegistry.register(
        f"{package}.draft_utils.DraftBackendFactory._create_backend", _draft_backend, HookType.AROUND
    )
    HookRegistry.register(f"{package}.eagle_worker_v2._select_spec_graph_runner_cls", _draft_graphs)
    HookRegistry.apply_hooks()
