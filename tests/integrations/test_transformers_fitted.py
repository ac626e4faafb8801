"""A quantized `LatensCache` is fitted to its model, and keeps the first and the last tokens exact."""

import copy

import pytest
import torch
import transformers

from latens._statistics.sample import prose
from latens.integrations.transformers import LatensCache, convert
from support import fitted
from support.transformers_models import CONFIGS, SMALL, build, error, in_chunks, left_padded

pytestmark = pytest.mark.usefixtures("no_gradients")
formats = pytest.mark.parametrize("format", ["fp8", "nvfp4"])
# With one layer, a last bit cannot move a later layer's key to the next code.
ONE = SMALL | {"num_hidden_layers": 1}
MLA = {key: value for key, value in ONE.items() if key != "head_dim"} | {"num_key_value_heads": 6}
KINDS = {
    "llama": transformers.LlamaConfig(**ONE),
    "window": transformers.MistralConfig(**ONE, sliding_window=24),
    "short window": transformers.MistralConfig(**ONE, sliding_window=9),
    "softcap": transformers.Gemma2Config(**ONE, attn_logit_softcapping=1.0, query_pre_attn_scalar=64),
    "sinks": transformers.GptOssConfig(**ONE, sliding_window=24, num_local_experts=4),
    "mla": transformers.DeepseekV3Config(**MLA, q_lora_rank=48, first_k_dense_replace=1),
}
IDS = left_padded([150])["input_ids"]


def logits(model, cache, ids=IDS):
    return model(ids.to(model.device), past_key_values=cache).logits[0].double().cpu()


@formats
@pytest.mark.parametrize("kind", ["llama", "window"])
def test_against_a_simulation(tmp_path, format, kind):
    model, file = build(KINDS[kind]), tmp_path / "statistics"
    got = logits(model, LatensCache(format, statistics=file))
    expected = fitted.simulated(model, IDS[0].tolist(), format, file)
    assert error(got, expected) < error(got, logits(model, None)) / 20


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_and_padding_change_nothing_and_recent_tokens_are_exact(kind):
    model, inputs = convert(build(KINDS[kind])), left_padded([150, 75, 3])
    rows = [ids[mask.bool()][None] for ids, mask in zip(*inputs.values(), strict=True)]
    alone = torch.cat([logits(model, LatensCache("nvfp4"), ids) for ids in rows])
    exact = torch.cat([logits(model, None, ids) for ids in rows])
    for ends in [], [1, 2, 19, 36, 54, 55, 120, 147, 148, 149]:
        assert error(in_chunks(model, inputs, LatensCache("nvfp4"), ends), alone) < 1e-3
    assert error(alone[:16], exact[:16]) < 1e-5
    if kind != "short window":
        assert (
            1e-3
            < error(alone, exact)
            < error(logits(model, LatensCache("nvfp4", statistics="none")), exact[:150])
        )


@formats
@pytest.mark.parametrize("kind", KINDS)
def test_in_16_bits(device, format, kind):
    exact = logits(convert(build(KINDS[kind])), None)
    model = convert(build(KINDS[kind], device=device, dtype=torch.float16))
    got = in_chunks(model, left_padded([150], device), LatensCache(format), [70, 71, 149]).cpu()
    assert error(got, exact) < 0.8 * error(logits(model, LatensCache(format, statistics="none")), exact)


@pytest.mark.parametrize("kind", ["llama", "mla"])
def test_rows_are_reordered_and_cropped_with_their_exact_tokens(kind):
    model, ids, cache = (
        convert(build(KINDS[kind])),
        left_padded([150, 150])["input_ids"],
        LatensCache("nvfp4"),
    )
    expected = model(ids, past_key_values=LatensCache("nvfp4")).logits.flip(0)
    model(ids[:, :120], past_key_values=cache)
    cache.reorder_cache(torch.tensor([1, 0]))
    for removed, most in (17, 1e-3), (60, 0.1):
        fork = copy.deepcopy(cache)
        fork.crop(-removed)
        start = 120 - removed
        got = model(ids.flip(0)[:, start:], past_key_values=fork).logits
        assert (
            error(got[:, :16], expected[:, start : start + 16]) < most
        )  # the far crop has rounded tokens here
        assert error(got[:, 16:], expected[:, start + 16 :]) < 1e-3


