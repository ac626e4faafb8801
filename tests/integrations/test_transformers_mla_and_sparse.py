"""Converted models, with MLA or an indexer, against the same models on transformers' own attention."""

import copy

import pytest
import torch
import transformers

import latens
from latens.integrations.transformers import LatensCache, convert
from support.transformers_models import (
    error,
    in_chunks,
    left_padded,
)

pytestmark = pytest.mark.usefixtures("no_gradients")
SMALL = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
# A padding token's embedding is zero, so all its index scores would tie.
SMALL |= {"initializer_range": 0.15, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
MLA = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 48}
DENSE_MLPS = {"first_k_dense_replace": 2}
M3 = SMALL | {"num_attention_heads": 8, "num_key_value_heads": 2, "dense_intermediate_size": 64}
M3 |= {"layer_types": ["minimax_m3_sparse"] * 2, "mlp_layer_types": ["dense"] * 2}
M3 |= {"index_n_heads": 2, "index_block_size": 16, "index_topk_blocks": 3}
CONFIGS = {
    "deepseek_v2": transformers.DeepseekV2Config(**MLA | DENSE_MLPS | {"q_lora_rank": None}),
    "deepseek_v3": transformers.DeepseekV3Config(**MLA, **DENSE_MLPS),
    "youtu": transformers.YoutuConfig(**MLA),
    "deepseek_v32": transformers.DeepseekV32Config(**MLA, **DENSE_MLPS, index_n_heads=32, index_topk=24),
    "minimax_m3": transformers.MiniMaxM3VLTextConfig(**M3),
    "two local blocks": transformers.MiniMaxM3VLTextConfig(**M3, index_local_blocks=2),
}
SPARSE = ["deepseek_v32", "minimax_m3"]


def build(name, **changes):
    torch.manual_seed(0)
    config = copy.deepcopy(CONFIGS[name])
    config.update(changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def row_by_row(model, inputs):
    """With padding on the left, older releases' MiniMax-M3 takes positions for places in the batch."""
    rows = [ids[mask.bool()] for ids, mask in zip(*inputs.values(), strict=True)]
    return torch.cat([model(ids[None], use_cache=False).logits[0] for ids in rows])


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("own_cache", [False, True], ids=["LatensCache", "DynamicCache"])
def test_logits_match_through_prefill_chunks_and_decode(name, own_cache):
    model, inputs = build(name), left_padded([150, 75, 3])
    expected = row_by_row(model, inputs)
    cache = transformers.DynamicCache(config=model.config) if own_cache else LatensCache()
    assert error(in_chunks(convert(model), inputs, cache, [70, 71, 148, 149]), expected) < 1e-4


def attention_outputs(model, ids, cache=None, ends=()):
    """What the first layer's attention module returns, [B, S, hidden]."""
    outputs = []
    hook = model.model.layers[0].self_attn.register_forward_hook(lambda *call: outputs.append(call[2][0]))
    for chunk in ids.tensor_split(ends, 1):
        model(chunk, past_key_values=cache, use_cache=cache is not None)
    hook.remove()
    return torch.cat(outputs, 1).float().cpu()


def narrowed(model, device, dtype):
    """RoPE's frequencies stay in float32, as they do in a model that is loaded."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return convert(model).to(device)


def as_sets(indices, count):
    """[..., k] as a mask over `count` entries. Negative indices stand for none."""
    return (indices[..., None] == torch.arange(count)).any(-2)


def their_selections(model, ids):
    """The first layer's, as a mask: [B, S, tokens] or [B, S, index heads, blocks]."""
    results, length = [], ids.shape[1]
    hook = model.model.layers[0].self_attn.indexer.register_forward_hook(
        lambda *call: results.append(call[2])
    )
    model(ids, use_cache=False)
    hook.remove()
    indices = results[0][0] if isinstance(results[0], tuple) else results[0]
    if indices.ndim == 3:  # some releases fill a short row with future positions
        return as_sets(indices, length).tril()
    return as_sets(indices.transpose(1, 2), -(-length // model.config.index_block_size))


@pytest.mark.parametrize(("name", "function"), [(SPARSE[0], "select_tokens"), (SPARSE[1], "select_blocks")])
def test_selections_agree_with_the_models_own_indexer(device, monkeypatch, name, function):
    """Theirs is in float32, where ours must be the same. In FP16, rounding reorders a few close scores."""
    ids, theirs = left_padded([300, 300])["input_ids"], build(name)
    expected, results, select = their_selections(theirs, ids), [], getattr(latens, function)
    assert expected[:, -1].float().mean() < 0.2
    monkeypatch.setattr(latens, function, lambda *a, **k: results.append(select(*a, **k)) or results[-1])
    for dtype, most in [(torch.float32, 0), (torch.float16, 0.01)][device != "cpu" :]:
        results.clear()
        attention_outputs(narrowed(theirs, device, dtype), ids.to(device), LatensCache(), [200, 298, 299])
        ours = as_sets(
            torch.cat([x.unflatten(0, (2, -1)) for x in results[::2]], 1).cpu(), expected.shape[-1]
        )
        assert torch.equal(ours.sum(-1), expected.sum(-1))
        assert (expected & ~ours).sum() <= most * expected.sum()


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_attention_agrees_with_the_models_own_module(device, name):
    """Theirs is in float32. In FP16, rounding changes a few rows' selections."""
    ids, theirs = left_padded([300, 300])["input_ids"], build(name)
    expected = attention_outputs(theirs, ids)
    dense = attention_outputs(build(name, index_topk=300, index_topk_blocks=19), ids)
    assert error(dense, expected) > 0.2, "the selection leaves out too little to test anything"
    for dtype, share, most in [(torch.float32, 1.0, 1e-4), (torch.float16, 0.95, 0.01)][device != "cpu" :]:
        ours = narrowed(theirs, device, dtype)
        outputs = attention_outputs(ours, ids.to(device), LatensCache(), [200, 298, 299])
        assert ((outputs - expected).norm(dim=2) / expected.norm(dim=2)).quantile(share) < most


@pytest.mark.parametrize(
    ("format", "record", "most"),
    [("bf16", 1152, 0.03), ("fp8", 576, 0.08), ("fp8_block", 656, 0.15), ("nvfp4", 352, 0.2)],
)
def test_the_cache_holds_latents(device, format, record, most):
    model, ids, cache = build("deepseek_v3"), left_padded([100, 100])["input_ids"], LatensCache(format)
    expected = attention_outputs(model, ids)
    model = narrowed(model, device, torch.bfloat16)
    model(ids[:, :1].to(device), past_key_values=LatensCache(format))  # or the hook would see it measured
    assert error(attention_outputs(model, ids.to(device), cache, [80, 99]), expected) < most
    assert cache.bytes_per_token == 2 * record


@pytest.mark.parametrize("name", ["deepseek_v3", *SPARSE])
def test_a_float32_model_under_autocast(device, name):
    """Theirs is in float32. In FP16, rounding changes a few rows' selections."""
    model, ids = build(name), left_padded([100, 100])["input_ids"]
    expected = attention_outputs(model, ids)
    with torch.autocast(device, torch.float16):
        outputs = attention_outputs(convert(model).to(device), ids.to(device), LatensCache(), [80, 99])
    assert ((outputs - expected).norm(dim=2) / expected.norm(dim=2)).quantile(0.9) < 0.01


def test_decode_expands_no_latent(monkeypatch):
    model, ids, cache = convert(build("deepseek_v3")), left_padded([80])["input_ids"], LatensCache()
    model(ids[:, :-1], past_key_values=cache)
    monkeypatch.setattr(latens.MLACache, "read", None)
    monkeypatch.setattr(model.model.layers[0].self_attn.kv_b_proj, "forward", None)
    assert model(ids[:, -1:], past_key_values=cache).logits.isfinite().all()


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 4}], ids=str)
@pytest.mark.parametrize("name", SPARSE)
def test_generate(name, options):
    model, inputs = build(name), left_padded([60]) | {"max_new_tokens": 10}
    expected = model.generate(**inputs, num_beams=options.get("num_beams", 1))
    assert torch.equal(convert(model).generate(**inputs, past_key_values=LatensCache(), **options), expected)
    assert torch.equal(model.generate(**inputs, **options), expected)


