"""Cases on caches with a key transform, and what their bytes mean in float64."""

import torch

import latens
from support.cases import Case, fill
from support.decoders import held


def rotation(dim):
    """Sylvester's Hadamard matrix, in blocks of the largest power of two up to 128 that divides `dim`."""
    size = max(size for size in (16, 32, 64, 128) if dim % size == 0)
    signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return torch.kron(torch.eye(dim // size).double(), torch.tensor(signs).double() / size**0.5)


def residual_cache(cache):
    """The residuals as a plain cache, laid out as docs/formats.md says."""
    if isinstance(cache, latens.MLACache):
        dims = {"latent_dim": cache.latent_dim, "rope_dim": cache.rope_dim}
        return latens.MLACache.wrap(cache.residuals[:, None], format=cache.format, scale=cache.scale, **dims)
    names = [
        name for name in ("k", "v", "k_block_scales", "v_block_scales") if getattr(cache, name) is not None
    ]
    parts = cache.residuals.split([getattr(cache, name).shape[2:].numel() for name in names], 1)
    memory = {
        name: part.view(len(part), 1, cache.kv_heads, -1) for name, part in zip(names, parts, strict=True)
    }
    return latens.KVCache.wrap(**memory, format=cache.format, k_scale=cache.k_scale, v_scale=cache.v_scale)


def restored(cache, slots, refined):
    """Keys and values in the original basis, each [tokens, kv_heads, dim]. `refined` is a mask of slots."""
    planes = list(held(cache, slots))
    if cache.residuals is not None:
        for plane, more in zip(
            planes, held(residual_cache(cache), slots[refined] // cache.page_size), strict=True
        ):
            plane[refined] += more
    is_mla = isinstance(cache, latens.MLACache)
    parts = [plane[:, None] for plane in planes if plane.shape[1]] if is_mla else planes[:1]
    keys = torch.cat([part @ rotation(part.shape[2]).to(part.device) for part in parts], 2)
    scales, mean, _ = cache.transform
    keys = keys * scales + (0 if mean is None else mean)
    return keys, keys[..., : cache.latent_dim] if is_mla else planes[1]


class TransformedCase(Case):
    """Channels differ 64-fold and have a mean. Where residuals refine it, a request's first key has none."""

    def __init__(self, *arguments, mean=True, residuals=True, refined=True, bias=2, **options):
        super().__init__(*arguments, **options)
        size = self.shape.kv_heads, self.shape.key_dim
        loudness = 8 ** self.gaussian(*size).tanh()
        centre = bias * loudness * self.gaussian(*size)
        self.firsts = torch.zeros_like(self.slots, dtype=torch.bool)
        self.firsts[(self.stored.cumsum(0) - self.stored)[self.stored > 0]] = residuals and refined
        self.k *= loudness
        self.k[~self.firsts] += centre
        self.q = (self.q / loudness.repeat_interleave(self.shape.heads // size[0], 0)).to(self.q.dtype)
        fill(self.cache)
        query = self.gaussian(*size) / 2 if mean else None
        self.cache.transform = latens.KeyTransform(loudness / 4, centre if mean else None, query)
        if residuals:
            shape = self.cache.num_pages, self.cache.bytes_per_token
            self.cache.residuals = torch.full(shape, 0xFF, dtype=torch.uint8, device=self.device)
        self.write()

    def held(self):
        return restored(self.cache, self.slots, self.firsts)