def test_drafts_give_the_tokens_of_plain_decoding():
    model, options = build(KINDS["llama"]), {"max_new_tokens": 40, **left_padded([60])}
    plain = model.generate(**options, past_key_values=LatensCache("nvfp4"))
    assert torch.equal(
        model.generate(**options, past_key_values=LatensCache("nvfp4"), prompt_lookup_num_tokens=8), plain
    )


@formats
@pytest.mark.parametrize("name", fitted.DISGUISES)
def test_a_disguise_changes_nothing(format, name):
    """It comes after the model has been measured, which must then happen again."""
    model = build(CONFIGS["llama"])
    expected = logits(model, LatensCache(format))
    assert error(logits(fitted.disguise(model, name), LatensCache(format)), expected) < 1e-4


@formats
def test_a_key_bias_costs_nothing(format):
    model = build(CONFIGS["gpt2"])
    exact = logits(model, None)
    before = error(logits(model, LatensCache(format)), exact)
    for block in model.transformer.h:
        block.attn.c_attn.bias[128:256:16] += 300
    assert error(logits(model, LatensCache(format)), exact) < 1.1 * before


def test_channels_that_never_vary_give_no_nan():
    model = build(KINDS["llama"])
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight[:70] = attention.v_proj.weight[:64] = attention.q_proj.weight[100:] = 0
    assert error(logits(model, LatensCache("nvfp4")), logits(model, None)) < 0.1


def test_a_model_is_measured_once_and_never_on_its_prompt():
    model, seen = build(KINDS["llama"]), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    state = torch.get_rng_state()
    first = logits(model, LatensCache("nvfp4"))
    logits(model, LatensCache("fp8"))
    assert [ids.shape[1] for ids in seen] == [150, 512, 150]
    assert torch.equal(torch.get_rng_state(), state)
    other = build(KINDS["llama"])
    logits(other, LatensCache("nvfp4"), IDS[:, :1])
    assert torch.equal(logits(other, LatensCache("nvfp4")), first)


def test_all_of_it_takes_at_most_5_percent_more_bytes():
    model, cache = build(KINDS["llama"], dtype=torch.bfloat16), LatensCache("nvfp4")
    model(left_padded([4096])["input_ids"], past_key_values=cache, logits_to_keep=1)
    pages, ring = cache.layers[0].pages, cache.layers[0].recent.ring
    more = sum(tensor.nbytes for tensor in (pages.residuals, *pages.transform, pages.v_scale, ring.k, ring.v))
    assert pages.num_pages * pages.page_size == 4096
    assert more <= 0.05 * 4096 * cache.bytes_per_token


def test_convert_takes_a_file_for_the_caches_that_it_makes(tmp_path):
    file = tmp_path / "statistics"
    model = convert(build(KINDS["llama"]), cache_format="nvfp4", statistics=file)
    expected, written = logits(model, None), file.read_bytes()
    assert torch.equal(logits(build(KINDS["llama"]), LatensCache("nvfp4", statistics=str(file))), expected)
    assert file.read_bytes() == written
    with pytest.raises(ValueError, match="another model's cache statistics: the keys of layer 0"):
        logits(fitted.disguise(model, "loud keys"), None)


def test_a_real_model_is_as_close_in_4_bits_as_it_was_in_8(device, real_model):
    dtype = torch.float32 if device == "cpu" else torch.float16
    model = transformers.AutoModelForCausalLM.from_pretrained(
        real_model, dtype=dtype, attn_implementation="latens"
    )
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(real_model)(prose()).input_ids[:384]])
    model = fitted.disguise(model.to(device), "loud key channels")
    exact, got = (logits(model, cache, ids).log_softmax(1) for cache in (None, LatensCache("nvfp4")))
    assert (exact.exp() * (exact - got)).sum(1).mean() < 0.007