def test_a_projection_that_is_not_a_plain_linear_layer():
    model, ids = build("deepseek_v3"), left_padded([20])["input_ids"]
    expected = model(ids).logits
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj = torch.nn.Sequential(layer.self_attn.kv_b_proj)
    assert error(convert(model)(ids).logits, expected) < 1e-4


@pytest.mark.parametrize("name", SPARSE)
def test_a_copy_of_a_converted_model_can_be_switched_back(name):
    model, ids = build(name), left_padded([60])["input_ids"]
    expected = model(ids).logits
    copied = copy.deepcopy(convert(model))
    copied.set_attn_implementation("eager")
    assert torch.equal(copied(ids).logits, expected)


@pytest.mark.parametrize("name", ["deepseek_v3", *SPARSE])
def test_a_model_that_needs_converting_says_so(name):
    model = build(name)
    model.set_attn_implementation("latens")
    with pytest.raises(ValueError, match=r"convert\(model\)"):
        model(**left_padded([8]), past_key_values=LatensCache())


def test_what_cannot_be_converted_is_refused_and_left_alone():
    with pytest.raises(TypeError, match="must be a transformers model, got Linear"):
        convert(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="index_n_heads must equal the 2 KV heads, got 4"):
        convert(build("minimax_m3", index_n_heads=4))
    model = build("deepseek_v32")
    model.model.layers[1].self_attn.indexer = torch.nn.Identity()
    with pytest.raises(ValueError, match="got a Identity"):
        convert(model)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("name", SPARSE)
def test_unsupported_calls_are_refused_by_name(name):
    model, ids = convert(build(name)), left_padded([8])["input_ids"]
    with pytest.raises(ValueError, match="packed sequences"):
        model(ids, cu_seq_lens_q=torch.tensor([0, 4, 8]), use_cache=False)
    with pytest.raises(ValueError, match="static cache"):
        model.generate(ids, cache_implementation="static", max_new_tokens=4)
