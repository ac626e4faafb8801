"""Small seeded transformers models, and how far their logits on Latens are from their own."""

import copy

import torch
import transformers

from latens.integrations.transformers import LatensCache

SMALL = {
    "vocab_size": 97,
    "hidden_size": 96,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,  # large enough that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SMALL),
    "qwen3": transformers.Qwen3Config(**SMALL),
    "gpt2": transformers.GPT2Config(
        vocab_size=97, n_embd=128, n_layer=2, n_head=2, initializer_range=0.1, pad_token_id=0
    ),
}


def build(config, attention="latens", device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        copy.deepcopy(config), attn_implementation=attention
    )
    return model.to(device, dtype).eval()


def left_padded(lengths, device="cpu"):
    ids = torch.randint(1, 97, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def in_chunks(model, inputs, cache, ends):
    """The logits of the real tokens, with the input fed in pieces."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = [
        model(
            ids[:, a:b], attention_mask=mask[:, :b], position_ids=positions[:, a:b], past_key_values=cache
        ).logits
        for a, b in zip([0, *ends], [*ends, ids.shape[1]], strict=True)
    ]
    return torch.cat(logits, 1)[mask.bool()].float()


def error(result, expected):
    return float((result - expected).norm() / expected.norm())


def assert_as_close_as_theirs_in_bf16(model, device):
    """Both are measured against the model in float32."""
    inputs, ends, model = left_padded([140, 75, 3], device), [70, 71, 139], model.to(device)

    def on_their_cache():
        return in_chunks(model, inputs, transformers.DynamicCache(config=model.config), ends)

    expected = on_their_cache()
    model.bfloat16()
    most = 1.5 * error(on_their_cache(), expected)
    assert most < 0.1
    model.set_attn_implementation("latens")
    assert error(in_chunks(model, inputs, LatensCache(), ends), expected) < most
