"""The plugin in real SGLang engines on the CPU, and on SGLang's own classes. Run this file on its own."""

import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import latens
from latens.integrations.sglang import _create
from support import engines, sglang_models
from support.cases import assert_same_bits

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def sglang(request):
    engines.require_alone(request, "sglang")
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    os.environ.update(USE_HUB_KERNELS="0")
    import sglang
    from sglang.srt.plugins import load_plugins

    load_plugins()
    return sglang


def serve(folder, page, cache_type):
    """(prompt, tokens, logprobs) for each request, and how many tokens came from the prefix cache."""
    import sglang

    options = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "grammar_backend": "none"}
    options |= {
        "max_total_tokens": 2048,
        "context_length": 512,
        "page_size": page,
        "kv_cache_dtype": cache_type,
    }
    options |= {"chunked_prefill_size": 32, "enable_mixed_chunk": True, "disable_overlap_schedule": True}
    options |= {"host": "127.0.0.1", "nccl_port": 1}  # which is never opened, as the ranks meet in a file
    engine = sglang.Engine(model_path=folder, attention_backend="latens", **options)
    answers, cached = [], 0
    try:
        sampling = {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}
        for prompts in engines.rounds_of_prompts(48, 40):
            results = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True)
            for prompt, result in zip(prompts, results, strict=True):
                logprobs, tokens, _ = zip(*result["meta_info"]["output_token_logprobs"], strict=True)
                answers.append((prompt, list(tokens), logprobs))
                cached += result["meta_info"]["cached_tokens"]
    finally:
        engine.shutdown()
    return answers, cached


@pytest.fixture
def served(sglang, tmp_path, monkeypatch):
    # Without its own CPU kernels, SGLang imports vLLM's for RoPE, and then does RoPE in torch.
    (tmp_path / "unused" / "vllm").mkdir(parents=True)
    (tmp_path / "unused" / "vllm" / "_custom_ops.py").write_text("rotary_embedding = None")
    monkeypatch.syspath_prepend(tmp_path / "unused")

    def run(folder, page, cache_type, statistics=""):
        monkeypatch.setenv("LATENS_STATISTICS", str(statistics))
        monkeypatch.setenv("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{tmp_path}/store")
        # An engine that shuts down ends all children of its process, so each gets a process of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(serve, folder, page, cache_type).result()

    return run


@pytest.mark.parametrize(
    ("kind", "cache_type"), [("biased", "nvfp4"), ("biased", "fp8_e4m3"), ("mla", "nvfp4")]
)
def test_a_quantized_cache_is_fitted_to_the_model(served, tmp_path, kind, cache_type):
    """Neither model can be served from a plain cache."""
    folder, file = engines.hard_model(tmp_path / "model", kind), tmp_path / "statistics"
    answers, cached = served(folder, 16, cache_type, file)
    assert cached == 2 * 48
    assert file.exists()
    steps = [(prompt, tokens, [[token] for token in tokens]) for prompt, tokens, _ in answers]
    model = sglang_models.load(folder, torch.float32, "cpu")
    exact, plain = (sglang_models.logprobs(model, steps, name)[:, 0] for name in ("auto", cache_type))
    got = torch.tensor([x for *_, own in answers for x in own])
    assert (got - exact).abs().mean() < (plain - exact).abs().mean() / 3


@pytest.mark.parametrize(
    ("kind", "page", "cache_type"), [("real", None, "auto"), ("windows", 1, "nvfp4"), ("mla", 16, "auto")]
)
def test_an_engine_matches_transformers(served, request, tmp_path, kind, page, cache_type):
    folder = str(
        request.getfixturevalue("real_model") if kind == "real" else engines.small_model(tmp_path, kind)
    )
    answers, cached = served(folder, page, cache_type, "none")
    assert cached == 2 * 48
    steps = [(prompt, tokens, [[token] for token in tokens]) for prompt, tokens, _ in answers]
    expected = sglang_models.logprobs(sglang_models.load(folder, torch.float32, "cpu"), steps, cache_type)
    assert (torch.tensor([x for *_, own in answers for x in own]) - expected[:, 0]).abs().max() < 1e-3


TYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn, "nvfp4": torch.float4_e2m1fn_x2}


