"""The plugins' layers against float64, on the engines' tensor layouts. These need no engine."""

import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch

import latens
from latens.integrations import _serving
from latens.integrations._serving import Plans, Step
from latens.integrations.vllm import _layers
from support import engines
from support.cases import Backend, Case, gqa, mla
from support.drop_ins import case_on, check
from support.reference import Expected
from support.runtime import captured
from support.transforms import TransformedCase

KV_LENS, QUERY_LENS = [700, 40, 150], [1, 3, 70]
BYTES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


def made(kind, **attributes):
    instance = kind()
    vars(instance).update(attributes)
    return instance


def engine_case(device, shape, query_lens=QUERY_LENS, **options):
    """Engines hand over 16-bit keys, and their caches are written with the default method."""
    case = case_on(device, shape, KV_LENS, query_lens, **options)
    case.k, case.v = case.k.bfloat16(), case.v.bfloat16()
    case.parts = (case.v[:, 0], case.k[:, 0, 512:]) if shape.mla else (case.k, case.v)
    case.cache.append(*case.parts, case.slots)
    return case


def replayed(case, lens, work):
    """On a GPU, as an engine does it: captured with lengths of 1, and replayed with the real ones."""
    if case.device == "cpu":
        return work()
    lens.fill_(1)
    graph, result = captured(work)
    lens.copy_(case.lens)
    graph.replay()
    return result


def padded(x):
    return torch.cat([x, x[:5]])


@pytest.mark.parametrize("order", ["LBNHC", "LBHNC", "BLHNC"])
@pytest.mark.parametrize(("name", "format"), [("auto", "bf16"), ("fp8", "fp8"), ("nvfp4", "nvfp4")])
def test_vllm_per_head(device, order, name, format):
    scales = torch.tensor([1.0, 1.0] if name == "auto" else [0.5, 2.0], device=device)
    case, width = (
        engine_case(device, gqa(format), scales=(1.0, 1.0) if name == "auto" else scales),
        144 if name == "nvfp4" else 256,
    )
    dtype = torch.bfloat16 if name == "auto" else torch.uint8
    buffer = engines.vllm_buffer(order, 2, case.cache.num_pages, 2, 16, width, dtype, device)
    options, lens = case.options("window", "softcap", "sinks"), case.lens.clone()
    impl = made(_layers.PerHead, head_size=128, scale=case.scale, kv_cache_dtype=name, **options)
    layer = SimpleNamespace(_k_scale=scales[0], _v_scale=scales[1], head_size_v=128)
    metadata = _layers.Metadata(len(case.q), case.slots, Step(case.table, lens, case.starts, 70))
    q, k, v = padded(case.q), padded(case.k), padded(case.v)

    def work():
        impl.do_kv_cache_update(layer, k, v, buffer, case.slots)
        return impl.forward(layer, q, k, v, buffer, metadata, torch.empty_like(q))

    check(case.expected(**options), replayed(case, lens, work)[:-5])


