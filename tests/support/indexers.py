"""Selection problems for tests, and their float64 references."""

import math

import torch

import latens
from support.cases import BF16, Case, Shape, poisoned_allocations
from support.decoders import PLAIN, held

FORMATS = ["bf16", "fp16", "fp8", "fp8_block", "nvfp4", "mxfp4"]


def index(format="bf16", heads=4, kv_heads=1, dim=128, *, page=16, dtype=None, v_dim=0):
    return Shape(False, format, heads, kv_heads, dim, v_dim, page, dtype or PLAIN.get(format, BF16))


def expected_topk(scores, k, lengths=None, keep_first=0, keep_last=0):
    """`lengths` has an entry for each row of the first axis."""
    places = torch.arange(scores.shape[-1], device=scores.device)
    ends = scores.shape[-1] if lengths is None else lengths.view(-1, *[1] * (scores.ndim - 1))
    kept = ((places < keep_first) | (places >= ends - keep_last)).expand(scores.shape)
    values = scores.double().nan_to_num(-math.inf, 1e300, -math.inf) + 0.0  # the sum makes -0 into 0
    values = values.masked_fill(kept, math.inf).masked_fill(places >= ends, -math.inf)
    best, order = (part[..., :k] for part in values.sort(descending=True, stable=True))
    order = order.masked_fill(best == -math.inf, 2**40).sort().values
    return torch.nn.functional.pad(
        order.masked_fill(order == 2**40, -1), (0, k - order.shape[-1]), value=-1
    ).int()


def assert_scores(scores, expected, sizes):
    """`sizes` is the same sum over magnitudes. Every product is exact, so only float32's sums may err."""
    assert (scores.shape, scores.dtype) == (expected.shape, torch.float32)
    seen = expected.isfinite()
    torch.testing.assert_close(scores[~seen].double(), expected[~seen], equal_nan=True)
    assert ((scores - expected).abs() <= 4e-6 * sizes)[seen].all()


class IndexCase(Case):
    """Scoring takes the backend's own kernel where it has one, and what `auto` picks where it has none."""

    def __init__(self, backend, shape, kv_lens, query_lens=1, **options):
        super().__init__(backend, shape, kv_lens, query_lens, **options)
        self.weights = self.gaussian(*self.q.shape[:2])

    def write(self):
        self.cache.append(self.k, self.v if self.shape.value_dim else None, self.slots, method="nearest")

    def widen(self, positions):
        """Gives the page table this capacity."""
        spare = positions // self.shape.page - self.table.shape[1]
        self.table = torch.nn.functional.pad(self.table, (0, spare), value=2**31 - 1)

    def visible(self):
        """How many keys each token sees."""
        ends = zip(self.kv_lens, self.query_lens, strict=True)
        counts = [max(n - queries + i + 1, 0) for n, queries in ends for i in range(queries)]
        return torch.tensor(counts + [0] * (len(self.q) - len(counts)), dtype=torch.int32, device=self.device)

    def _products(self, change=lambda x: x):
        """[T, H, positions], with zeros past a request's keys, and a mask of the unseen ones."""
        width = self.table.shape[1] * self.shape.page
        products = torch.zeros((*self.q.shape[:2], width), dtype=torch.float64, device=self.device)
        keys = change(held(self.cache, self.slots)[0]).split(self.kv_lens)
        first = 0
        for own, count in zip(keys, self.query_lens, strict=True):
            q = change(self.q[first : first + count].double()).unflatten(1, (self.shape.kv_heads, -1))
            products[first : first + count, :, : len(own)] = torch.einsum("tkgd,nkd->tkgn", q, own).flatten(
                1, 2
            )
            first += count
        return products, torch.arange(width, device=self.device) >= self.visible()[:, None]

    def expected_blocks(self, block_size, change=lambda x: x):
        products, hidden = self._products(change)
        products.masked_fill_(hidden[:, None], -math.inf)
        padded = torch.nn.functional.pad(products, (0, -products.shape[-1] % block_size), value=-math.inf)
        return padded.unflatten(-1, (-1, block_size)).amax(-1)

    def expected_tokens(self, change=lambda x: x):
        products, hidden = self._products(change)
        return (
            (change(self.weights.double())[..., None] * products.relu()).sum(1).masked_fill(hidden, -math.inf)
        )

    def call(self, name, **options):
        weights = [self.weights] if "token" in name else []
        size = options.get("block_size", 128)
        takes = {
            "sm90": (self.shape.heads <= 128 if weights else size in (16, 32, 64, 128))
            and self.q.data_ptr() % 16 == 0,
            "sm100": not weights
            and self.shape.format not in ("fp8_block", "mxfp4")
            and size % 16 == 0
            and self.q.itemsize == 2,
        }
        refuses = self.backend.tuned and (self.shape.key_dim != 128 or not takes[self.backend.name])
        backend = "auto" if refuses else self.backend.name
        with poisoned_allocations():
            return getattr(latens, name)(
                self.q, *weights, self.cache, *self.batch, **{"backend": backend} | options
            )

    def check_blocks(self, block_size=128):
        scores = self.call("block_scores", block_size=block_size)
        assert_scores(scores, self.expected_blocks(block_size), self.expected_blocks(block_size, torch.abs))
        return scores

    def check_tokens(self):
        scores = self.call("token_scores")
        assert_scores(scores, self.expected_tokens(), self.expected_tokens(torch.abs))
        return scores

    def check_both(self, block_size=128):
        self.check_blocks(block_size)
        if self.shape.kv_heads == 1:
            self.check_tokens()
