"""A converted DeepSeek-V4 against the same model on transformers' eager attention."""

import copy

import pytest
import torch
import transformers

import latens
from latens.integrations.transformers import LatensCache, convert
from support.transformers_models import error, in_chunks, left_padded

pytestmark = pytest.mark.usefixtures("no_gradients")
SLIDING, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
SMALL = {"vocab_size": 97, "hidden_size": 32, "moe_intermediate_size": 16, "num_attention_heads": 2}
SMALL |= {"q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16, "hc_mult": 2, "hc_sinkhorn_iters": 2}
SMALL |= {"n_routed_experts": 2, "num_experts_per_tok": 2}  # both, so that rounding changes no route
SMALL |= {"index_n_heads": 32, "index_head_dim": 64, "index_topk": 6}  # with few heads, scores tie at 0
SMALL |= {"sliding_window": 20, "compress_rates": {SPARSE: 4, HEAVY: 16}}
SMALL |= {"initializer_range": 0.15, "bos_token_id": None, "eos_token_id": None}
CACHES = {
    "LatensCache": lambda model: LatensCache(),
    "DynamicCache": lambda model: transformers.DynamicCache(config=model.config),
}

needs_a_newer_release = pytest.mark.skipif(
    not hasattr(transformers.masking_utils, "create_compression_mask"),
    reason="this release's own DeepSeek-V4 cannot do that",
)


def build(kinds=(SLIDING, SPARSE, HEAVY), **changes):
    torch.manual_seed(0)
    layers = {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}
    config = transformers.DeepseekV4Config(**SMALL | layers | changes, mlp_layer_types=["moe"] * len(kinds))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():  # these all begin as constants
        if name.endswith("sinks"):
            weight.uniform_(2, 4)
        elif name.endswith("position_bias"):
            weight.normal_()
        elif name.endswith("kv_norm.weight"):
            weight.uniform_(0.5, 1.5)
    return model


def narrowed(model, device, dtype):
    """RoPE's frequencies stay in float32, as they do in a model that is loaded."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model.to(device)


def row_by_row(model, inputs):
    """Older releases pool padding into their groups."""
    rows = [ids[mask.bool()] for ids, mask in zip(*inputs.values(), strict=True)]
    return torch.cat([model(ids[None], use_cache=False).logits[0] for ids in rows]).float()


def attention_outputs(model, ids, cache=None, ends=()):
    """What the first layer's attention module returns, [B * S, hidden]."""
    outputs = []
    hook = model.model.layers[0].self_attn.register_forward_hook(lambda *call: outputs.append(call[2][0]))
    for chunk in ids.to(model.device).tensor_split(ends, 1):
        model(chunk, past_key_values=cache, use_cache=cache is not None)
    hook.remove()
    return torch.cat(outputs, 1).flatten(0, 1).float().cpu()


def token_errors(result, expected):
    return (result - expected).norm(dim=1) / expected.norm(dim=1)


def held_bytes(cache):
    return sum(ring.data.nbytes for layer in cache.layers for ring in layer.rings.values())


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(
    ("lengths", "ends"),
    [
        ([150, 75, 3], [70, 71, 148, 149]),
        ([400, 333], [2, 390, *range(391, 400)]),
        ([150, 149], range(1, 150)),
    ],
    ids=["chunks", "a long chunk", "decode alone"],
)
def test_logits_match_through_prefill_chunks_and_decode(cache, lengths, ends):
    model, inputs = build(), left_padded(lengths)
    expected = row_by_row(model, inputs)
    logits = in_chunks(convert(model), inputs, CACHES[cache](model), ends)
    assert token_errors(logits, expected).max() < 1e-4


def test_the_models_own_window_and_rates():
    sizes = {"sliding_window": 128, "compress_rates": {SPARSE: 4, HEAVY: 128}, "index_head_dim": 128}
    model, inputs = build(**sizes), left_padded([390, 257, 127])
    expected = row_by_row(model, inputs)
    logits = in_chunks(convert(model), inputs, LatensCache(), [130, 382, 383, 384, 385, 389])
    assert token_errors(logits, expected).max() < 1e-4


@pytest.mark.parametrize("length", [1, 3, 4, 15, 16, 90])
def test_a_prompt_with_no_cache(length):
    model, ids = build(), left_padded([length] * 2)["input_ids"]
    expected = model(ids, use_cache=False).logits
    assert error(convert(model)(ids, use_cache=False).logits, expected) < 1e-4


def test_padding_on_the_right_and_a_chunk_of_padding_alone():
    model, inputs = build(), left_padded([40, 21])
    inputs = {name: torch.nn.functional.pad(rows.flip(1), (5, 0)) for name, rows in inputs.items()}
    expected = row_by_row(model, inputs)
    assert error(in_chunks(convert(model), inputs, LatensCache(), [5, 30]), expected) < 1e-4


def test_the_sinks_the_selection_and_the_entries_all_count():
    """Or else the comparisons here would pass without them."""
    ids = left_padded([150])["input_ids"]
    for kind in SLIDING, SPARSE, HEAVY:
        model = build([kind])
        expected, module = attention_outputs(model, ids), model.model.layers[0].self_attn
        sinks = module.sinks.clone()
        module.sinks.fill_(-100)
        assert error(attention_outputs(model, ids), expected) > 0.2
        module.sinks.copy_(sinks)
        if kind == SPARSE:
            module.compressor.indexer.index_topk = 150
            assert error(attention_outputs(model, ids), expected) > 0.2
        if kind != SLIDING:
            module.compressor = None
            assert error(attention_outputs(model, ids), expected) > 0.2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", [SLIDING, SPARSE, HEAVY])
def test_16_bits_are_as_close_as_theirs(device, kind, dtype):
    """Both are measured against float32. Rounding changes a few tokens' selections, in either."""
    model, ids = build([kind]), left_padded([150, 150])["input_ids"]
    expected, model = attention_outputs(model, ids), narrowed(model, device, dtype)
    theirs = token_errors(attention_outputs(model, ids), expected)
    ours = token_errors(attention_outputs(convert(model), ids, LatensCache(), [70, 148, 149]), expected)
    share = 0.8 if kind == SPARSE else 1.0
    assert ours.quantile(share) < 1.5 * theirs.quantile(share) < 0.05
    assert ours.mean() < 1.5 * theirs.mean()


def test_bf16_logits_are_as_close_as_theirs(device):
    model, inputs = build(), left_padded([150, 75, 3], device)
    expected, model = row_by_row(model.to(device), inputs), narrowed(model, device, torch.bfloat16)
    most = 1.5 * error(row_by_row(model, inputs), expected)
    assert error(in_chunks(convert(model), inputs, LatensCache(), [70, 71, 149]), expected) < most < 0.1


def test_a_float32_model_under_autocast(device):
    model, ids = build([SPARSE]), left_padded([100, 100])["input_ids"]
    expected = attention_outputs(model, ids)
    with torch.autocast(device, torch.float16):
        outputs = attention_outputs(convert(model).to(device), ids, LatensCache(), [80, 99])
    assert token_errors(outputs, expected).quantile(0.9) < 0.01


def rounded(entries, record):
    cache = latens.EntryCache(1, entries.shape[:-1].numel(), record_bytes=record)
    slots = torch.arange(cache.page_size)
    cache.append(entries.reshape(-1, 512).cpu(), None, slots)
    return cache.read(slots)[0].view_as(entries).to(entries.device)


@pytest.mark.parametrize("kind", [SPARSE, HEAVY])
@pytest.mark.parametrize(
    ("format", "window", "compressed"), [("fp8_block", 584, 584), ("fp8", 528, 528), ("nvfp4", 528, 288)]
)
def test_quantized_formats_hold_the_models_records(device, monkeypatch, kind, format, window, compressed):
    """Theirs attends in float32 to the values of those records."""
    ids, source = left_padded([330, 330])["input_ids"], transformers.models.deepseek_v4.modeling_deepseek_v4
    eager = source.eager_attention_forward

    def on_records(module, q, kv, _, *args, **named):
        kv = torch.cat([rounded(kv[:, :, :330], window), rounded(kv[:, :, 330:], compressed)], 2)
        return eager(module, q.float(), kv, kv, *args, **named)[0].to(q.dtype), None

    exact = attention_outputs(build([kind]), ids)
    monkeypatch.setattr(source, "eager_attention_forward", on_records)
    for dtype, most in [(torch.float32, 1e-4), (torch.bfloat16, 0.01), (torch.float16, 0.01)][
        device != "cpu" :
    ]:
        model, cache = narrowed(build([kind]), device, dtype), LatensCache(format)
        expected = attention_outputs(model, ids)
        assert 0.01 < token_errors(expected, exact).median() < 0.1
        outputs = attention_outputs(convert(model), ids, cache, [70, 319, 320, 329])
        # A projection's last bit depends on the chunk's size, and may change an entry's code.
        assert token_errors(outputs, expected).quantile(0.8) < most
        index_keys = 64 * dtype.itemsize if kind == SPARSE else 0
        assert cache.bytes_per_token == -(-(compressed + index_keys) // SMALL["compress_rates"][kind])


def test_yarn():
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
    model, inputs = build(rope_parameters=yarn, max_position_embeddings=1024), left_padded([100, 41])
    assert model.config.rope_parameters["compress"]["rope_type"] == "yarn"
    expected = row_by_row(model, inputs)
    assert error(in_chunks(convert(model), inputs, LatensCache(), [99]), expected) < 1e-4


@needs_a_newer_release
def test_a_loaded_model(tmp_path):
    """Loading leaves its norms, sinks and position biases in float32."""
    model, inputs = build(), left_padded([100, 41])
    model.save_pretrained(tmp_path)
    expected = row_by_row(model, inputs)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    most = 1.5 * error(row_by_row(model, inputs), expected)
    assert error(in_chunks(convert(model), inputs, LatensCache(), [99]), expected) < most < 0.1


@needs_a_newer_release
def test_a_padded_batch_with_no_position_ids():
    model, inputs = build(), left_padded([100, 41, 2])
    expected, real = model(**inputs).logits, inputs["attention_mask"].bool()
    assert error(convert(model)(**inputs).logits[real], expected[real]) < 1e-4


@needs_a_newer_release
def test_a_static_cache_is_refused():
    with pytest.raises(ValueError, match="static cache"):
        convert(build()).generate(**left_padded([30]), cache_implementation="static", max_new_tokens=4)


def test_only_the_compressed_entries_grow():
    model, ids = convert(build()), left_padded([1500])["input_ids"]
    cache = LatensCache("nvfp4")
    model(ids[:, :500], past_key_values=cache)
    before = held_bytes(cache)
    model(ids[:, 500:], past_key_values=cache)
    assert held_bytes(cache) - before < 2 * 1000 * cache.bytes_per_token
    assert cache.kernels[-1] == "merge"


@pytest.mark.parametrize("format", [None, "auto"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generate(format, beams):
    """Theirs has no cache, as older releases do not reorder their compressed entries."""
    model, inputs, options = build(), left_padded([45, 2]), {"max_new_tokens": 8, "num_beams": beams}
    rows = [ids[mask.bool()][None] for ids, mask in zip(*inputs.values(), strict=True)]
    expected = torch.cat([model.generate(ids, use_cache=False, **options)[:, -8:] for ids in rows])
    result = convert(model, cache_format=format).generate(**inputs, **options, return_dict_in_generate=True)
    assert torch.equal(result.sequences[:, -8:], expected)
    assert isinstance(result.past_key_values, LatensCache) == (format is not None)


def test_generate_on_records(device):
    model = convert(narrowed(build(), device, torch.bfloat16), cache_format="nvfp4")
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(left_padded([44], device)["input_ids"], **options)
    assert result.past_key_values.bytes_per_token == (288 + 128) // 4 + 288 // 16
    expected = model(result.sequences[:, :-1]).logits[0, 43:].float()
    assert token_errors(torch.cat(result.logits), expected).median() < 0.02


@needs_a_newer_release
@pytest.mark.parametrize("format", [None, "auto"])
def test_drafts(format):
    model, ids = build(), left_padded([20])["input_ids"].repeat(1, 3)
    expected = model.generate(ids, max_new_tokens=10)
    convert(model, cache_format=format)
    assert torch.equal(model.generate(ids, max_new_tokens=10, prompt_lookup_num_tokens=5), expected)
    assistant = convert(build([SPARSE, HEAVY]), cache_format=format)
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    assert torch.equal(model.generate(ids, max_new_tokens=10, assistant_model=assistant), expected)


@pytest.mark.parametrize("cache", CACHES)
def test_crop_returns_to_any_recorded_token(cache):
    model, ids = build(), left_padded([200, 200])["input_ids"]
    expected, cache = model(ids, use_cache=False).logits, CACHES[cache](model)
    convert(model)(ids[:, :30], past_key_values=cache)
    with pytest.raises(ValueError, match=r"since activate_past_recording\(\) and the last crop, 0; got 1"):
        cache.crop(-1)
    cache.activate_past_recording()
    for start, end, wrong in [(30, 30, 3), (30, 63, 300), (63, 129, 1), (129, 200, 0)]:
        logits = model(
            torch.cat([ids[:, start:end], ids[:, :1].expand(-1, wrong)], 1), past_key_values=cache
        ).logits
        assert end == start or error(logits[:, : end - start], expected[:, start:end]) < 1e-4
        cache.crop(-wrong)
    with pytest.raises(ValueError, match="last crop, 0; got 2"):
        cache.crop(-2)
    with pytest.raises(ValueError, match="negative count"):
        cache.crop(5)
    assert cache.get_seq_length() == 200


@pytest.mark.parametrize("cache", CACHES)
def test_a_cache_can_be_copied_selected_and_reset(cache):
    model, ids = build(), left_padded([70, 70])["input_ids"]
    expected, cache = model(ids, use_cache=False).logits, CACHES[cache](model)
    convert(model)(ids[:, :47], past_key_values=cache)
    copied = copy.deepcopy(cache)
    copied.batch_repeat_interleave(2)
    copied.batch_select_indices(torch.tensor([3, 0, 2]))
    rows = [1, 0, 1]
    assert error(model(ids[rows, 47:], past_key_values=copied).logits, expected[rows, 47:]) < 1e-4
    assert error(model(ids[:, 47:], past_key_values=cache).logits, expected[:, 47:]) < 1e-4
    cache.reset()
    assert error(model(ids[:1], past_key_values=cache).logits, expected[:1]) < 1e-4


def test_switching_back():
    model, ids = build(), left_padded([40])["input_ids"]
    theirs = model(ids)
    ours = convert(model)(ids)
    with pytest.raises(ValueError, match="filled before convert"):
        model(ids, past_key_values=theirs.past_key_values)
    model.set_attn_implementation("eager")
    assert torch.equal(model(ids).logits, theirs.logits)
    with pytest.raises(ValueError, match='attn_implementation="latens"'):
        model(ids, past_key_values=ours.past_key_values)


@pytest.mark.parametrize("cache", CACHES)
def test_a_model_that_needs_converting_says_so(cache):
    model = build()
    model.set_attn_implementation("latens")
    with pytest.raises(ValueError, match=r"convert\(model\)"):
        model(left_padded([8])["input_ids"], past_key_values=CACHES[cache](model))


def test_options_that_the_records_cannot_follow_are_refused(tmp_path):
    model, ids = build(head_dim=128), left_padded([40])["input_ids"]
    expected = model(ids).logits
    with pytest.raises(ValueError, match="convert: DeepSeek-V4 in fp8 needs a head_dim of 512, got 128"):
        convert(model, cache_format="fp8")
    assert model.config._attn_implementation == "eager"
    assert error(convert(model)(ids).logits, expected) < 1e-4
    with pytest.raises(ValueError, match="LatensCache: DeepSeek-V4 in nvfp4 needs a head_dim of 512"):
        model(ids, past_key_values=LatensCache("nvfp4"))
    with pytest.raises(ValueError, match="no file of statistics"):
        convert(build(), cache_format="nvfp4", statistics=tmp_path / "statistics")


def test_unsupported_calls_are_refused_by_name():
    model, ids, cache = convert(build()), left_padded([30])["input_ids"], LatensCache()
    gap = (torch.arange(30) != 7).long()[None]
    for message, options in {
        "position_ids must count": {"position_ids": torch.arange(1, 31)[None]},
        "padding between tokens": {"attention_mask": gap},
        "output_attentions": {"output_attentions": True},
    }.items():
        with pytest.raises(ValueError, match=message):
            model(ids, **options)
    with pytest.raises(ValueError, match="arbitrary attention_mask"):
        convert(build([SLIDING]))(ids, attention_mask=torch.zeros(1, 1, 30, 30))
    with torch.enable_grad(), pytest.raises(ValueError, match="gradients"):
        model(ids)
    model(ids, past_key_values=cache)
    with pytest.raises(ValueError, match="must begin with the mask"):
        model(
            ids[:, :1],
            attention_mask=(torch.arange(31) > 0)[None],
            position_ids=torch.tensor([[29]]),
            past_key_values=cache,
        )