def vllm_latent(device, name, format, query_lens=QUERY_LENS):
    scale = torch.tensor(0.5 if name == "fp8" else 1.0, device=device)
    case = engine_case(
        device, mla(format, page=16), query_lens, scales=(scale if name == "fp8" else 1.0, 1.0)
    )
    sizes = case.cache.num_pages, 1, 16, engines.VLLM_RECORD_BYTES.get(name, 576)
    buffer = engines.vllm_buffer("LBNHC", 2, *sizes, BYTES.get(format, torch.uint8), device)[:, 0]
    dims = {"num_heads": 16, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    impl = made(_layers.Latent, scale=case.scale, kv_cache_dtype=name, **dims)
    impl.do_kv_cache_update(
        padded(case.parts[0]), padded(case.parts[1])[:, None], buffer, case.slots, name, scale
    )
    return case, impl, buffer, scale


MLA_NAMES = [("auto", "bf16"), ("fp8", "fp8"), ("fp8_ds_mla", "fp8_block"), ("nvfp4_ds_mla", "nvfp4")]


@pytest.mark.parametrize(("name", "format"), MLA_NAMES)
def test_vllm_mla_decode(device, name, format):
    case, impl, buffer, scale = vllm_latent(device, name, format)
    lens, q_rope = case.lens.clone(), case.q[..., 384:].contiguous()[..., 128:]
    metadata = SimpleNamespace(decode=SimpleNamespace(step=Step(case.table, lens, case.starts, 70)))
    # The absorbed part is the result of a product for each head, so it may lie head by head.
    q, layer = (
        (case.q[..., :512].transpose(0, 1).contiguous().transpose(0, 1), q_rope),
        SimpleNamespace(_k_scale=scale),
    )
    check(case.expected(), *replayed(case, lens, lambda: impl.forward_mqa(q, buffer, metadata, layer)))


# Each request's new tokens, and each chunk's (requests, first positions, lengths).
PREFILLS = {
    "continued": (QUERY_LENS, [(slice(0, 1), [0], [512]), (slice(0, 3), [512, 0, 0], [187, 37, 80])]),
    "cut_in_the_last_request": (
        QUERY_LENS,
        [(slice(0, 3), [0, 0, 0], [699, 37, 32]), (slice(2, 3), [32], [32]), (slice(2, 3), [64], [16])],
    ),
    "a_prompt_between": ([1, 40, 70], [(slice(0, 1), [0], [699]), (slice(2, 3), [0], [80])]),
    "prompts_around": ([700, 3, 150], [(slice(1, 2), [0], [37])]),
    "prompts_alone": (KV_LENS, []),
}


@pytest.mark.parametrize(
    ("name", "format", "kind"),
    [*((*names, "continued") for names in MLA_NAMES[1:]), *((*MLA_NAMES[0], kind) for kind in PREFILLS)],
)
def test_vllm_mla_prefill(device, name, format, kind):
    query_lens, cuts = PREFILLS[kind]
    case, impl, buffer, scale = vllm_latent(device, name, format, query_lens)
    weight, q = (case.gaussian(16 * 256, 512) / 22).bfloat16(), case.q[..., :192] * 2
    impl.kv_b_proj = lambda latent: (latent @ weight.T, None)
    rows = case.held()[0][:, 0].bfloat16()
    new = torch.cat([own[-count:] for own, count in zip(rows.split(KV_LENS), query_lens, strict=True)])
    chunks = [engines.vllm_chunk(case.table, case.starts.tolist(), *cut) for cut in cuts]
    context = SimpleNamespace(chunks=chunks) if chunks else None
    prefill = SimpleNamespace(query_start_loc=case.starts, block_table=case.table, chunked_context=context)
    output = q.new_full((len(q), 16 * 128), torch.nan)
    impl.forward_mha(
        q, new[:, :512], new[:, None, 512:], buffer, SimpleNamespace(prefill=prefill), scale, output
    )
    k_nope, v = (rows[:, :512] @ weight.T).view(-1, 16, 256).chunk(2, 2)
    k = torch.cat([k_nope, rows[:, None, 512:].expand(-1, 16, -1)], 2)
    check(Expected(q, k, v, KV_LENS, query_lens, case.scale), output.view(-1, 16, 128))


def test_layers_of_one_kind_share_a_plan_until_one_comes_round_again(monkeypatch):
    case = case_on("cpu", gqa(), [50])
    fresh, updated = engines.spy(monkeypatch, latens, "plan"), engines.spy(monkeypatch, latens.Plan, "update")
    step = Step(*case.batch, 1)
    for layer, window, counts in [
        ("a", None, (1, 0)),
        ("b", 8, (2, 0)),
        ("c", None, (2, 0)),
        ("a", None, (2, 1)),
    ]:
        check(case.expected(window=window), *step.attend(layer, case.q, case.cache, window, scale=case.scale))
        assert (len(fresh), len(updated)) == counts


def test_steps_of_one_shape_share_a_plan_in_any_order(device, monkeypatch):
    cases = [case_on(device, gqa(), lengths) for lengths in ([50, 7], [9, 60], [9, 60, 3])]
    fresh, plans = engines.spy(monkeypatch, latens, "plan"), Plans()
    steps = [Step(*case.batch, 1, plans) for case in cases]
    for layer, (index, count) in enumerate([(0, 1), (1, 1), (0, 1), (2, 2), (1, 3)]):
        case = cases[index]
        check(case.expected(), *steps[index].attend(layer, case.q, case.cache, scale=case.scale))
        assert len(fresh) == count


def test_a_buffer_that_vllm_drops_is_freed():
    impl, buffer = made(_layers.PerHead, head_size=64, kv_cache_dtype="auto"), torch.zeros(2, 1, 16, 128)
    layer = SimpleNamespace(head_size_v=64)
    impl.do_kv_cache_update(layer, torch.ones(1, 1, 64), torch.ones(1, 1, 64), buffer, torch.tensor([3]))
    assert buffer[0, 0, 3].sum() == 128
    memory = weakref.ref(buffer.untyped_storage())
    del buffer
    assert memory() is None


def test_a_layer_that_wrote_the_cache_itself_is_refused():
    layer = SimpleNamespace(layer_name="layers.0.attn", kv_sharing_target_layer_name=None)
    with pytest.raises(ValueError, match=r"layers\.0\.attn writes the cache itself"):
        _layers.PerHead().forward(
            layer, torch.ones(1, 1, 64), None, None, torch.zeros(0), None, torch.ones(1)
        )


def test_a_missing_interface_is_named(monkeypatch):
    monkeypatch.setattr(_serving, "version", lambda _: "0.99.0")
    _serving.require_interface("vllm", {"json": ["JSONDecoder.decode"]})
    with pytest.raises(ImportError, match=r"^vllm 0.99.0 lacks json.JSONDecoder.gone, json.gone\. Latens"):
        _serving.require_interface("vllm", {"json": ["dumps", "JSONDecoder.gone"], "json.gone": ["name"]})


def test_importing_latens_imports_no_engine():
    script = """
import sys
class Refuse:
    def find_spec(name, *_):
        assert name not in {"vllm", "sglang", "transformers", "flash_attn", "flash_mla"}, name
sys.meta_path.insert(0, Refuse)
import latens.distributed, latens.integrations.sglang, latens.integrations.vllm
from latens.compat import flash_attn, flash_mla, msa, vllm
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("setting", "wanted"), [("", [True, True, True, False]), ("0", [False] * 4), ("1", [True] * 4)]
)
def test_fitted_caches_get_fp8_products_where_those_are_accurate(device, monkeypatch, setting, wanted):
    monkeypatch.setenv("LATENS_FP8_PRODUCTS", setting)
    asked, plan, backend = [], latens.plan, Backend("auto", device)
    monkeypatch.setattr(latens, "plan", lambda *a, **k: asked.append(k["fp8_products"]) or plan(*a, **k))
    fitted = [
        TransformedCase(backend, gqa(format), [100, 7], residuals=residuals)
        for format in ("nvfp4", "fp8")
        for residuals in (True, False)
    ]
    for case in Case(backend, gqa("nvfp4"), [100, 7]), *fitted:
        result = Step(*case.batch, 1).attend(None, case.q, case.cache, scale=case.scale)
        case.expected(eight_bits="qkvp" * asked[-1]).check(*result)
    assert asked == [False, *wanted]
    monkeypatch.setenv("LATENS_FP8_PRODUCTS", "yes")
    with pytest.raises(ValueError, match="LATENS_FP8_PRODUCTS must be 0 or 1"):
        Plans()
