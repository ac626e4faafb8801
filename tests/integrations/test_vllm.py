"""The plugin in real vLLM engines, on vLLM's CPU platform. Run this file on its own.

The wheel on PyPI has no CPU kernels, so vLLM's Triton kernels run in Triton's interpreter, its other
layers in torch, and the backend to compare with is its TRITON_ATTN.
"""

from types import SimpleNamespace

import pytest
import torch

import latens
from latens.integrations import _serving
from latens.integrations.vllm import _layers
from support import engines, entries
from support.vllm_offline import PAGE, answer, imported, started

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def vllm(request):
    return imported(request)


def assert_index_types(step, slots):
    tensors = dict(zip(["page_table", "kv_lens", "starts", "slots"], [*step.batch, slots], strict=True))
    assert {name: tensor.dtype for name, tensor in tensors.items()} == engines.INDEX_TYPES["vllm"]


def test_a_real_model_matches_vllms_own_backend(vllm, real_model, monkeypatch):
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends import triton_attn
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    calls, rounds = engines.spy(monkeypatch, _layers.PerHead, "forward"), [[list(range(500, 520))]]
    with started(vllm, real_model, attention_backend="LATENS") as llm:
        [ours], _ = answer(vllm, llm, rounds)
    assert calls
    calls.clear()

    path = AttentionBackendEnum.TRITON_ATTN.get_path()
    monkeypatch.setattr(CpuPlatform, "get_attn_backend_cls", staticmethod(lambda *_, **__: path))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))  # it chooses a tile size
    monkeypatch.setattr(triton_attn, "MIN_LAUNCH_GRID_SIZE_2D", 0)  # fewer programs to interpret
    with started(vllm, real_model, attention_backend="TRITON_ATTN") as llm:
        [theirs], _ = answer(vllm, llm, rounds)
    assert not calls
    assert ours[1] == theirs[1]
    assert ours[2] == pytest.approx(theirs[2], abs=1e-3)


def test_a_real_model_with_cached_prefixes_and_mixed_batches(vllm, real_model, monkeypatch):
    counts, forward = [], _layers.PerHead.forward

    def counting(*call, **options):
        if metadata := call[6]:  # read now, as vLLM reuses its buffers
            counts.append(metadata.step.batch[2].diff().tolist())
        return forward(*call, **options)

    monkeypatch.setattr(_layers.PerHead, "forward", counting)
    with started(vllm, real_model, attention_backend="LATENS", max_num_batched_tokens=32) as llm:
        answers, cached = answer(vllm, llm, engines.rounds_of_prompts(40, 30))
    assert cached == 2 * 32
    assert engines.error_of(real_model, answers) < 1e-3
    assert any(min(batch) == 1 and max(batch) > 1 for batch in counts), "no batch mixed decode and prefill"


@pytest.mark.parametrize(
    ("cache", "order", "width", "bound"),
    [("auto", "LBNHC", 128, 1e-4), ("fp8", "BLHNC", 128, 0.15), ("nvfp4", None, 80, 0.5)],
)
def test_windows_softcap_formats_and_layouts(vllm, tmp_path, monkeypatch, cache, order, width, bound):
    if order is not None:
        monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", order)
    calls = engines.spy(monkeypatch, _layers.PerHead, "forward")
    folder = engines.small_model(tmp_path, "windows")
    options = {"kv_cache_dtype": cache, "disable_hybrid_kv_cache_manager": cache != "auto"}
    with started(vllm, folder, attention_backend="LATENS", **options) as llm:
        answers, cached = answer(vllm, llm, engines.rounds_of_prompts(100, 120))
    assert cached == 2 * 96
    assert engines.error_of(folder, answers) < bound

    *_, buffer, metadata = calls[-1][:7]
    dtype = torch.float32 if cache == "auto" else torch.uint8
    assert engines.layout(buffer) == engines.layout(
        engines.vllm_buffer(order or "LBHNC", 2, len(buffer), 2, PAGE, width, dtype)
    )
    assert_index_types(metadata.step, metadata.slot_mapping)