@pytest.fixture
def runner(sglang):
    """What a backend reads of a model runner, on SGLang's own classes."""
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
    from sglang.srt.runtime_context import get_context
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    from latens.integrations.sglang._pools import PerHeadPool

    with get_context().override_server_args(device="cpu", attention_backend="latens"):
        yield SimpleNamespace(
            device="cpu",
            dtype=torch.bfloat16,
            token_to_kv_pool=PerHeadPool(64, 16, torch.bfloat16, 2, 64, 1, "cpu", False),
            req_to_token_pool=ReqToTokenPool(4, 64, "cpu", False),
            token_to_kv_pool_allocator=SimpleNamespace(hands_out_virtual_ids=False),
            model=RadixAttention(4, 64, 0.125, 2, 0),
            spec_algorithm=SpeculativeAlgorithm.NONE,
            attention_chunk_size=None,
            is_draft_worker=False,
        )


@pytest.mark.parametrize("format", TYPES)
@pytest.mark.parametrize("mla", [False, True], ids=["per_head", "mla"])
def test_a_pool_stores_and_moves_tokens_with_their_scales(runner, monkeypatch, mla, format):
    from latens.integrations.sglang import _pools

    monkeypatch.setenv("SGLANG_NATIVE_MOVE_KV_CACHE", "1")  # its kernel is not installed
    layer, scales = runner.model, (1.0, 1.0) if format == "bf16" else (64.0, 0.25)
    layer.k_scale, layer.v_scale = 64.0, 0.25  # as --quantization-param-path sets them
    if mla:
        pool = _pools.LatentPool(64, 16, TYPES[format], 512, 64, 1, "cpu", False)
        cache, parts = latens.MLACache(5, 16, format=format, scale=scales[0]), [(3, 512), (3, 64)]
    else:
        pool = _pools.PerHeadPool(64, 16, TYPES[format], 2, 64, 1, "cpu", False, v_head_dim=32)
        cache = latens.KVCache(5, 16, 2, 64, v_dim=32, format=format, k_scale=scales[0], v_scale=scales[1])
        parts = [(3, 2, 64), (3, 2, 32)]
    runner.token_to_kv_pool = pool
    _create(runner)
    a, b, slots = (
        1000 * torch.randn(parts[0]).bfloat16(),
        torch.randn(parts[1]).bfloat16(),
        torch.arange(20, 23),
    )
    cache.append(a, b, slots)
    door = pool.layer_router.layer(0)  # which the models' own writes go through
    door.store_mla(layer, slots, a[:, None], b[:, None]) if mla else door.store(layer, slots, a, b)
    pool.move_kv_cache(slots + 30, slots)
    assert_same_bits(pool.cache(0).read(slots + 30), cache.read(slots))
    if mla:
        assert_same_bits([x[:, 0] for x in door.read_mla(layer, slots, torch.float32)], cache.read(slots))
    assert torch.tensor(pool.get_kv_size_bytes()).sum() == 80 * cache.bytes_per_token
    if format == "nvfp4":
        with pytest.raises(ValueError, match="reads or writes the cache itself"):
            door.key()
        sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "v_head_dim": 32}
        model = SimpleNamespace(get_num_kv_heads=lambda _: 2, **sizes)
        builder = SimpleNamespace(
            kv_cache_dtype=pool.dtype,
            model_config=model,
            use_mla_backend=mla,
            is_draft_worker=False,
            page_size=16,
        )
        from sglang.srt.model_executor.pool_configurator import DefaultPoolConfigurator

        assert DefaultPoolConfigurator._compute_cell_size(None, builder, 7) == math.ceil(
            7 * cache.bytes_per_token * 17 / 16
        )


