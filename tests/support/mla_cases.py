"""Problems for `latens.mla`, with a model's own queries and weights."""

import torch

import latens
from support.cases import BF16, FP16, Case, poisoned_allocations

# Decodes, neighbouring prompts, an idle request, drafts, a chunk on a long context, more queries than keys.
KV_LENS, QUERY_LENS = [300, 70, 65, 9, 40, 700, 5], [1, 70, 65, 0, 4, 180, 66]


class Model(Case):
    """A case with a model's own queries, as views of one tensor, and its weights, as views of another.

    Rounding a dense `w_uk`'s products to 16 bits moves `lse` by more than the kernels' bound. So there
    each of its rows picks one column, with a sign, and the bound holds unchanged.
    """

    def __init__(self, backend, shape, kv_lens=KV_LENS, query_lens=QUERY_LENS, dims=(128, 128), **options):
        super().__init__(backend, shape, kv_lens, query_lens, **options)
        (self.nope, v_dim), latent = dims, shape.value_dim
        self.q = 2 * self.q[..., : self.nope + shape.key_dim - latent]
        self.scale = self.q.shape[2] ** -0.5
        weights = (self.gaussian(shape.heads, self.nope + v_dim, latent) / latent**0.5).to(shape.dtype)
        self.w_uk, self.w_uv = weights[:, : self.nope], weights[:, self.nope :].mT
        if shape.dtype in {BF16, FP16}:
            columns = self.gaussian(shape.heads, latent).argsort()[:, : self.nope, None]
            self.w_uk.copy_(self.w_uk.sign() * (columns == torch.arange(latent, device=self.device)))

    def held(self):
        records, latent = (x[:, 0] for x in super().held())
        rope = records[:, None, latent.shape[1] :].expand(-1, self.shape.heads, -1)
        k = torch.cat([torch.einsum("hnl,sl->shn", self.w_uk.double(), latent), rope], 2)
        return k, torch.einsum("sl,hlv->shv", latent, self.w_uv.double())

    def arguments(self):
        queries = {"q_nope": self.q[..., : self.nope], "q_rope": self.q[..., self.nope :]}
        batch = {"page_table": self.table, "kv_lens": self.lens, "query_starts": self.starts}
        options = {"scale": self.scale, "backend": self.backend.name, "shard": self.shard}
        return queries | batch | options | {"cache": self.cache, "w_uk": self.w_uk, "w_uv": self.w_uv}

    def run(self, **options):
        with poisoned_allocations():
            return latens.mla(**self.arguments() | options)
