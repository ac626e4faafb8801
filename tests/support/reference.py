"""Attention and merge as the interface defines them, in float64, with the promised error bound."""

import math
from collections import defaultdict

import torch

# A request's own error is bounded too, or short requests' large outputs would hide a long one's
# fault. With fewer output elements than this, the yardstick's error is too much a matter of luck.
ELEMENTS_TO_JUDGE_A_REQUEST = 256


def held_positions(kv_len, shard, device="cpu"):
    """The positions of a request that a shard's cache holds."""
    rank, world, interleave = shard or (0, 1, 1)
    positions = torch.arange(kv_len, device=device)
    return positions[positions // interleave % world == rank]


def visible(queries, kv_len, device, causal=True, window=None, tree_mask=None):
    """Whether a query sees a token: [B or 1, queries, kv_len]. `tree_mask` is [B, queries, width]."""
    tokens, old = torch.arange(kv_len, device=device), kv_len - queries
    own = old + torch.arange(queries, device=device)
    query_positions, key_positions = own[None], tokens[None]
    seen = (tokens <= own[:, None])[None] | (not causal)
    if tree_mask is not None:
        new = (tokens - old).clamp(min=0)  # which of the new tokens a key is
        seen = (tokens < old) | tree_mask[..., new]
        query_positions = old + tree_mask[..., :queries].sum(-1) - 1
        key_positions = torch.where(tokens < old, tokens, query_positions[:, new])
    if window is not None:
        seen = seen & (key_positions[:, None] > query_positions[..., None] - window)
    return seen


def selected(entries, block_size, kv_len):
    """Whether a token is in a block of `entries` [..., k]: [..., kv_len]."""
    chosen = entries.new_zeros((*entries.shape[:-1], kv_len // block_size + 2), dtype=torch.bool)
    chosen.scatter_(-1, entries.long() + 1, True)
    return chosen[..., torch.arange(kv_len, device=entries.device) // block_size + 1]


def attend(q, k, v, seen, scale, softcap=None, sinks=None, rounding=None, eight_bits=""):
    """q is [B, n, H, D], k and v are [B, keys, kv_heads, dim], and `seen` is [B, n, kv_heads or 1, keys].
    With `rounding`, this is the yardstick: float32, with keys, values, probabilities and output rounded to
    that dtype. `eight_bits` leaves four significant bits to those of q, k, v and p that it names."""

    def narrow(x, name="out"):
        if name in eight_bits:
            mantissa, exponent = x.frexp()
            x = torch.ldexp((mantissa * 16).round() / 16, exponent)
        return x.double() if rounding is None else x.to(rounding).float()

    keys, kv_heads = k.shape[1], k.shape[2]
    q = narrow(q, "q").unflatten(2, (kv_heads, -1))
    scores = torch.einsum("bihgd,bjhd->bihgj", q, narrow(k, "k")) * scale
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~seen[:, :, :, None], -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.reshape(kv_heads, -1, 1).expand(*scores.shape[:-1], 1)], -1)
    lse = scores.logsumexp(-1)
    probabilities = scores.softmax(-1).masked_fill(lse[..., None] == -math.inf, 0)[..., :keys]
    out = torch.einsum("bihgj,bjhd->bihgd", narrow(probabilities, "p"), narrow(v, "v"))
    return narrow(out).flatten(2, 3).double(), lse.flatten(2, 3).double()


def merge(outs, lses):
    outs, lses = torch.stack(list(outs)).double(), torch.stack(list(lses)).double()
    lse = lses.logsumexp(0)
    terms = (lses - lse).exp()[..., None] * outs
    return terms.masked_fill(lses[..., None] == -math.inf, 0).sum(0), lse


class Expected:
    """The right result for packed queries, on keys and values that are packed by request too.
    With `shard`, `k` and `v` are that shard's alone."""

    OPTIONS = ("causal", "window", "softcap", "sinks", "tree_mask", "blocks", "block_size", "tokens")

    def __init__(self, q, k, v, kv_lens, query_lens, scale, causal=True, shard=None, **options):
        window, softcap, sinks, tree_mask, blocks, block_size, tokens = (
            options.pop(name, None) for name in self.OPTIONS[1:]
        )
        entries, block_size = (blocks, block_size or 128) if tokens is None else (tokens[:, None], 1)
        eight_bits, rounding = options.pop("eight_bits", ""), options.pop("rounding", q.dtype)
        self.lse_bound = 5e-3 if eight_bits else 1e-3
        self.lse_slack = 0
        assert not options
        if shard is not None and shard[0] != 0:
            sinks = None
        self.kv_lens, self.query_lens = kv_lens, query_lens
        self.out = q.new_zeros((*q.shape[:2], v.shape[-1]), dtype=torch.float64)
        self.lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.float64)
        self.yardstick = self.out.clone()

        alike = defaultdict(list)  # requests of one shape are computed together
        first_query = first_key = 0
        positions = {kv_len: held_positions(kv_len, shard) for kv_len in set(kv_lens)}
        for queries, kv_len in zip(query_lens, kv_lens, strict=True):
            if queries:
                alike[queries, kv_len].append((first_query, first_key))
            first_query, first_key = first_query + queries, first_key + len(positions[kv_len])
        for (queries, kv_len), firsts in alike.items():
            firsts = torch.tensor(firsts)
            rows = (firsts[:, :1] + torch.arange(queries)).to(q.device)
            columns = (firsts[:, 1:] + torch.arange(len(positions[kv_len]))).to(q.device)
            trees = None if tree_mask is None else tree_mask[rows]
            seen = visible(queries, kv_len, q.device, causal, window, trees)[:, :, None]
            if entries is not None:
                seen = seen & selected(entries[rows], block_size, kv_len)
            seen = seen[..., positions[kv_len]]
            operands = q[rows], k[columns], v[columns], seen, scale, softcap, sinks
            self.out[rows], self.lse[rows] = attend(*operands)
            self.yardstick[rows], rough_lse = attend(*operands, rounding=rounding, eight_bits=eight_bits)
            if set(eight_bits) - {"p"} and rough_lse.numel():
                self.lse_slack = max(
                    self.lse_slack, 3 * (rough_lse - self.lse[rows]).nan_to_num().abs().max()
                )

    def check(self, out, lse):
        assert out.shape == self.out.shape
        assert (lse.shape, lse.dtype) == (self.lse.shape, torch.float32)
        empty = self.lse == -math.inf
        self._nowhere(~out.isfinite().all(-1), "out is not finite")
        self._nowhere(empty & (out != 0).any(-1), "an empty row's out is not 0")
        self._nowhere(empty & (lse != -math.inf), "an empty row's lse is not -inf")
        close = (lse - self.lse).abs() <= self.lse_bound * self.lse.abs().clamp(min=1) + self.lse_slack
        self._nowhere(~empty & ~close, "lse is off", lse)

        terms = self.out, out - self.out, self.yardstick - self.out
        squares = torch.stack([term.flatten(1).norm(dim=1) for term in terms]).square()
        _assert_within_bound(*squares.sum(1).tolist(), "the batch")
        requests = squares.cpu().numpy()
        first = 0
        for request, (queries, keys) in enumerate(zip(self.query_lens, self.kv_lens, strict=True)):
            if queries * out.shape[1] * out.shape[2] >= ELEMENTS_TO_JUDGE_A_REQUEST:
                name = f"request {request} ({queries} queries, {keys} keys)"
                _assert_within_bound(*requests[:, first : first + queries].sum(1), name)
            first += queries

    def _nowhere(self, wrong, what, lse=None):
        if wrong.any():
            places = wrong.nonzero().tolist()
            token, head = places[0]
            got = "" if lse is None else f": {lse[token, head]:.6g}, not {self.lse[token, head]:.6g}"
            raise AssertionError(f"{what}{got} in {len(places)} rows; (token, head) = {places[:8]}")


def _assert_within_bound(size, error, yardstick_error, name):
    """Promise 6. The arguments are sums of squares."""
    if size == 0:
        assert error == 0, f"{name} should be all zeros"
        return
    error, bound = math.sqrt(error / size), 1e-4 + 2 * math.sqrt(yardstick_error / size)
    assert bound < 0.5, f"the case is at fault: a bound of {bound:.2g} on {name} tests nothing"
    assert error <= bound, f"{name} has a relative error of {error:.3g}, over its bound of {bound:.3g}"
