"""What a cache's bytes mean, written from the formats' description and from ml_dtypes' tables."""

import functools

import ml_dtypes
import numpy as np
import torch

import latens

PLAIN = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@functools.cache
def _table(dtype, count, device):
    return torch.from_numpy(np.arange(count, dtype=np.uint8).view(dtype).astype(np.float64)).to(device)


def e4m3(raw):
    return _table(ml_dtypes.float8_e4m3fn, 256, raw.device)[raw.long()]


def e2m1(raw):
    """Two values for each byte, the low nibble first."""
    nibbles = torch.stack([raw & 15, raw >> 4], -1).flatten(-2)
    return _table(ml_dtypes.float4_e2m1fn, 16, raw.device)[nibbles.long()]


def _plain(raw, dtype):
    if raw.numel() == 0:
        return raw.new_zeros((*raw.shape[:-1], raw.shape[-1] // dtype.itemsize), dtype=torch.float64)
    return raw.flatten().clone().view(dtype).view(*raw.shape[:-1], -1).double()


def _scale(scale, device):
    """A column that suits [tokens, dim] and [tokens, heads, dim]."""
    return torch.as_tensor(scale, dtype=torch.float32, device=device).double().reshape(-1, 1)


def bytes_at(tensor, slots):
    page_size = tensor.shape[1]
    return tensor.view(torch.uint8)[slots // page_size, slots % page_size]


def nvfp4_scale_bytes(latent_dim, rope_dim):
    """Where an MLA record keeps the scale of each block."""
    first = latent_dim // 2 + rope_dim
    return [first + latent_dim // 64 * (block % 4) + block // 4 for block in range(latent_dim // 16)]


def mla_record(raw, format, latent_dim, rope_dim, scale):
    """Bytes [T, record] as latent [T, L] and rope [T, R]."""
    scale = _scale(scale, raw.device)
    if format == "nvfp4":
        codes, rope = raw[:, : latent_dim // 2], raw[:, latent_dim // 2 :][:, :rope_dim]
        scales = e4m3(raw[:, nvfp4_scale_bytes(latent_dim, rope_dim)])
        return e2m1(codes) * scales.repeat_interleave(16, -1) * scale, e4m3(rope)
    if format == "fp8_block":
        rope_at = latent_dim + latent_dim // 128 * 4
        scales = _plain(raw[:, latent_dim:rope_at], torch.float32)
        latent = e4m3(raw[:, :latent_dim]) * scales.repeat_interleave(128, -1)
        return latent, _plain(raw[:, rope_at : rope_at + 2 * rope_dim], torch.bfloat16)
    values = e4m3(raw) * scale if format == "fp8" else _plain(raw, PLAIN[format])
    return values[:, :latent_dim], values[:, latent_dim : latent_dim + rope_dim]


def _per_head(data, block_scales, scale, format, slots):
    raw = bytes_at(data, slots)
    if format == "nvfp4":
        scales = e4m3(bytes_at(block_scales, slots)).repeat_interleave(16, -1)
        return e2m1(raw) * scales * _scale(scale, raw.device)
    if format == "mxfp4":
        scales = _table(ml_dtypes.float8_e8m0fnu, 256, raw.device)[bytes_at(block_scales, slots).long()]
        return e2m1(raw) * scales.repeat_interleave(32, -1)
    if format == "fp8_block":
        return e4m3(raw) * _plain(bytes_at(block_scales, slots), torch.float32).view(*raw.shape[:2], 1)
    return e4m3(raw) * _scale(scale, raw.device) if format == "fp8" else _plain(raw, PLAIN[format])


def held(cache, slots):
    """What `cache.read(slots)` should give, in float64."""
    slots = slots.long()
    if isinstance(cache, latens.MLACache):
        raw = bytes_at(cache.data, slots)
        return mla_record(raw, cache.format, cache.latent_dim, cache.rope_dim, cache.scale)
    k = _per_head(cache.k, cache.k_block_scales, cache.k_scale, cache.format, slots)
    if cache.v is None:
        return k, None
    return k, _per_head(cache.v, cache.v_block_scales, cache.v_scale, cache.format, slots)
