"""The engines' tensor layouts, written without the engines, and what the tests of real engines share.

test_vllm.py and test_sglang.py hold these layouts to the real ones. test_engine_calls.py runs on them.
"""

import importlib.util
import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

INDEX_TYPES = {
    "vllm": {"page_table": torch.int32, "kv_lens": torch.int32, "starts": torch.int32, "slots": torch.int64},
}
VLLM_RECORD_BYTES = {"fp8_ds_mla": 656, "nvfp4_ds_mla": 352}


def layout(tensor):
    """The stride of an axis of one entry means nothing."""
    strides = [
        stride if size > 1 else None for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return tensor.dtype, tuple(tensor.shape), strides


def nans(shape, dtype, device):
    memory = torch.empty(shape, dtype=dtype, device=device)
    memory.view(torch.uint8).fill_(0xFF)
    return memory


def vllm_buffer(order, layers, pages, heads, page, width, dtype, device="cpu"):
    """The last layer's [pages, heads, page, width]. `order` names the axes in memory, as vLLM does."""
    sizes = dict(zip("LBHNC", (layers, pages, heads, page, width), strict=True))
    return nans([sizes[axis] for axis in order], dtype, device).permute(*map(order.index, "LBHNC"))[-1]


def vllm_chunk(page_table, query_starts, requests, starts, lengths):
    """The part of some neighbouring prefills' old tokens that vLLM expands at once."""
    first, end = query_starts[requests.start], query_starts[requests.stop]
    lists = {
        "query_start_loc": [start - first for start in query_starts[requests.start : requests.stop + 1]],
        "cu_seq_lens": [0, *itertools.accumulate(lengths)],
        "starts": starts,
    }
    tensors = {name: page_table.new_tensor(values) for name, values in lists.items()}
    return SimpleNamespace(
        request_slice=requests, token_slice=slice(first, end), num_context_tokens=sum(lengths), **tensors
    )


def require_alone(request, engine):
    if importlib.util.find_spec(engine) is None:
        pytest.skip(f"needs {engine}")
    if len({item.path for item in request.session.items}) > 1:
        pytest.skip(f"{engine} changes torch for the whole process, so run {request.path.name} on its own")


def small_model(folder, kind, vocab_size=512):
    """A seeded two-layer checkpoint, with weights large enough that attention is far from uniform."""
    import transformers

    sizes = {"vocab_size": vocab_size, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "initializer_range": 0.1, "max_position_embeddings": 1024}
    if kind == "mla":
        dense = {"first_k_dense_replace": 2, "num_nextn_predict_layers": 0, "moe_layer_freq": 1}
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
        yarn |= {"mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e4}
        sizes |= {"num_key_value_heads": 4, "q_lora_rank": 64, "rope_parameters": yarn}
        config = transformers.DeepseekV3Config(**sizes, **dense)
    elif kind == "one_kv_head":
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=1)
    elif kind == "biased":
        config = transformers.Qwen2Config(**sizes | {"hidden_size": 256}, num_key_value_heads=2)
    else:
        masks = {"sliding_window": 24, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 64}
        config = transformers.Gemma2Config(**sizes, num_key_value_heads=2, head_dim=64, **masks)
        config.final_logit_softcapping = None  # SGLang has only a GPU kernel for it
        config.hidden_act = config.hidden_activation  # as in the real checkpoints
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def hard_model(folder, kind):
    """Its keys have a large bias, as Qwen2.5's do, or for "mla" tiny latents, as some of GLM's are."""
    from support import checkpoints

    folder = Path(small_model(folder, kind))
    weights, changes = checkpoints.tensors(folder), {}
    for layer in "model.layers.0.self_attn", "model.layers.1.self_attn":
        if kind == "mla":
            factors = {f"{layer}.kv_a_layernorm.weight": 2**-10, f"{layer}.kv_b_proj.weight": 2**10}
            changes |= {name: weights[name] * factor for name, factor in factors.items()}
        else:
            changes[f"{layer}.k_proj.bias"] = (
                torch.zeros(2, 64).index_fill(1, torch.tensor([31, 63]), 100).flatten()
            )
    checkpoints.change_tensors(folder, changes)
    return str(folder)


def rounds_of_prompts(prefix, rest):
    """Token ids. The second round is a batch, and two of its requests begin as the first round's did."""
    ids = torch.randint(100, 500, (5, max(prefix, rest)), generator=torch.Generator().manual_seed(0)).tolist()
    shared = ids[0][:prefix]
    return [[shared + ids[1][:3]], [ids[2][:5], shared + ids[3][:rest], shared + ids[4][:2]]]


def errors_of(folder, answers, device="cpu"):
    """Each token's distance from transformers' log-probability, for (prompt, tokens, logprobs)."""
    import transformers

    options = {"dtype": torch.float32, "attn_implementation": "eager", "use_kernels": False}
    model, errors = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(device), []
    for prompt, tokens, logprobs in answers:
        with torch.no_grad():
            ids = torch.tensor([prompt + tokens[:-1]], device=device)
            logits = model(ids, logits_to_keep=len(tokens)).logits[0].cpu()
        errors.append(logits.log_softmax(1)[range(len(tokens)), tokens] - torch.tensor(logprobs))
    return torch.cat(errors).abs()


def error_of(folder, answers):
    return errors_of(folder, answers).max().item()


def spy(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)

    def record(*args, **options):
        calls.append(args)
        return method(*args, **options)

    monkeypatch.setattr(owner, name, record)
    return calls
