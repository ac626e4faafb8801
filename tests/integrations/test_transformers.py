"""Models on Latens against the same models on transformers' own attention."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers

import latens
from latens.integrations.transformers import LatensCache
from support.transformers_models import (
    CONFIGS,
    SMALL,
    build,
    error,
    in_chunks,
    left_padded,
)

pytestmark = pytest.mark.usefixtures("no_gradients")
FEW_EXPERTS = {"num_local_experts": 4}
WITH_OPTIONS = {
    "window": transformers.MistralConfig(**SMALL, sliding_window=24),
    "softcap": transformers.Gemma2Config(
        **SMALL, sliding_window=24, attn_logit_softcapping=1.0, query_pre_attn_scalar=64
    ),
    "sinks": transformers.GptOssConfig(**SMALL, sliding_window=24, **FEW_EXPERTS),
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("make_cache", [LatensCache, transformers.DynamicCache])
@pytest.mark.parametrize("padding", ["none", "left", "right and holes"])
def test_logits_match_through_prefill_chunks_and_decode(name, make_cache, padding):
    inputs = left_padded([140, 140] if padding == "none" else [140, 75, 3])
    if padding == "right and holes":
        inputs["attention_mask"] = inputs["attention_mask"].flip(1)
        inputs["attention_mask"][0, 20:30] = 0
    expected = in_chunks(build(CONFIGS[name], "eager"), inputs, None, [])
    assert (
        error(in_chunks(build(CONFIGS[name]), inputs, make_cache(), [63, 64, 65, 138, 139]), expected) < 1e-4
    )


@pytest.mark.parametrize("name", WITH_OPTIONS)
@pytest.mark.parametrize("own_cache", [False, True], ids=["LatensCache", "DynamicCache"])
def test_windows_softcaps_and_sinks_reach_the_kernels(name, own_cache):
    """With the model's config, transformers' cache drops what has left the window."""
    config, inputs = WITH_OPTIONS[name], left_padded([100, 75, 3])
    cache = transformers.DynamicCache(config=config) if own_cache else LatensCache()
    expected = in_chunks(build(config, "eager"), inputs, None, [])
    assert error(in_chunks(build(config), inputs, cache, [10, 64, 65, 99]), expected) < 1e-4


def test_a_window_takes_padding_on_the_right_but_not_between_tokens():
    config, inputs = WITH_OPTIONS["window"], left_padded([60, 40])
    inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    assert error(*(in_chunks(build(config, name), inputs, None, []) for name in ("latens", "eager"))) < 1e-4
    inputs["attention_mask"][0, 30] = 0
    with pytest.raises(ValueError, match="padding between tokens"):
        build(config)(**inputs)


def test_without_a_cache_or_a_mask():
    ids = left_padded([70, 70])["input_ids"]
    results = [build(CONFIGS["llama"], name)(ids, use_cache=False).logits for name in ("latens", "eager")]
    assert error(*results) < 1e-4


class Requantizing(transformers.DynamicCache):
    """transformers' own cache, holding the values that a Latens cache of the format would."""

    def __init__(self, format, operand_dtype=torch.bfloat16):
        super().__init__()
        self.format, self.operand_dtype = format, operand_dtype

    def update(self, k, v, *args, **kwargs):
        rows = [x.transpose(1, 2).flatten(0, 1).to(self.operand_dtype) for x in (k, v)]
        cache = latens.KVCache(1, *rows[0].shape, format=self.format, device=k.device)
        slots = torch.arange(len(rows[0]), device=k.device)
        cache.append(*rows, slots)
        k, v = (x.unflatten(0, (len(k), -1)).transpose(1, 2).to(k.dtype) for x in cache.read(slots))
        return super().update(k, v, *args, **kwargs)


