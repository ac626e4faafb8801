"""`--load-format seeded`, for models that transformers cannot save. A weight's name is its seed."""

import zlib

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

# Attention should sway the logits, and the choice of experts, which rounding can change, should not.
_GAINS = {"wo_b": 4, "wq_b": 2, "lm_head": 2, "w2_weight": 0.1}


class Extension:
    """As `--worker-extension-cls`, this makes vLLM's workers import the loader."""

    def entry_bytes(self):
        """Of each cache of compressed entries, as allocated."""
        layers = self.vllm_config.compilation_config.static_forward_context
        owners = [x for name, x in layers.items() if name.endswith(".attn") and x.compressor is not None]
        return [layer.kv_cache.shape[-1] for layer in owners]


@register_model_loader("seeded")
class _Loader(DummyModelLoader):
    def load_weights(self, model, model_config):
        for name, weight in model.named_parameters():
            if weight.is_meta:  # of the vision tower, which is left out
                continue
            generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            if "attn_sink" in name:  # each backend pads it in its own way
                heads = model_config.hf_config.num_attention_heads
                weight.data[:heads] = torch.linspace(0, 6, heads)
            elif weight.ndim == 1:
                weight.data.normal_(float("norm" in name), 0.1, generator=generator)
            elif "embed" in name:
                weight.data.normal_(generator=generator)
            else:
                gain = next((gain for part, gain in _GAINS.items() if part in name), 1)
                weight.data.normal_(std=gain * weight.shape[-1] ** -0.5, generator=generator)