@pytest.mark.parametrize(
    ("cache", "bound"), [("auto", 1e-3), ("fp8", 0.5), ("fp8_ds_mla", 0.5), ("nvfp4_ds_mla", 1.5)]
)
def test_mla(vllm, tmp_path, monkeypatch, cache, bound):
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder as Builder

    monkeypatch.setattr(Builder, "determine_chunked_prefill_workspace_size", staticmethod(lambda _: 64))
    prefills, decodes = (
        engines.spy(monkeypatch, _layers.Latent, name) for name in ("forward_mha", "forward_mqa")
    )
    folder = engines.small_model(tmp_path, "mla")
    with started(vllm, folder, attention_backend="LATENS_MLA", kv_cache_dtype=cache) as llm:
        answers, cached = answer(vllm, llm, engines.rounds_of_prompts(100, 200))
    assert cached == 2 * 96
    assert engines.error_of(folder, answers) < bound

    _, (q_latent, q_rope), buffer, metadata, _ = decodes[-1]
    dtype = {"auto": torch.float32, "fp8": torch.float8_e4m3fn}.get(cache, torch.uint8)
    ours = engines.vllm_buffer(
        "LBNHC", 2, len(buffer), 1, PAGE, engines.VLLM_RECORD_BYTES.get(cache, 576), dtype
    )
    assert engines.layout(buffer) == engines.layout(ours[:, 0])
    assert (q_latent.stride()[1:], q_rope.stride()[1:]) == ((512, 1), (192, 1))
    assert_index_types(metadata.decode.step, metadata.slot_mapping)

    prefill = prefills[-1][5].prefill
    assert len(prefill.chunked_context.chunks) > 1
    for chunk in prefill.chunked_context.chunks:
        cut = chunk.request_slice, chunk.starts.tolist(), chunk.seq_lens.tolist()
        for name, value in vars(
            engines.vllm_chunk(prefill.block_table, prefill.query_start_loc.tolist(), *cut)
        ).items():
            assert repr(getattr(chunk, name)) == repr(value)


@pytest.mark.parametrize(("kind", "cache"), [("biased", "nvfp4"), ("biased", "fp8"), ("mla", "nvfp4_ds_mla")])
def test_a_quantized_cache_is_fitted_to_the_model(vllm, tmp_path, monkeypatch, kind, cache):
    """Neither model can be served from a plain cache. Cached prefixes keep their first token's residuals."""
    folder, file = engines.hard_model(tmp_path / "model", kind), tmp_path / "statistics"
    options = {"attention_backend": "LATENS_MLA" if kind == "mla" else "LATENS", "kv_cache_dtype": cache}

    def answers(setting, **changes):
        monkeypatch.setenv("LATENS_STATISTICS", str(setting))
        with started(vllm, folder, max_num_batched_tokens=256, **options, **changes) as llm:
            return answer(vllm, llm, engines.rounds_of_prompts(40, 30), 2)[0]

    fitted = answers("")
    assert engines.errors_of(folder, fitted).mean() < engines.errors_of(folder, answers("none")).mean() / 3
    if cache == "nvfp4":
        assert answers(file) == fitted
        assert answers(file) == fitted
        engines.hard_model(folder, "mla")
        options = {"attention_backend": "LATENS_MLA", "kv_cache_dtype": "nvfp4_ds_mla"}
        with pytest.raises(ValueError, match="another model's cache statistics"):
            answers(file)


@pytest.mark.parametrize("cache_type", ["fp8", "nvfp4"])
def test_residuals_come_out_of_the_memory_for_the_cache(vllm, tmp_path, monkeypatch, cache_type):
    """Random weights are not measured, as real ones may replace them."""
    calls = engines.spy(monkeypatch, _layers.PerHead, "forward")
    options = {"attention_backend": "LATENS", "kv_cache_dtype": cache_type, "load_format": "dummy"}
    with started(vllm, engines.hard_model(tmp_path, "biased"), **options) as llm:
        answer(vllm, llm, [[[5, 6, 7]]], 1)
    impl, layer, *_, buffer = calls[-1][:6]
    cache = impl.cache(layer, buffer)
    assert (cache.transform.scales == 1).all()
    assert 0.99 * 2**26 < 2 * (buffer.nbytes + cache.residuals.nbytes) <= 2**26


def test_a_draft_model_has_a_fitted_cache_of_its_own(vllm, tmp_path, monkeypatch):
    """The model drafts for itself, so both round alike."""
    calls, folder = (
        engines.spy(monkeypatch, _layers.PerHead, "forward"),
        engines.hard_model(tmp_path, "biased"),
    )
    drafts = {"method": "draft_model", "model": folder, "num_speculative_tokens": 2}
    options = {"kv_cache_dtype": "nvfp4", "speculative_config": drafts, "disable_log_stats": False}
    options["max_num_batched_tokens"] = 1024  # so that each is measured in one pass
    with started(vllm, folder, attention_backend="LATENS", **options) as llm:
        answer(vllm, llm, [[list(range(100, 140))]], 13)
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    accepted, drafted = (counts[f"vllm:spec_decode_num_{x}_tokens"] for x in ("accepted", "draft"))
    assert accepted == drafted > 0
    caches = {layer.layer_name: impl.cache(layer, call[3]) for impl, layer, *call in calls if call[4]}
    target, draft = (caches[f"{prefix}model.layers.1.self_attn.attn"] for prefix in ("", "draft_model."))
    assert draft.residuals is not None
    assert draft.transform.mean[:, 31].min() > 90
    assert torch.equal(draft.transform.scales, target.transform.scales)


