"""Checkpoints for SGLang's tests, and what transformers makes of a server's answers."""

import json

import torch

import latens
from support import engines

FORMATS = {"fp8_e4m3": "fp8", "nvfp4": "nvfp4"}


def write_scales(file, config, scale):
    """For --quantization-param-path."""
    layers = dict.fromkeys(range(config.num_hidden_layers), scale)
    cache = {"dtype": "float8_e4m3fn", "scaling_factor": {0: layers}}
    file.write_text(json.dumps({"model_type": config.model_type, "kv_cache": cache}))
    return str(file)


def _reshaped(source, folder, **changes):
    import transformers

    config = transformers.AutoConfig.from_pretrained(source)
    config.update(changes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return config


def seeded(folder, kind):
    """The MLA model is as wide as SGLang's kernels for MTP need."""
    engines.small_model(folder, kind)
    if kind == "mla":
        heads = {"num_attention_heads": 16, "num_key_value_heads": 16}
        _reshaped(folder, folder, hidden_size=512, initializer_range=0.06, **heads)
    return str(folder)


def _one_layer(target, folder, **changes):
    """A seeded layer of the target's shape. Its drafts are seldom right."""
    from safetensors.torch import load_file

    config = _reshaped(target, folder, num_hidden_layers=1, tie_word_embeddings=False, **changes)
    return config, {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}


def eagle_head(target, folder):
    from safetensors.torch import save_file

    config, weights = _one_layer(target, folder)
    weights = {name.removeprefix("model."): x for name, x in weights.items() if "layers.0" in name}
    del weights["layers.0.input_layernorm.weight"]
    width = config.hidden_size
    weights |= {"fc.weight": torch.randn(width, 2 * width) / width, "fc.bias": torch.zeros(width)}
    save_file(weights, folder / "model.safetensors")
    config.architectures = ["LlamaForCausalLMEagle"]
    config.save_pretrained(folder)
    return str(folder)


def mtp_layer(target, folder):
    from safetensors.torch import save_file

    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    experts |= {"moe_intermediate_size": 128, "first_k_dense_replace": 0, "topk_method": "noaux_tc"}
    config, weights = _one_layer(
        target, folder, num_nextn_predict_layers=1, scoring_func="sigmoid", **experts
    )
    width = config.hidden_size
    for norm in "enorm", "hnorm", "shared_head.norm":
        weights[f"model.layers.0.{norm}.weight"] = torch.ones(width)
    weights["model.layers.0.eh_proj.weight"] = torch.randn(width, 2 * width) / width
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def _rounding_cache(format, scale, mla):
    """A cache for transformers that returns what a Latens cache would hold."""
    import transformers

    class Rounding(transformers.DynamicCache):
        def update(self, keys, values, *others, **options):
            k, v = (x.transpose(1, 2).flatten(0, 1).contiguous() for x in (keys, values))
            if mla:
                cache = latens.MLACache(1, len(k), format=format, scale=scale, device=k.device)
                k, v = k[:, 0], v[:, 0]
            else:
                scales = {"k_scale": scale, "v_scale": scale}
                cache = latens.KVCache(1, *k.shape, format=format, **scales, device=k.device)
            slots = torch.arange(len(k), device=k.device)
            cache.append(k, v, slots)
            held = (
                x.view(len(old), old.shape[2], old.shape[1], -1).transpose(1, 2).to(old.dtype)
                for x, old in zip(cache.read(slots), (keys, values), strict=True)
            )
            return super().update(*held, *others, **options)

    return Rounding()


@torch.no_grad()
def logprobs(model, answers, cache_type="auto", scale=1.0):
    """Those of each step's likeliest ids, for answers of (prompt, tokens, ids [len(tokens), n])."""
    texts = [torch.tensor(prompt + tokens) for prompt, tokens, _ in answers]
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True).to(model.device)
    mla = hasattr(model.config, "kv_lora_rank")
    cache = _rounding_cache(FORMATS[cache_type], scale, mla) if cache_type in FORMATS else None
    hidden, found = model.model(ids, past_key_values=cache).last_hidden_state, []
    for rows, (prompt, tokens, likeliest) in zip(hidden, answers, strict=True):
        logits = model.lm_head(rows[len(prompt) - 1 :][: len(tokens)]).float()
        found.append(logits.log_softmax(1).gather(1, torch.tensor(likeliest, device=model.device)))
    return torch.cat(found).cpu()


def load(folder, dtype, device):
    import transformers

    options = {"dtype": dtype, "attn_implementation": "eager", "use_kernels": False}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(device)
