"""The plugin in real SGLang engines on the CPU, and on SGLang's own classes. Run this file on its own."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import engines
from latens.integrations import _serving
from latens.integrations.sglang import _create
from test_sglang_calls import sglang_buffer

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def sglang(request):
    engines.require_alone(request, "sglang")
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    os.environ.update(USE_HUB_KERNELS="0")
    import sglang

    return sglang


def serve(folder, page):
    """(prompt, tokens, logprobs) for each request, and how many tokens came from the prefix cache."""
    import sglang

    options = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "grammar_backend": "none"}
    options |= {
        "max_total_tokens": 2048,
        "context_length": 512,
        "chunked_prefill_size": 32,
        "page_size": page,
    }
    options |= {
        "enable_mixed_chunk": True,
        "disable_hybrid_swa_memory": True,
        "disable_overlap_schedule": True,
    }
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


@pytest.mark.parametrize(("kind", "page"), [("real", 16), ("windows", 1), ("mla", 16)])
def test_an_engine_matches_transformers(sglang, request, tmp_path, monkeypatch, kind, page):
    monkeypatch.setenv("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{tmp_path}/store")
    # Without its own CPU kernels, SGLang imports vLLM's for RoPE, and then does RoPE in torch.
    (tmp_path / "unused" / "vllm").mkdir(parents=True)
    (tmp_path / "unused" / "vllm" / "_custom_ops.py").write_text("rotary_embedding = None")
    monkeypatch.syspath_prepend(tmp_path / "unused")
    folder = str(
        request.getfixturevalue("real_model") if kind == "real" else engines.small_model(tmp_path, kind)
    )
    # An engine that shuts down ends all children of its process, so each gets a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        answers, cached = pool.submit(serve, folder, page).result()
    assert cached == 2 * 48
    assert engines.error_of(folder, answers) < 1e-3


@pytest.fixture
def runner(sglang, monkeypatch):
    """What a backend reads of a model runner, on SGLang's own pools and layers."""
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
    from sglang.srt.runtime_context import get_context
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    with get_context().override_server_args(device="cpu"):
        yield SimpleNamespace(
            device="cpu",
            dtype=torch.bfloat16,
            page_size=16,
            token_to_kv_pool=MHATokenToKVPool(64, 16, torch.bfloat16, 2, 64, 1, "cpu", False),
            req_to_token_pool=ReqToTokenPool(4, 64, "cpu", False),
            token_to_kv_pool_allocator=SimpleNamespace(hands_out_virtual_ids=False),
            model=RadixAttention(4, 64, 0.125, 2, 0),
            spec_algorithm=SpeculativeAlgorithm.NONE,
            attention_chunk_size=None,
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_the_layouts_are_sglangs(runner, dtype):
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool

    per_head = MHATokenToKVPool(64, 16, dtype, 2, 64, 1, "cpu", False)
    for buffer in per_head.get_key_buffer(0), per_head.get_value_buffer(0):
        assert engines.layout(buffer) == engines.layout(sglang_buffer(64, 16, 2, 64, dtype))
    records = MLATokenToKVPool(64, 16, dtype, 512, 64, 1, "cpu", False).get_key_buffer(0)
    assert engines.layout(records) == engines.layout(sglang_buffer(64, 16, 1, 576, dtype))
    assert runner.req_to_token_pool.req_to_token.dtype == torch.int32


def test_a_configuration_or_release_is_refused_at_start_up(runner, monkeypatch):
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    assert isinstance(_create(runner), AttentionBackend)
    runner.token_to_kv_pool = MHATokenToKVPool(64, 16, torch.float8_e5m2, 2, 64, 1, "cpu", False)
    runner.spec_algorithm, runner.model.is_cross_attention = SpeculativeAlgorithm.EAGLE, True
    with pytest.raises(
        ValueError, match=r"--kv-cache-dtype.*; speculative decoding; attention that is not causal"
    ):
        _create(runner)
    monkeypatch.setattr(_serving, "version", lambda _: "0.5.23")
    with pytest.raises(ValueError, match=r"supports sglang 1\.0\.x, but 0\.5\.23 is installed"):
        _create(runner)