def test_a_draft_that_reads_the_targets_pages_has_their_transform(vllm, tmp_path, monkeypatch):
    from latens.integrations.vllm import _calibration

    owner, fit = "model.layers.1.self_attn.attn", _calibration.fit
    draft, layers = SimpleNamespace(impl=_layers.Fitted(), kv_sharing_target_layer_name=owner), {}

    def with_a_draft(worker):
        context = worker.vllm_config.compilation_config.static_forward_context
        with monkeypatch.context() as patch:
            patch.setitem(context, "draft", draft)
            layers.update(context)
            return fit(worker)

    monkeypatch.setattr(_calibration, "fit", with_a_draft)
    options = {"attention_backend": "LATENS", "kv_cache_dtype": "nvfp4", "load_format": "dummy"}
    with started(vllm, engines.hard_model(tmp_path, "biased"), **options):
        assert draft.impl.options["transform"] is layers[owner].impl.options["transform"]
        assert draft.impl.residuals is layers[owner].impl.residuals is not None


def storing_in(folder):
    storage = {"shared_storage_path": str(folder)}
    return {"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": storage}


def test_pages_that_leave_the_engine_keep_vllms_layout(vllm, tmp_path):
    options = {"attention_backend": "LATENS", "kv_transfer_config": storing_in(tmp_path / "pages")}
    with started(vllm, engines.hard_model(tmp_path / "model", "biased"), **options) as llm:
        assert llm.llm_engine.vllm_config.cache_config.kv_cache_layout == "LBNHC"


def test_engines_that_exchange_pages_need_one_file_of_statistics(vllm, tmp_path, monkeypatch):
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker

    from latens.integrations.vllm import _calibration

    connector = storing_in(tmp_path / "pages")
    options = {"attention_backend": "LATENS", "kv_cache_dtype": "nvfp4", "kv_transfer_config": connector}
    with (
        pytest.raises(ValueError, match="need the same cache statistics"),
        started(vllm, engines.hard_model(tmp_path / "model", "biased"), **options),
    ):
        pass
    monkeypatch.setattr(base_worker, "compute_nixl_compatibility_hash", lambda *_, **__: "theirs")
    _calibration._add_to_handshake("ours")
    assert base_worker.compute_nixl_compatibility_hash(None, "LATENS") == "theirs-ours"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"attention_backend": "LATENS_MLA"}, "non-MLA not supported"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        ({"block_size": 8}, "block_size not supported"),
    ],
)
def test_a_configuration_is_refused_at_start_up(vllm, tmp_path, options, reason):
    folder = engines.small_model(tmp_path, "windows")
    with (
        pytest.raises(ValueError, match=reason),
        started(vllm, folder, **{"attention_backend": "LATENS"} | options),
    ):
        pass


def test_what_a_gpu_platform_asks_at_start_up(vllm, monkeypatch):
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from latens.integrations.vllm import _backends

    monkeypatch.setattr(_backends._core, "gpus", lambda: [("H100", 90, "sm90"), ("T4", 75, None)])
    for backend, head_size in (_backends.LatensBackend, 128), (_backends.LatensMLABackend, 576):
        good = AttentionSelectorConfig(head_size, torch.bfloat16, "fp8", PAGE, backend.is_mla())._asdict()
        good["device_capability"] = DeviceCapability(9, 0)
        assert backend.validate_configuration(**good) == []
        for change, reason in [
            ({"device_capability": DeviceCapability(7, 5)}, "no kernels for compute capability 7.5"),
            ({"dtype": torch.float32}, "got float32"),
            ({"head_size": 72}, "head_size"),
            ({"attn_type": "encoder"}, "attention type"),
            ({"use_non_causal": True}, "non-causal"),
            ({"use_sparse": True}, "sparse"),
            ({"use_batch_invariant": True}, "batch invariance"),
            ({"use_pcp": True}, "PCP"),
        ]:
            [given] = backend.validate_configuration(**good | change)
            assert reason in given


