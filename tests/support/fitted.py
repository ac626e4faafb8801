"""What a fitted cache should give, in plain torch, and disguises that must not change it."""

import copy

import torch
import transformers

import latens
from latens._statistics.model import _read

RECENT = 16


def simulated(model, ids, format, file, score_aware=True):
    """Float32 logits. A query reads the first token and its last 16 exactly, and the others rounded."""
    statistics = _read(file)

    def attention(module, q, k, v, mask, scaling, sliding_window=None, **_):
        options = statistics[str(module.layer_idx)].cache_options(0, False, q.device)
        if not score_aware:
            options["transform"] = options["transform"]._replace(query=None)
        at = torch.arange(q.shape[2])
        cache = latens.KVCache(1, len(at), k.shape[1], k.shape[3], format=format, **options)
        cache.append(k[0].transpose(0, 1).contiguous(), v[0].transpose(0, 1).contiguous(), at)
        held = (x.transpose(0, 1)[None] for x in cache.read(at))
        k, v, held_k, held_v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v, *held))
        age = at[:, None] - at
        exact, seen = (age < RECENT) | (at == 0), (age >= 0) & (age < (sliding_window or len(at)))
        p = (torch.where(exact, q @ k.mT, q @ held_k.mT) * scaling).masked_fill(~seen, -torch.inf).softmax(-1)
        return ((p * exact) @ v + (p * ~exact) @ held_v).transpose(1, 2), None

    transformers.AttentionInterface.register("simulated", attention)
    model = copy.deepcopy(model).float().cpu()
    model.set_attn_implementation("simulated")
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].double()


def _loud(width):
    """The slowest two of RoPE's pairs, in heads of 64."""
    gain = torch.ones(width // 64, 64)
    gain[:, [30, 31, 62, 63]] = 64
    return gain.view(-1, 1)


# What to multiply each projection's weight by, given its rows.
DISGUISES = {
    "loud key channels": {"k": _loud, "q": lambda rows: 1 / _loud(rows)},
    "loud keys": {"k": lambda _: 64, "q": lambda _: 1 / 64},
    "quiet values": {"v": lambda _: 1 / 256, "o": lambda _: 256},
}


@torch.no_grad()
def disguise(model, name):
    """In place. A Llama model then computes exactly what it did."""
    for layer in model.model.layers:
        for part, factor in DISGUISES[name].items():
            weight = getattr(layer.self_attn, f"{part}_proj").weight
            weight *= torch.as_tensor(factor(len(weight))).to(weight)
    return model