@pytest.mark.parametrize(
    ("format", "bytes_per_token"), [("bf16", 1024), ("fp16", 1024), ("fp8", 512), ("nvfp4", 288)]
)
def test_formats_without_statistics(device, format, bytes_per_token):
    """In one layer both sides quantize the same keys, so only attention's rounding parts them."""
    config = transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 1})
    inputs, ends, cache = (
        left_padded([140, 75, 3], device),
        [63, 64, 65, 139],
        LatensCache(format, statistics="none"),
    )
    expected = in_chunks(build(config, "sdpa", device, torch.bfloat16), inputs, Requantizing(format), ends)
    assert (
        error(in_chunks(build(config, "latens", device, torch.bfloat16), inputs, cache, ends), expected)
        < 0.02
    )
    assert 2 * cache.bytes_per_token == bytes_per_token
    assert cache.get_seq_length() == 140
    assert cache.kernels


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", [None, "fp8", "nvfp4", "DynamicCache"])
def test_a_float32_model_under_autocast(device, dtype, format):
    """RoPE leaves its queries and keys in float32, and its values come in autocast's dtype."""
    config = transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 1})
    inputs, ends = left_padded([70, 35, 3], device), [40, 69]
    theirs, ours = transformers.DynamicCache(), transformers.DynamicCache()
    if format != "DynamicCache":
        ours = LatensCache(format, statistics="none")
    if format in ("fp8", "nvfp4"):
        theirs = Requantizing(format, dtype)
    with torch.autocast(device, dtype):
        expected = in_chunks(build(config, "sdpa", device), inputs, theirs, ends)
        assert error(in_chunks(build(config, "latens", device), inputs, ours, ends), expected) < 0.02
    if format is None:
        assert ours.bytes_per_token == 512


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([60, 9, 1], {}),
        ([60, 9], {"num_beams": 3}),
        ([60, 9], {"do_sample": True, "num_return_sequences": 2}),
        ([60], {"prompt_lookup_num_tokens": 4}),
    ],
    ids=["greedy", "beams", "samples", "drafts"],
)
@pytest.mark.parametrize("name", [*CONFIGS, "softcap"])
def test_generate(name, lengths, options):
    def generate(attention, cache):
        model = build((CONFIGS | WITH_OPTIONS)[name], attention)
        return model.generate(**left_padded(lengths), past_key_values=cache, max_new_tokens=30, **options)

    assert torch.equal(generate("latens", LatensCache()), generate("eager", None))


def test_a_prefix_can_be_copied_repeated_cropped_and_reset():
    model, ids, cache = build(CONFIGS["llama"]), left_padded([80, 80])["input_ids"], LatensCache("nvfp4")
    ids[1, :70] = ids[0, :70]
    expected = model(ids, past_key_values=LatensCache("nvfp4")).logits
    model(ids[:1, :75], past_key_values=cache)
    fork = copy.deepcopy(cache)
    fork.crop(-5)
    fork.batch_repeat_interleave(2)
    assert error(model(ids[:, 70:], past_key_values=fork).logits, expected[:, 70:]) < 1e-3
    assert error(model(ids[:1, 75:], past_key_values=cache).logits, expected[:1, 75:]) < 1e-3
    cache.reset()
    assert torch.equal(model(ids, past_key_values=cache).logits, expected)


@pytest.mark.parametrize(
    ("config", "word"),
    [
        (transformers.Llama4TextConfig(**SMALL, attention_chunk_size=8, **FEW_EXPERTS), "chunked"),
        (transformers.MistralConfig(**SMALL, sliding_window=8, is_causal=False), "causal"),
        (transformers.LlamaConfig(**SMALL, is_causal=False), "causal"),
    ],
    ids=["chunked", "bidirectional window", "bidirectional"],
)
def test_unsupported_models_are_refused_by_name(config, word):
    cache = LatensCache()
    with pytest.raises(ValueError, match=word):
        build(config)(**left_padded([20]), past_key_values=cache)
    assert cache.get_seq_length() == 0


def test_unsupported_calls_are_refused_by_name():
    model, ids = build(CONFIGS["llama"]), left_padded([8])["input_ids"]
    with pytest.raises(ValueError, match="arbitrary attention_mask"):
        model(ids, attention_mask=torch.zeros(1, 1, 8, 8))
    with pytest.raises(ValueError, match="mask other than"):
        model(ids, position_ids=torch.arange(4).repeat(1, 2), use_cache=False)
    with pytest.raises(ValueError, match="output_attentions"):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match="static cache"):
        model.generate(ids, cache_implementation="static", max_new_tokens=4)
    with pytest.raises(ValueError, match="gradients"), torch.enable_grad():
        model(ids)
    for format in ("int4", "mxfp4"):
        with pytest.raises(ValueError, match=format):
            LatensCache(format)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_cache_refuses_other_attention(name, attention):
    with pytest.raises(ValueError, match='attn_implementation="latens"'):
        build(CONFIGS[name], attention)(**left_padded([8]), past_key_values=LatensCache())


def test_the_padding_of_cached_tokens_cannot_change():
    model, inputs, cache = build(CONFIGS["llama"]), left_padded([8, 3]), LatensCache()
    model(**inputs, past_key_values=cache)
    with pytest.raises(ValueError, match="attention_mask must begin"):
        model(inputs["input_ids"][:, -1:], past_key_values=cache)
    assert cache.get_seq_length() == 8


def test_importing_latens_imports_no_transformers():
    check = "import sys, latens, latens.cli; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def test_a_real_model_predicts_as_it_does_on_its_own_attention(device, real_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The capital of France is Paris, and the capital of Italy is", "One, two, three,"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.bfloat16).to(device)
    expected = in_chunks(model, inputs, None, []).log_softmax(-1)
    model.set_attn_implementation("latens")
    for format, most in [("bf16", 0.01), ("fp8", 0.01), ("nvfp4", 0.01)]:
        log_p = in_chunks(model, inputs, LatensCache(format), [10, 11]).log_softmax(-1)
        assert (expected.exp() * (expected - log_p)).sum(-1).mean() < most
        assert tokenizer.decode(log_p[-1].argmax()) == " four"
