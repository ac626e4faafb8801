"""A model of nothing but vLLM's attention layers of DeepSeek-V4 or V4.1, which can run on the CPU.

vLLM lays out and pages their caches, and builds their metadata. The projections, the window's writer, V4's
compressor and the indexer are CUDA kernels, so tables and a drawn selection stand in for them.
"""

from types import SimpleNamespace
from unittest import mock

import torch
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.nvidia import model as v4
from vllm.models.deepseek_v41.nvidia import model as v41
from vllm.models.deepseek_v41.nvidia.model_state import DeepseekV41ModelState
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

import latens
from support import entries, sparse_models
from support.sparse_models import RATIOS

VOCABULARY, HEADS, WINDOW, SELECTED = 512, 4, 32, 16
_draw = torch.Generator().manual_seed(0)
_BY_TOKEN = torch.randn(3, VOCABULARY, 512, generator=_draw)
_BY_POSITION = torch.randn(3, sparse_models.CONTEXT, 512, generator=_draw)
_BY_HEAD = torch.randn(4, HEADS, 512, generator=_draw)
_SINKS = torch.tensor([4.0, -1, 6, 2])
_HEAD = torch.randn(HEADS * 512, VOCABULARY, generator=_draw) / 40


def checkpoint(folder, kind):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": HEADS * 512,
        "num_attention_heads": HEADS,
        "o_groups": 1,
    }
    sizes |= {"q_lora_rank": 32, "o_lora_rank": 32, "index_topk": SELECTED, "sliding_window": WINDOW}
    return sparse_models.entry_config(folder, kind, **sizes)


def _operands(layer, ids, positions):
    """Each token's queries, its entry in the window, and the compressed entry that it would complete."""
    q, recent, compressed = (_BY_TOKEN[:, ids] + _BY_POSITION[:, positions]).roll(layer, 2)
    return (q[:, None] * _BY_HEAD[layer]).bfloat16(), recent.bfloat16(), compressed.bfloat16()


def _write(pages, values, slots):
    latens.EntryCache.wrap(pages, scales_after="page").append(values[: len(slots)], None, slots)


class Model(torch.nn.Module):
    token_lookback_depth = 0

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.kind = vllm_config.model_config.hf_config.model_type
        choose = (v4 if self.kind == "deepseek_v4" else v41)._select_dsv4_attn_cls
        self.selected = torch.empty(vllm_config.scheduler_config.max_num_batched_tokens, SELECTED).int()
        hopper = mock.patch.object(
            current_platform, "get_device_capability", return_value=SimpleNamespace(major=9)
        )
        self.layers = torch.nn.ModuleList()
        for index in range(len(RATIOS[self.kind])):
            layer = choose(vllm_config)
            with hopper, mock.patch("torch.cuda.Event"):
                self.layers.append(layer(vllm_config, f"model.layers.{index}.attn", self.selected))

    def get_model_state_cls(self):
        """V4.1's replays the window after a cached prefix."""
        return DeepseekV41ModelState if self.kind == "deepseek_v41" else DefaultModelState

    def embed_input_ids(self, input_ids):
        raise NotImplementedError

    def load_weights(self, weights):
        raise NotImplementedError

    def compute_logits(self, hidden_states):
        return hidden_states.float() @ _HEAD

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
        total = torch.zeros(len(positions), HEADS, 512)
        for index, layer in enumerate(self.layers):
            q, recent, compressed = _operands(index, input_ids, positions)
            if (metadata := get_forward_context().attn_metadata) is not None:
                window = layer.swa_cache_layer
                _write(window.kv_cache, recent, metadata[window.prefix].slot_mapping)
                if self.kind == "deepseek_v41" and layer.compressor:
                    layer.compressor.insert_cache(compressed, positions, layer.rotary_emb)
                elif layer.compressor:
                    _write(layer.kv_cache, compressed, metadata[layer.prefix].slot_mapping)
            if layer.indexer:
                counts = (positions + 1) // layer.compress_ratio
                self.selected[: len(counts)] = sparse_models.drawn_selection(counts, SELECTED)
            layer.attn_sink.data[:HEADS] = _SINKS
            padded = torch.nn.functional.pad(q, (0, 0, 0, layer.padded_heads - HEADS), value=torch.nan)
            out = torch.full_like(padded, torch.nan)
            layer.forward_mqa(padded, recent, positions, out)
            total += out[:, :HEADS]
        return total.flatten(1).bfloat16()


def _rounded(values, record):
    stored = torch.cat(entries.encode(values, record), 1)
    return entries.decode(torch.nn.functional.pad(stored, (0, record - stored.shape[1]))[:, None], "entry")


def _rotated(values, positions):
    """RoPE on neighbouring pairs of the last 64 channels."""
    angles = positions[:, None] * 1e4 ** -(torch.arange(32).double() / 32)
    pairs = torch.view_as_complex(values[:, 448:].double().view(-1, 32, 2)) * (1j * angles).exp()
    return torch.cat([values[:, :448], torch.view_as_real(pairs).flatten(1).bfloat16()], 1)


def expected_logprobs(kind, record, ids):
    """Of the token after each of `ids`, in float64."""
    ids, positions, total = torch.tensor(ids), torch.arange(len(ids)), 0
    behind = positions[:, None] - positions
    for index, ratio in enumerate(RATIOS[kind]):
        q, recent, _ = _operands(index, ids, positions)
        held, seen = _rounded(recent, 584), (behind >= 0) & (behind < WINDOW)
        if ratio and len(ids) >= ratio:
            compressed = _operands(RATIOS[kind].index(ratio), ids, positions)[2][ratio - 1 :: ratio]
            numbers, counts = torch.arange(len(compressed)), (positions + 1) // ratio
            if kind == "deepseek_v41":
                compressed = _rotated(compressed, numbers * ratio)
            selected = (sparse_models.drawn_selection(counts, SELECTED)[..., None] == numbers).any(1)
            held, seen = torch.cat([held, _rounded(compressed, record)]), torch.cat([seen, selected], 1)
        scores = (q.double() @ held.T * entries.SCALE).masked_fill(~seen[:, None], -torch.inf)
        total += torch.cat([scores, _SINKS.expand(len(q), -1)[..., None]], 2).softmax(2)[..., :-1] @ held
    return (total.flatten(1) @ _HEAD.double()).log_softmax(1)
