"""Where a step's tokens fall among the groups that DeepSeek-V4 compresses into one entry each."""

import torch
from torch import Tensor

from latens.integrations.transformers._step import Step


class Tokens:
    """A step's tokens, packed. Positions leave padding out."""

    def __init__(self, step: Step, device: torch.device) -> None:
        new = step.mask[:, -step.queries :]
        self.after = step.mask.sum(1)  # each row's length, on the CPU
        self.before = self.after - new.sum(1)
        self.on_host = new.nonzero()[:, 0], (self.before[:, None] + new.cumsum(1) - 1)[new]
        self.rows, self.positions = (part.to(device) for part in self.on_host)


class Groups:
    """The groups of `rate` tokens that a step completes, and a batch in which to read their entries.

    Position `p` sees `(p + 1) // rate` entries, which is one more than position `p - rate` sees. So tokens
    that lie `rate` apart make a request, and its causal mask is exactly the model's.
    """

    def __init__(self, step: Step, tokens: Tokens, rate: int) -> None:
        (rows, positions), device = tokens.on_host, tokens.rows.device
        is_last = (positions + 1) % rate == 0
        self.rows, self.numbers = rows[is_last].to(device), (positions[is_last] // rate).to(device)

        series = min(rate, step.queries)
        requests = rows * series + (positions - tokens.before[rows]) % rate
        counts = requests.bincount(minlength=len(step.mask) * series)
        lens = torch.zeros_like(counts).scatter_reduce(0, requests, (positions + 1) // rate, "amax")
        self.request_rows = torch.arange(len(counts), device=device) // series
        self.kv_lens = lens.to(device, torch.int32)
        self.query_starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).to(device, torch.int32)
        self.most_queries, self.most_entries = -(-step.queries // rate), step.mask.shape[1] // rate

        self._order: Tensor | slice = slice(None)
        self._inverse: Tensor | slice = slice(None)
        if self.most_queries > 1:
            order = requests.argsort(stable=True)
            self._order, self._inverse = order.to(device), order.argsort().to(device)

    def by_request(self, packed: Tensor) -> Tensor:
        return packed[self._order]

    def by_position(self, requested: Tensor) -> Tensor:
        return requested[self._inverse]
