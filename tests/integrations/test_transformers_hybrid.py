"""Models with recurrent layers beside attention, against the same models on transformers' own cache."""

import copy

import pytest
import torch
import transformers

from latens.integrations.transformers import LatensCache, convert
from support.transformers_models import (
    SMALL,
    assert_as_close_as_theirs_in_bf16,
    build,
    error,
    in_chunks,
    left_padded,
)

pytestmark = pytest.mark.usefixtures("no_gradients")
LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
DELTA_NET = SMALL | LINEAR | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
CONFIGS = {
    "qwen3_5": transformers.Qwen3_5TextConfig(**DELTA_NET),
    "qwen3_next": transformers.Qwen3NextConfig(**DELTA_NET, mlp_only_layers=[0, 1]),
    "lfm2": transformers.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"]),
    # Each layer has both attention and a recurrent state.
    "falcon_h1": transformers.FalconH1Config(
        **SMALL, mamba_d_ssm=64, mamba_n_heads=4, mamba_d_head=16, mamba_d_state=8, mamba_chunk_size=16
    ),
    # The first layer has neither.
    "nemotron_h": transformers.NemotronHConfig(
        **SMALL | {"num_hidden_layers": 3},
        layers_block_type=["mlp", "linear_attention", "full_attention"],
        **{"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 16},
    ),
    # Its attention is MLA.
    "kimi_linear": transformers.KimiLinearConfig(
        **{name: value for name, value in SMALL.items() if name != "head_dim"} | {"num_key_value_heads": 6},
        **LINEAR | {"linear_head_dim": 16, "linear_num_heads": 2, "mlp_layer_types": ["dense"] * 2},
    ),
}
KINDS = ["qwen3_5", "lfm2", "falcon_h1"]
# Older releases keep no earlier recurrent states, and ask their layers whether they hold one.
ROLLS_BACK = transformers.cache_utils.LinearAttentionLayer.is_croppable is True


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_through_prefill_chunks_and_decode(name):
    model, inputs, ends = build(CONFIGS[name], "eager"), left_padded([70, 40, 3]), [30, 31, 69]
    expected = in_chunks(model, inputs, transformers.DynamicCache(config=model.config), ends)
    cache = LatensCache()
    assert error(in_chunks(convert(model), inputs, cache, ends), expected) < 1e-4
    assert cache.get_seq_length() == 70


@pytest.mark.parametrize("name", KINDS)
def test_in_bf16(device, name):
    assert_as_close_as_theirs_in_bf16(build(CONFIGS[name], "eager"), device)


def test_only_attention_layers_take_pages(device):
    model, cache = build(CONFIGS["qwen3_5"], "latens", device, torch.bfloat16), LatensCache("fp8")
    model.generate(**left_padded([20, 9], device), past_key_values=cache, max_new_tokens=3)
    assert (cache.bytes_per_token, cache.get_seq_length()) == (256, 22)
    assert type(cache.layers[0]) is transformers.cache_utils.LinearAttentionLayer


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
@pytest.mark.parametrize("name", KINDS)
def test_generate(name, options):
    model, inputs = build(CONFIGS[name], "eager"), left_padded([60, 9]) | options | {"max_new_tokens": 8}
    expected = model.generate(**inputs)
    assert torch.equal(convert(model).generate(**inputs, past_key_values=LatensCache()), expected)
    assert torch.equal(convert(model, cache_format="auto").generate(**inputs), expected)


@pytest.mark.parametrize("name", KINDS if ROLLS_BACK else ["lfm2"])
def test_rejected_drafts_are_cropped(name):
    model, ids = build(CONFIGS[name], "eager"), left_padded([60])["input_ids"]
    ids[0, -2:] = ids[0, 10:12]  # so that there is a draft
    expected = model.generate(ids, max_new_tokens=8)
    drafts = {"max_new_tokens": 8, "prompt_lookup_num_tokens": 3}
    assert torch.equal(convert(model).generate(ids, past_key_values=LatensCache(), **drafts), expected)
    assistant = convert(build(CONFIGS["lfm2"]), cache_format="nvfp4")
    convert(model, cache_format="auto")
    assert torch.equal(model.generate(ids, max_new_tokens=8, assistant_model=assistant), expected)


@pytest.mark.parametrize("name", KINDS)
def test_a_prefix_can_be_copied_repeated_selected_and_reset(name):
    model, ids, cache = build(CONFIGS[name], "eager"), left_padded([30, 30])["input_ids"], LatensCache()
    expected = model(ids).logits
    convert(model)(ids[:, :20], past_key_values=cache)
    fork = copy.deepcopy(cache)
    fork.batch_repeat_interleave(2)
    fork.batch_select_indices(torch.tensor([3, 0, 2]))
    assert error(model(ids[[1, 0, 1], 20:], past_key_values=fork).logits, expected[[1, 0, 1], 20:]) < 1e-4
    assert error(model(ids[:, 20:], past_key_values=cache).logits, expected[:, 20:]) < 1e-4
    cache.reset()
    assert error(model(ids[:1], past_key_values=cache).logits, expected[:1]) < 1e-4


def test_crop_needs_recorded_states():
    model, ids, cache = build(CONFIGS["lfm2"]), left_padded([30])["input_ids"], LatensCache()
    expected = model(ids).logits
    model(ids[:, :20], past_key_values=cache)
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-2)
    cache.activate_past_recording()
    model(ids[:, 20:26], past_key_values=cache)
    cache.crop(-4)
    assert error(model(ids[:, 22:], past_key_values=cache).logits, expected[:, 22:]) < 1e-4


@pytest.mark.skipif(ROLLS_BACK, reason="this release of transformers can crop a recurrent state")
def test_a_state_that_cannot_be_cropped_is_refused():
    cache = LatensCache()
    cache.activate_past_recording()
    build(CONFIGS["qwen3_5"])(**left_padded([8]), past_key_values=cache)
    with pytest.raises(ValueError, match="cannot crop a recurrent state"):
        cache.crop(-2)
    assert cache.get_seq_length() == 8


def test_a_refused_call_cannot_leave_the_recurrent_layers_ahead_unnoticed():
    model, inputs, cache = build(CONFIGS["qwen3_5"]), left_padded([8]), LatensCache()
    with pytest.raises(ValueError, match="gradients"), torch.enable_grad():
        model(**inputs, past_key_values=cache)
    with pytest.raises(ValueError, match=r"reset\(\)"):
        model(**inputs, past_key_values=cache)
    cache.reset()
    assert error(model(**inputs, past_key_values=cache).logits, model(**inputs).logits) < 1e-4


@pytest.mark.parametrize("name", KINDS)
def test_the_cache_refuses_other_attention(name):
    with pytest.raises(ValueError, match='attn_implementation="latens"'):
        build(CONFIGS[name], "sdpa")(**left_padded([8]), past_key_values=LatensCache())
