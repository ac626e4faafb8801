"""Layers that share keys, and Gemma's masks for images, against transformers' own attention."""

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
TEXT = SMALL | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
TEXT |= {"sliding_window": 24, "vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8}
SHARED = TEXT | {"num_kv_shared_layers": 2}
CONFIGS = {
    "shared": transformers.Gemma4TextConfig(**SHARED, global_head_dim=128),
    "keys as values": transformers.Gemma4TextConfig(
        **TEXT, global_head_dim=128, attention_k_eq_v=True, num_global_key_value_heads=1
    ),
    "gemma3n": transformers.Gemma3nTextConfig(**SHARED, activation_sparsity_pattern=[0.0] * 4),
}
IMAGE_TOKEN = 98


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_through_prefill_chunks_and_decode(name):
    model, inputs, ends = build(CONFIGS[name], "eager"), left_padded([70, 40, 3]), [30, 31, 69]
    expected = in_chunks(model, inputs, None, [])
    convert(model)
    for cache in LatensCache(), transformers.DynamicCache(config=model.config):
        assert error(in_chunks(model, inputs, cache, ends), expected) < 1e-4
    assert error(model(**inputs, use_cache=False).logits[inputs["attention_mask"].bool()], expected) < 1e-4


def test_the_released_head_sizes_in_bf16(device):
    model = build(transformers.Gemma4TextConfig(**SHARED | {"head_dim": 256}, global_head_dim=512), "eager")
    for layer in model.model.layers:  # the model leaves the scale of its scores to these weights
        layer.self_attn.q_norm.weight *= 2 * layer.self_attn.head_dim**-0.5
    assert_as_close_as_theirs_in_bf16(model, device)


def test_shared_layers_take_no_room(device):
    model, cache = build(CONFIGS["shared"], "latens", device, torch.bfloat16), LatensCache("fp8")
    model.generate(**left_padded([30, 9], device), past_key_values=cache, max_new_tokens=3)
    assert (cache.bytes_per_token, cache.get_seq_length()) == (2 * 2 * (64 + 128), 32)


@pytest.mark.parametrize("count", [1, 5, 100])
def test_only_the_last_logits(count):
    """Newer releases then run the shared layers on those queries alone."""
    model, inputs = build(CONFIGS["shared"], "eager"), left_padded([40, 3])
    real = inputs["attention_mask"][:, -count:].bool()
    expected = model(**inputs).logits[:, -count:]
    logits = convert(model)(**inputs, past_key_values=LatensCache(), logits_to_keep=count).logits
    assert error(logits[real], expected[real]) < 1e-4


@pytest.mark.parametrize(
    ("lengths", "options"),
    [([60, 9], {}), ([60, 9], {"num_beams": 3}), ([60], {"prompt_lookup_num_tokens": 4})],
    ids=["greedy", "beams", "drafts"],
)
def test_generate(lengths, options):
    model, inputs = build(CONFIGS["shared"], "eager"), left_padded(lengths) | options | {"max_new_tokens": 8}
    expected = model.generate(**inputs)
    assert torch.equal(convert(model).generate(**inputs, past_key_values=LatensCache()), expected)


def with_an_image_encoder(**text):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    config = transformers.Gemma4Config(
        text_config=SHARED | {"global_head_dim": 128, "vocab_size": 99} | text,
        vision_config=sizes | {"num_attention_heads": 2, "num_key_value_heads": 2, "patch_size": 2},
        image_token_id=IMAGE_TOKEN,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


def prompt_with_an_image():
    """6 by 6 patches, which are pooled into four tokens."""
    inputs = left_padded([30])
    inputs["input_ids"][0, 5:9] = IMAGE_TOKEN
    return inputs | {
        "mm_token_type_ids": (inputs["input_ids"] == IMAGE_TOKEN).long(),
        "pixel_values": torch.rand(1, 36, 12, generator=torch.Generator().manual_seed(0)),
        "image_position_ids": torch.cartesian_prod(torch.arange(6), torch.arange(6))[None],
    }


def test_text_runs_on_a_model_whose_images_attend_both_ways():
    """Its processor gives token types even for text, and the model then builds its mask for images."""
    theirs, inputs = with_an_image_encoder(use_bidirectional_attention="vision"), left_padded([40, 9])
    inputs |= {"mm_token_type_ids": torch.zeros_like(inputs["input_ids"])}
    ours, real = convert(copy.deepcopy(theirs), cache_format="auto"), inputs["attention_mask"].bool()
    assert error(ours(**inputs).logits[real], theirs(**inputs).logits[real]) < 1e-4
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=5) for model in (ours, theirs)))
    with pytest.raises(ValueError, match="an image's two-way block"):
        ours(**prompt_with_an_image())


def test_an_image_encoder_keeps_its_own_attention():
    model, inputs = with_an_image_encoder(), prompt_with_an_image()
    expected = model(**inputs).logits
    output = convert(model, cache_format="auto")(**inputs)
    assert isinstance(output.past_key_values, LatensCache)
    assert error(output.logits, expected) < 1e-4