@pytest.mark.parametrize("case", ["fitted", "small_pages", "exchanged", "own_scales", "no_statistics"])
def test_an_fp8_pool_leaves_room_for_residuals_only_if_it_gets_them(sglang, monkeypatch, case):
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.runtime_context import get_context

    from latens.integrations.sglang import _pools

    monkeypatch.setenv("LATENS_STATISTICS", "none" if case == "no_statistics" else "")
    layer = RadixAttention(4, 64, 0.125, 2, 0)
    layer.k_scale = 0.5 if case == "own_scales" else None
    builder = SimpleNamespace(
        kv_cache_dtype=TYPES["fp8"], model=layer, model_config=None, is_draft_worker=False
    )
    builder.page_size, mode = 8 if case == "small_pages" else 32, "decode" if case == "exchanged" else "null"
    with get_context().override_server_args(
        device="cpu", attention_backend="latens", disaggregation_mode=mode
    ):
        assert _pools._token_bytes(lambda *_: 3200, None, builder, 7) == (3300 if case == "fitted" else 3200)


def test_a_layer_that_shares_keys_is_measured_on_its_owners(sglang):
    from latens.integrations import _fitting
    from latens.integrations.sglang import _calibration

    sizes = {
        "tp_q_head_num": 2,
        "qk_head_dim": 16,
        "scaling": 0.25,
        "logit_cap": 0,
        "sliding_window_size": -1,
    }
    layer, pool = SimpleNamespace(layer_id=0, **sizes), SimpleNamespace(cache=lambda _: None)
    state, (q, k, v) = (_fitting.Observer(), pool, {}, {}), torch.randn(3, 5, 2, 16)
    own = _calibration._attend(*state, q, k, v, layer)
    assert torch.equal(_calibration._attend(*state, q, None, None, layer), own)


def resolved(folder, **options):
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.server_args import ServerArgs

    args = ServerArgs(model_path=folder, device="cpu", **{"attention_backend": "latens"} | options)
    args.resolve_once()
    return resolving_view(args)


def test_the_defaults_suit_latens_and_nothing_else(sglang, tmp_path):
    folder = engines.small_model(tmp_path, "windows")
    args = resolved(folder, kv_cache_dtype="nvfp4", speculative_algorithm="NGRAM")
    assert (args.page_size, args.prefill_attention_backend, args.speculative_eagle_topk) == (32, None, 10)
    assert resolved(folder).page_size == 16
    assert resolved(folder, kv_cache_dtype="fp8_e4m3").page_size == 32
    assert resolved(folder, chunked_prefill_size=1000).page_size == 1
    assert resolved(folder, attention_backend="torch_native").page_size == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kv_cache_dtype": "fp4_mx_block16"}, "--kv-cache-dtype fp4_mx_block16"),
        ({"kv_cache_dtype": "nvfp4", "quantization_param_path": "x"}, "NVFP4 with --quantization-param-path"),
        ({"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 300}, "more than 256 draft"),
        ({"kv_cache_dtype": "nvfp4", "enable_flexkv": True}, "NVFP4 with a cache on the host"),
        ({"enable_nvidia_megakernel": True}, "--enable-nvidia-megakernel"),
    ],
)
def test_arguments_are_refused_before_the_model_loads(sglang, tmp_path, options, reason):
    with pytest.raises(ValueError, match=f"latens attention backend does not support .*{reason}"):
        resolved(engines.small_model(tmp_path, "mla"), **options)


def test_a_model_for_which_sglang_overrules_the_flag_is_refused(sglang, tmp_path, monkeypatch):
    from sglang.srt.arg_groups import overrides, resolution_hooks

    def overrule(args, stage):  # as its settings for DeepSeek-V4 do
        overrides.declare_resolution(args, "test", attention_backend="torch_native")
        stage(args)

    monkeypatch.setitem(resolution_hooks._HOOKS, "handle_model_specific_adjustments", [overrule])
    with pytest.raises(ValueError, match="for which SGLang takes its torch_native backend"):
        resolved(engines.small_model(tmp_path, "mla"))


def test_a_model_or_a_missing_interface_is_refused_at_start_up(runner, monkeypatch):
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    assert isinstance(_create(runner), AttentionBackend)
    runner.token_to_kv_pool = MHATokenToKVPool(64, 16, torch.bfloat16, 2, 64, 1, "cpu", False)
    runner.model.is_cross_attention = True
    with pytest.raises(ValueError, match="a MHATokenToKVPool; attention that is not causal"):
        _create(runner)
    monkeypatch.delattr(AttentionBackend, "verify_mask")
    with pytest.raises(ImportError, match=r"sglang \S+ lacks \S+AttentionBackend.verify_mask\. "):
        _create(runner)
