"""Fits a worker's quantized cache to its model, once that has loaded and before the cache is sized."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.sequence import IntermediateTensors
from vllm.tokenizers import cached_tokenizer_from_config

from latens._statistics.layer import can_transform
from latens._statistics.model import NONE
from latens.integrations import _fitting
from latens.integrations._serving import require_interface
from latens.integrations.vllm import _guards, _interface, _layers


def fit(worker: Any) -> float:
    """Returns the share of the cache's memory that is left for pages."""
    config, runner = worker.vllm_config, worker.model_runner
    if any(isinstance(each, _layers.Adapted) and not each.is_fitted for each in runner.get_model().modules()):
        return 1
    layers = _layers_of(runner.get_model())
    # The same for all workers, though a stage of a pipeline may have no such layer.
    format = (_layers.MLA_FORMATS if config.model_config.use_mla else _layers.KV_FORMATS).get(
        config.cache_config.cache_dtype
    )
    if format is None or not can_transform(format):
        return 1
    exchanges = _guards.exchanges_pages(config)
    if (setting := _fitting.setting_for(format, exchanges)) == NONE:
        return 1

    if setting is None and config.load_config.load_format == "dummy":
        statistics = None
    else:
        tensor, model = get_tp_group(), config.model_config
        heads = 1 if model.use_mla else model.get_total_num_kv_heads()
        ranks = _fitting.Ranks(tensor.cpu_group, get_pp_group().cpu_group, max(tensor.world_size // heads, 1))
        observe = functools.partial(_observe, runner, config, layers)
        statistics, digest = _fitting.statistics_for(setting, observe, model.max_model_len, ranks)
        if exchanges and "nixl" in repr(config.kv_transfer_config).lower():
            _add_to_handshake(digest)

    # A file of statistics is the target's alone, so a draft whose pages travel stays plain.
    if not exchanges and (drafting := _layers_of_draft(runner, config)):
        layers += drafting
        if statistics is not None:
            observe = functools.partial(_observe_draft, runner, config, drafting)
            statistics |= _fitting.local_statistics(observe, config.model_config.max_model_len)

    # vLLM would move a page without its residuals: to another engine, or in a hybrid's prefix cache.
    has_residuals = not exchanges and not config.model_config.is_hybrid
    has_residuals &= not hasattr(config.model_config.hf_text_config, "index_topk")  # a selection adds none
    residuals = _layers.Residuals() if has_residuals else None
    for layer in (each for each in layers if _owner(each) == each.layer_name):
        impl = layer.impl
        has_scales = any(bool((scale != 1).any()) for scale in (layer._k_scale, layer._v_scale))
        if not can_transform(impl.format) or (impl.format == "fp8" and has_scales):
            continue
        latent_dim = getattr(impl, "kv_lora_rank", 0)
        if statistics is None:
            impl.options = _fitting.neutral(impl.num_kv_heads, impl.head_size, runner.device)
        else:
            softcap = bool(getattr(impl, "softcap", None))
            impl.options = statistics[layer.layer_name].cache_options(latent_dim, softcap, runner.device)
        impl.residuals = residuals
    _follow_owners(config.compilation_config.static_forward_context)
    page_size: int = config.cache_config.block_size
    return page_size / (page_size + any(layer.impl.residuals is not None for layer in layers))


def _layers_of(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(getattr(each, "impl", None), _layers.Fitted)]


def _layers_of_draft(runner: Any, config: Any) -> list[Any]:
    """Only a whole model runs on tokens alone. A head such as EAGLE's needs the target's hidden states."""
    is_whole = config.speculative_config is not None and config.speculative_config.method == "draft_model"
    draft = runner.get_draft_model() if is_whole else None  # a pipeline's last stage has it
    return [] if draft is None else _layers_of(draft)


def _owner(layer: Any) -> str:
    """The name of the layer whose keys it reads."""
    return str(getattr(layer, "kv_sharing_target_layer_name", None) or layer.layer_name)


def _follow_owners(layers: dict[str, Any]) -> None:
    """A layer that reads another's pages, as a draft of Gemma 4 does, needs that layer's transform."""
    for layer in layers.values():
        if isinstance(impl := getattr(layer, "impl", None), _layers.Fitted):
            owner = layers[_owner(layer)].impl
            impl.options, impl.residuals = owner.options, owner.residuals


def _add_to_handshake(digest: str) -> None:
    """NIXL refuses a peer whose hash differs."""
    require_interface("vllm", _interface.TO_EXCHANGE)
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker

    own = base_worker.compute_nixl_compatibility_hash
    base_worker.compute_nixl_compatibility_hash = lambda *args, **named: f"{own(*args, **named)}-{digest}"


@contextlib.contextmanager
def _observed(config: Any, layers: list[Any], observer: _fitting.Observer) -> Iterator[None]:
    shared: dict[str, tuple[Tensor, Tensor]] = {}
    with contextlib.ExitStack() as undo, set_current_vllm_config(config), torch.inference_mode():
        for layer in layers:
            attend = _attend_latents if isinstance(layer.impl, _layers.Latent) else _attend_heads
            entry = "observe" if isinstance(layer, _layers.Adapted) else "forward"
            setattr(layer, entry, functools.partial(attend, observer, shared, layer))
            undo.callback(delattr, layer, entry)
        yield


def _observe(runner: Any, config: Any, layers: list[Any], observer: _fitting.Observer) -> None:
    """Within vLLM's dummy runs, which set up all that a forward pass needs but its tokens."""
    model = config.model_config
    sample = _fitting.Sample(model.max_model_len, model.get_vocab_size(), cached_tokenizer_from_config(model))
    with _observed(config, layers, observer), contextlib.ExitStack() as undo:
        undo.callback(setattr, runner, "model", runner.model)
        runner.model = _OnSample(runner.model, sample)
        while left := sample.left:
            runner._dummy_run(min(left, runner.max_num_tokens), skip_attn=True, is_profile=True)
            if sample.left == left:
                raise RuntimeError("vLLM's dummy run did not call the model")


def _observe_draft(runner: Any, config: Any, layers: list[Any], observer: _fitting.Observer) -> None:
    target, own = config.model_config, config.speculative_config.draft_model_config
    context = min(target.max_model_len, own.max_model_len)
    sample = _fitting.Sample(context, own.get_vocab_size(), cached_tokenizer_from_config(target))
    draft = _OnSample(runner.get_draft_model(), sample)
    with _observed(config, layers, observer), runner.draft_context():
        while count := min(sample.left, runner.max_num_tokens):
            places = torch.zeros(count, dtype=torch.int64, device=runner.device)
            with set_forward_context(None, config, num_tokens=count):
                draft(input_ids=places.int(), positions=places)


class _OnSample:
    """Stands in for the model. It runs that without compiling, on the sample."""

    def __init__(self, model: Any, sample: _fitting.Sample) -> None:
        self._model, self._sample = model, sample

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        context, pipeline, dummy = get_forward_context(), get_pp_group(), inputs["positions"]
        context.skip_compiled, context.is_padding = True, None
        ids, positions = self._sample.take(dummy.shape[-1], dummy.device)
        inputs["positions"] = positions.to(dummy.dtype).expand_as(dummy).contiguous()
        if inputs.get("input_ids") is not None:
            inputs["input_ids"] = ids.to(inputs["input_ids"].dtype)
        if inputs.get("inputs_embeds") is not None:
            inputs["inputs_embeds"] = self._model.embed_input_ids(ids)
        if not pipeline.is_first_rank:
            inputs["intermediate_tensors"] = IntermediateTensors(pipeline.recv_tensor_dict())
        result = self._model(**inputs)
        if not pipeline.is_last_rank:
            pipeline.send_tensor_dict(result.tensors)
        return result


def _attend_heads(
    observer: _fitting.Observer,
    shared: dict[str, tuple[Tensor, Tensor]],
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_: object,
    **__: object,
) -> Tensor:
    impl, tokens = layer.impl, len(query)
    if _owner(layer) == layer.layer_name:
        shared[layer.layer_name] = (
            key.view(tokens, impl.num_kv_heads, -1),
            value.view(tokens, impl.num_kv_heads, -1),
        )
    q = query.view(tokens, impl.num_heads, -1)
    return observer.per_head(
        _owner(layer), q, *shared[_owner(layer)], window=impl.window, **impl.scoring()
    ).flatten(1)


def _attend_latents(
    observer: _fitting.Observer, _: object, layer: Any, q: Tensor, latent: Tensor, rope: Tensor, **__: object
) -> Tensor:
    impl = layer.impl
    return observer.latent(layer.layer_name, q, latent, rope[:, 0], impl._project, impl.scale).flatten(1)
