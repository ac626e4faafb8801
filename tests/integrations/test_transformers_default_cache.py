"""A model that is given a cache format makes its own caches."""

import copy
import pickle

import pytest
import tokenizers
import torch
import transformers

from latens.integrations.transformers import LatensCache, convert
from support.transformers_models import (
    CONFIGS,
    build,
    left_padded,
)

pytestmark = pytest.mark.usefixtures("no_gradients")


def cache_of(model, **options):
    output = model.generate(**left_padded([8]), max_new_tokens=2, return_dict_in_generate=True, **options)
    return output.past_key_values


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_each_call_gets_a_new_cache_of_the_format(device, name):
    plain = build(CONFIGS[name], "latens", device, torch.bfloat16)
    model = convert(copy.deepcopy(plain), cache_format="nvfp4")
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    for lengths, beams in ([20, 9], 1), ([12], 2):
        inputs = left_padded(lengths, device)
        expected = plain.generate(**inputs, **options, num_beams=beams, past_key_values=LatensCache("nvfp4"))
        output = model.generate(**inputs, **options, num_beams=beams)
        assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits))
        assert output.past_key_values.bytes_per_token == 288
        output = model(**inputs)
        assert torch.equal(output.logits, plain(**inputs, past_key_values=LatensCache("nvfp4")).logits)
        assert output.past_key_values.get_seq_length() == lengths[0]


def test_pipeline():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(97)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    pipe = transformers.pipeline(
        "text-generation", build(CONFIGS["llama"]), tokenizer=tokenizer, device="cpu"
    )
    prompts, options = ["w5 w17 w3 w60", "w9 w2"], {"max_new_tokens": 60, "do_sample": False}
    unquantized = pipe(prompts, **options)
    expected = [pipe(prompt, **options, past_key_values=LatensCache("nvfp4")) for prompt in prompts]
    assert expected != unquantized
    convert(pipe.model, cache_format="nvfp4")
    assert pipe(prompts, **options) == expected


def test_what_a_call_asks_for_comes_first():
    model, ids = convert(build(CONFIGS["llama"]), cache_format="fp8"), left_padded([8])["input_ids"]
    for cache in LatensCache("nvfp4"), transformers.DynamicCache():
        assert cache_of(model, past_key_values=cache) is cache
        cache = type(cache)()
        assert model.model(ids, None, None, cache).past_key_values is cache
    assert model.model(ids, None, None, None).past_key_values.bytes_per_token == 512
    assert cache_of(model, use_cache=False) is None
    assert model(ids, use_cache=False).past_key_values is None


def test_the_format_can_be_changed_copied_and_taken_off():
    model = convert(build(CONFIGS["llama"]), cache_format="fp8")
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert cache_of(convert(model, cache_format="auto")).bytes_per_token == 2048
    assert [cache_of(other).bytes_per_token for other in copies] == [512, 512]
    copies[0].set_attn_implementation("sdpa")
    for other in convert(model), copies[0]:
        assert type(cache_of(other)) is transformers.DynamicCache
        assert type(other(**left_padded([8])).past_key_values) is transformers.DynamicCache


def test_an_unknown_format_is_refused_and_the_model_left_alone():
    model = build(CONFIGS["llama"], "eager")
    with pytest.raises(ValueError, match=r"cache_format must be one of auto, .*, got 'int4'"):
        convert(model, cache_format="int4")
    assert model.config._attn_implementation == "eager"