def test_a_newer_release_serves_and_says_so_once(vllm, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(_serving, "version", lambda _: "0.99.0")
    _serving.check_release.cache_clear()
    folder = engines.small_model(tmp_path, "windows")
    with started(vllm, folder, attention_backend="LATENS") as llm:
        answers, _ = answer(vllm, llm, [[[5, 6, 7]]])
    assert engines.error_of(folder, answers) < 1e-4
    assert caplog.text.count("was tested with vllm 0.35 and 0.36, and 0.99.0 is newer") == 1


def test_a_release_without_the_interface_is_refused(vllm, tmp_path, monkeypatch):
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

    monkeypatch.delattr(MLACommonMetadataBuilder, "_build_decode")
    folder = engines.small_model(tmp_path, "windows")
    with (
        pytest.raises(ImportError, match=r"vllm 0\.\S+ lacks \S+MLACommonMetadataBuilder\._build_decode\."),
        started(vllm, folder, attention_backend="LATENS", block_size=32),  # vLLM remembers its other choices
    ):
        pass


def with_own_backend(layer):
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    return type("Sparse", (layer,), {"get_attn_backend": lambda _: TritonAttentionBackend})


def with_own_forward(layer):
    return type("Fused", (layer,), {"forward": lambda *call: layer.forward(*call)})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_own_backend, "model's Sparse takes vLLM's TRITON_ATTN backend"),
        (with_own_forward, "model's Fused may write the cache itself"),
    ],
)
def test_a_layer_that_passes_the_plugin_by_is_refused(vllm, tmp_path, monkeypatch, change, reason):
    from vllm.model_executor.models import gemma2

    monkeypatch.setattr(gemma2, "Attention", change(gemma2.Attention))
    folder = engines.small_model(tmp_path, "windows")
    with pytest.raises(ValueError, match=reason), started(vllm, folder, attention_backend="LATENS"):
        pass


def test_a_configuration_that_passes_the_plugin_by_is_refused(vllm, tmp_path, monkeypatch):
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    class Insists(VerifyAndUpdateConfig):
        @staticmethod
        def verify_and_update_config(config):
            config.attention_config.backend = AttentionBackendEnum.TRITON_ATTN

    options = {"model": engines.small_model(tmp_path, "windows"), "skip_tokenizer_init": True}
    specialized = {"additional_config": {"decode_backend": "latency_specialized"}}
    with pytest.raises(ValueError, match="specialized decode"):
        vllm.EngineArgs(attention_backend="LATENS", **options, **specialized).create_engine_config()
    monkeypatch.setitem(MODELS_CONFIG_MAP, "Gemma2ForCausalLM", Insists)
    with pytest.raises(ValueError, match="insists on vLLM's TRITON_ATTN"):
        vllm.EngineArgs(attention_backend="LATENS", **options).create_engine_config()
    assert vllm.EngineArgs(**options).create_engine_config().attention_config.backend.name == "TRITON_ATTN"


def test_mla_turns_off_the_fused_cache_write(vllm, tmp_path, monkeypatch):
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.attention import MLAAttention

    build, passes = MLAAttention.__init__, []

    def as_on_a_gpu(*call, **options):
        passes.append(get_current_vllm_config().compilation_config.pass_config)
        passes[-1].fuse_rope_kvcache_cat_mla = True
        build(*call, **options)

    monkeypatch.setattr(MLAAttention, "__init__", as_on_a_gpu)
    with started(vllm, engines.small_model(tmp_path, "mla"), attention_backend="LATENS_MLA"):
        assert passes[-1].fuse_rope_kvcache_cat_mla is False


@pytest.mark.parametrize("size", [584, 528, 288])
def test_entries_are_vllms_records(vllm, size):
    """Its writer of 288 bytes is in PTX, which Triton's interpreter cannot run."""
    from vllm.models.deepseek_v41.common.ops import cache_utils

    x, slots, table = entries.entries(8, "cpu"), torch.arange(8), torch.tensor([[0, 1]], dtype=torch.int32)
    ours, theirs = (latens.EntryCache(2, 4, record_bytes=size) for _ in range(2))
    ours.append(x, None, slots)
    if size != 288:
        x = ours.read(slots)[0].bfloat16()  # the interpreter drops a carry when it rounds to E4M3
        ours.append(x, None, slots)
        cache_utils.quantize_and_insert_k_cache(x, theirs.data, slots, 4, bytes_per_token=size)
        assert torch.equal(ours.data, theirs.data)
    out, lens = x.new_empty(1, 8, 512), torch.tensor([8], dtype=torch.int32)
    cache_utils.dequantize_and_gather_k_cache_triton(out, ours.data, lens, None, table, 4, 0)
    assert torch.equal(out[0].float(), ours.read(slots)[0])
