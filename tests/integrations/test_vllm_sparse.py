"""vLLM's sparse models and Kimi, in the classes that it runs on a GPU, on its CPU platform. Run this alone.

support/vllm_sparse_worker.py has the stand-ins for their CUDA kernels. None of those attends.
"""

import pytest
import torch

from support import engines, sparse_models
from support.vllm_offline import answer, imported, started

pytestmark = pytest.mark.timeout(900)
OPTIONS = {"worker_cls": "support.vllm_sparse_worker.Worker", "block_size": 64, "max_model_len": 192}


@pytest.fixture(scope="module")
def vllm(request):
    vllm = imported(request)
    import support.vllm_sparse_worker  # noqa: F401  # before the engine looks its model up

    return vllm


def layers_of(llm):
    return llm.llm_engine.vllm_config.compilation_config.static_forward_context


def errors_on(vllm, folder, monkeypatch, kind, inspect=lambda layers: None, **options):
    """The longest request selects half of its keys. It has a cached prefix, and comes in chunks."""
    served, reference = sparse_models.checkpoints_of(folder, kind)
    sparse_models.draw_transformers_selection(monkeypatch)
    backend = "LATENS" if kind == "minimax_m3" else "LATENS_MLA"
    with started(vllm, served, attention_backend=backend, **OPTIONS | options) as llm:
        answers, cached = answer(vllm, llm, engines.rounds_of_prompts(70, 100))
        inspect(layers_of(llm))
    assert cached == 2 * 64
    return engines.errors_of(reference, answers)


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm5", "minimax_m3", "kimi"])
def test_an_unquantized_cache_matches_transformers(vllm, tmp_path, monkeypatch, kind):
    def has_index_keys(layers):
        written = [bool(layer.kv_cache.any()) for name, layer in layers.items() if "index" in name]
        assert written == [True] * {"deepseek_v32": 2, "kimi": 0}.get(kind, 1)

    assert errors_on(vllm, tmp_path, monkeypatch, kind, has_index_keys).max() < 1e-4


@pytest.mark.parametrize(
    ("kind", "cache", "record"),
    [("glm5", "nvfp4_ds_mla", 352), ("kimi", "nvfp4_ds_mla", 352), ("minimax_m3", "nvfp4", 144)],
)
def test_a_4_bit_cache_is_fitted(vllm, tmp_path, monkeypatch, kind, cache, record):
    """A plain one rounds these models' values to 0, which costs over a nat."""

    def has_records(layers):
        assert {layer.kv_cache.shape[-1] for name, layer in layers.items() if "index" not in name} == {record}

    assert errors_on(vllm, tmp_path, monkeypatch, kind, has_records, kv_cache_dtype=cache).mean() < 0.3


@pytest.mark.parametrize("keys", ["fp8", "nvfp4"])
def test_minimax_with_quantized_index_keys(vllm, tmp_path, monkeypatch, keys):
    """Their rounding changes few selections, and the other tokens stay exact."""
    errors = errors_on(vllm, tmp_path, monkeypatch, "minimax_m3", attention_config={"indexer_kv_dtype": keys})
    assert (errors < 1e-4).float().mean() > 0.7


def test_minimax_takes_nvfp4_with_any_heads_only_with_the_flag(vllm, tmp_path):
    served, _ = sparse_models.checkpoints_of(tmp_path, "minimax_m3")
    options = {"model": served, "skip_tokenizer_init": True, "kv_cache_dtype": "nvfp4"}
    vllm.EngineArgs(attention_backend="LATENS", **options).create_engine_config()
    with pytest.raises(ValueError, match="need 16 per KV head"):
        vllm.EngineArgs(**options).create_engine_config()


@pytest.mark.parametrize(
    ("kind", "cache", "record", "page"),
    [
        ("deepseek_v41", "auto", 288, 128),
        ("deepseek_v41", "fp8", 584, 128),
        ("deepseek_v4", "auto", 584, 256),
    ],
)
def test_a_window_compressed_entries_and_sinks(vllm, tmp_path, monkeypatch, kind, cache, record, page):
    from support import vllm_entry_model

    monkeypatch.setattr("latens._entry_call.SLICE_ROWS", 40 * vllm_entry_model.HEADS)
    options = OPTIONS | {
        "block_size": page,
        "max_model_len": 320,
        "dtype": "bfloat16",
        "load_format": "dummy",
    }
    folder = vllm_entry_model.checkpoint(tmp_path, kind)
    with started(vllm, folder, attention_backend="LATENS_MLA", kv_cache_dtype=cache, **options) as llm:
        answers, cached = answer(vllm, llm, engines.rounds_of_prompts(page + 2, 50))
        assert layers_of(llm)["model.layers.1.attn"].kv_cache.shape[-1] == record
    assert cached == 2 * page
    for prompt, tokens, logprobs in answers:
        expected = vllm_entry_model.expected_logprobs(kind, record, prompt + tokens[:-1])[len(prompt) - 1 :]
        assert logprobs == pytest.approx(expected[range(len(tokens)), tokens].tolist(), abs=0.01)


def test_a_sparse_layer_that_latens_does_not_know_is_refused(vllm, tmp_path, monkeypatch):
    from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM

    monkeypatch.setattr(
        "vllm.model_executor.model_loader.utils.get_model_architecture", lambda _: (DeepseekV3ForCausalLM, "")
    )
    with pytest.raises(ValueError, match="MLAAttention may write the cache itself"):
        errors_on(vllm, tmp_path, monkeypatch, "deepseek_v32")


def test_a_pipeline_split_between_layers_that_share_entries_is_refused(vllm, tmp_path):
    from vllm.config import set_current_vllm_config
    from vllm.models.deepseek_v41.nvidia.pipeline import PipelineCache

    from support import vllm_entry_model

    folder = vllm_entry_model.checkpoint(tmp_path, "deepseek_v41")
    config = vllm.EngineArgs(
        folder, attention_backend="LATENS_MLA", skip_tokenizer_init=True
    ).create_engine_config()
    with set_current_vllm_config(config), pytest.raises(ValueError, match="pipeline split"):
        torch.nn.Module().replica = PipelineCache(config, "model.layers.1.attn")


def test_vllms_own_classes_are_back_after_loading(vllm, tmp_path):
    from vllm.models.kimi_k3.nvidia import mla, model

    served, _ = sparse_models.checkpoints_of(tmp_path, "kimi")
    with started(vllm, served, attention_backend="LATENS_MLA", **OPTIONS):
        assert model.MultiHeadLatentAttention is mla.MultiHeadLatentAttention
