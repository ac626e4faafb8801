"""Fits a model runner's quantized cache to its model, before any graph is captured."""

import contextlib
import functools
from typing import Any

import torch
from sglang.srt import runtime_context as settings
from sglang.srt.environ import envs
from sglang.srt.hf_transformers import get_tokenizer
from sglang.srt.layers.logits_processor import autotune_dummy_run_mode
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

import latens
from latens._statistics.layer import can_transform
from latens._statistics.model import NONE
from latens.integrations import _fitting
from latens.integrations.sglang._layers import Layers, options_of
from latens.integrations.sglang._pools import exchanges_pages


def fit(runner: Any, eager_runner: Any) -> None:
    """A draft model's cache stays plain."""
    backend, pool = runner.attn_backend, runner.token_to_kv_pool
    if runner.is_draft_worker or not isinstance(backend, Layers) or not can_transform(pool.format):
        return
    loading = settings.get_model()
    exchanges = exchanges_pages()
    if (setting := _fitting.setting_for(pool.format, exchanges)) == NONE:
        return
    if loading.is_startup_weight_load_overlap:
        if setting is None and pool.format == "fp8":
            return
        raise ValueError(
            "latens: a model cannot be measured before its weights have loaded, as "
            f"--startup-weight-load-mode overlap would have it. {_fitting.VARIABLE}={NONE} skips that"
        )

    statistics = None
    if setting is not None or loading.load_format != "dummy":
        parallel, model = settings.get_parallel(), runner.model_config
        replicas = parallel.attn_tp_size // (1 if runner.use_mla_backend else model.get_total_num_kv_heads())
        ranks = _fitting.Ranks(
            parallel.attn_tp_group.cpu_group, parallel.pp_group.cpu_group, max(replicas, 1)
        )
        observe = functools.partial(_observe, runner, eager_runner)
        statistics = _fitting.statistics_for(setting, observe, model.context_len, ranks)[0]

    def options(layer: Any, cache: Any) -> dict[str, Any]:
        latent_dim = getattr(cache, "latent_dim", 0)
        if statistics is not None:
            return statistics[str(layer.layer_id)].cache_options(
                latent_dim, bool(layer.logit_cap), cache.device
            )
        heads, dim = (1, latent_dim + cache.rope_dim) if latent_dim else (cache.kv_heads, cache.head_dim)
        return _fitting.neutral(heads, dim, cache.device)

    pool.fit_layers(options, residuals=not exchanges)


@torch.inference_mode()
def _observe(runner: Any, eager_runner: Any, observer: _fitting.Observer) -> None:
    """Within SGLang's dummy runs, which set up all that a forward pass needs."""
    serving, model, pool = settings.get_serving(), runner.model_config, runner.token_to_kv_pool
    tokenizer = None
    if not serving.skip_tokenizer_init:
        tokenizer = get_tokenizer(
            serving.tokenizer_path,
            tokenizer_mode=serving.tokenizer_mode,
            trust_remote_code=settings.get_model().trust_remote_code,
            revision=settings.get_model().revision,
        )
    sample = _fitting.Sample(model.context_len, model.vocab_size, tokenizer)
    latents: dict[str, Tensor] = {}

    def keep(layer: Any, layer_id: object, where: object, latent: Tensor, rope: Tensor) -> None:
        latents.update(latent=latent, rope=rope)

    with contextlib.ExitStack() as undo:
        for owner, name, stand_in in [
            (runner.attn_backend, "forward_extend", functools.partial(_attend, observer, pool, latents, {})),
            (pool, "_append", keep),
            (runner.model, "forward", _through_pipeline(runner.model.forward)),
        ]:
            had = vars(owner).get(name)
            undo.callback(*((delattr, owner, name) if had is None else (setattr, owner, name, had)))
            setattr(owner, name, stand_in)
        undo.enter_context(eager_runner.model_context())
        undo.enter_context(autotune_dummy_run_mode(run_lm_head=False))
        multiple, most = (
            settings.get_parallel().attn_tp_size,
            settings.max_prefill_buffer_tokens() or sample.left,
        )
        if not get_moe_a2a_backend().is_none():  # a dummy run reaches the experts as a decode does
            most = min(most, envs.SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK.get())
        while sample.left:
            count = -(-min(sample.left, most) // multiple) * multiple
            buffers = eager_runner._alloc_dummy_decode_buffers(
                1, num_tokens_per_req=count, allocate_logits_buffer=False
            )
            buffers.input_ids[:], buffers.positions[:] = sample.take(count, buffers.positions.device)
            buffers.mrope_positions[:] = buffers.positions
            eager_runner._dummy_run(
                1, forward_mode_override=ForwardMode.EXTEND, buffers=buffers, extend_num_tokens_per_req=count
            )


def _through_pipeline(forward: Any) -> Any:
    """A dummy run passes nothing from stage to stage."""
    pipeline = settings.get_parallel().pp_group

    @functools.wraps(forward)
    def run(*arguments: Any, **named: Any) -> Any:
        if not pipeline.is_first_rank:
            named["pp_proxy_tensors"] = PPProxyTensors(pipeline.recv_tensor_dict())
        result = forward(*arguments, **named)
        if not pipeline.is_last_rank:
            pipeline.send_tensor_dict(result.tensors)
        return result

    return run


def _attend(
    observer: _fitting.Observer,
    pool: Any,
    latents: dict[str, Tensor],
    shared: dict[str, tuple[Tensor, Tensor]],
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    layer: Any,
    *_: object,
    sinks: Tensor | None = None,
    **__: object,
) -> Tensor:
    name, cache = str(layer.layer_id), pool.cache(layer.layer_id)
    q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
    if not isinstance(cache, latens.MLACache) or layer.v_head_dim == cache.latent_dim:
        window, options = options_of(layer, sinks)
        if k is not None and v is not None:  # or else the layer reads an earlier one's
            shared[name] = k, v
        return observer.per_head(name, q, *shared[name], window=window, **options).flatten(1)

    def project(latent: Tensor) -> Any:
        both = layer.kv_b_proj(latent)[0].view(len(latent), layer.tp_q_head_num, -1)
        return both.tensor_split((layer.qk_head_dim - cache.rope_dim,), 2)

    # An MLA prefill comes expanded, and the model has just stored its latents.
    return observer.latent(name, q, latents["latent"], latents["rope"], project, layer.scaling).flatten(1)


def _before_graphs(original: Any, *, model_runner: Any, eager_runner: Any, **others: Any) -> Any:
    if not hasattr(model_runner, "_latens_fitted"):  # graphs may be captured again, with pages in use
        model_runner._latens_fitted = True
        fit(model_runner, eager_runner)
    return original(model_runner=model_runner, eager_runner=eager_runner, **others)


@functools.cache
def install() -> None:
    """Called only in a process whose model runs on Latens."""
    target = "sglang.srt.model_executor.model_runner_components.cuda_graph_setup.capture_prefill_graph"
    HookRegistry.register(target, _before_graphs, HookType.AROUND)
    HookRegistry.apply_hooks()
