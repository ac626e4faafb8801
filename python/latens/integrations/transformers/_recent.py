"""A layer's last tokens, in the model's own type. Most of what rounding costs a model lies in these."""

import copy

import torch
from torch import Tensor

import latens
from latens._formats import FORMAT_OF
from latens.integrations.transformers._step import RECENT, RING_PAGE, Step

_KEPT = 2 * RECENT
SPARE = _KEPT - RECENT + 1  # the tokens that a step may add, or `crop` remove, within those

Pages = latens.KVCache | latens.MLACache


class Recent:
    """A ring for each row of the batch: position `p` is its slot `p % size`."""

    def __init__(self, like: Pages, batch: int, dtype: torch.dtype) -> None:
        pages, format = batch * _KEPT // RING_PAGE, FORMAT_OF[dtype]
        self.ring: Pages
        if isinstance(like, latens.MLACache):
            self.ring = latens.MLACache(
                pages,
                RING_PAGE,
                latent_dim=like.latent_dim,
                rope_dim=like.rope_dim,
                format=format,
                device=like.device,
            )
        else:
            self.ring = latens.KVCache(
                pages,
                RING_PAGE,
                like.kv_heads,
                like.head_dim,
                v_dim=like.v_dim,
                format=format,
                device=like.device,
            )
        self.spare = SPARE

    def append(self, step: Step, count: int, keys: Tensor, values: Tensor) -> Pages:
        """Of the step's last `count` positions. Returns rings with all its queries' recent tokens."""
        ring, size = self.ring, _KEPT
        if count > SPARE:
            size = (count // RING_PAGE + 2) * RING_PAGE
            ring = _resized(ring, size, step.mask[:, :-count].sum(1))
        ring.append(keys, values, step.ring_slots(count, size, ring.device))
        if ring is not self.ring:
            self.ring = _resized(ring, _KEPT, step.mask.sum(1))
        self.spare = min(self.spare + count, SPARE)
        return ring

    def crop(self, count: int, mask: Tensor, pages: Pages) -> None:
        """`mask` is what remains. Tokens that become recent again, and are gone, come back from `pages`."""
        self.spare -= count
        if self.spare >= 0 or not mask.any():
            self.spare = max(self.spare, 0)
            return
        lens = mask.sum(1, keepdim=True)
        packed = Step(torch.arange(mask.shape[1], 0, -1, device="cpu") <= lens, 1, None)
        count = min(RECENT, mask.shape[1])
        slots = packed.slots(count, pages.device).clamp(min=0)
        self.ring.append(*pages.read(slots), packed.ring_slots(count, _KEPT, pages.device))
        self.spare = 0

    def select(self, rows: Tensor) -> None:
        ring = copy.copy(self.ring)
        for name, tensor in _tensors(ring).items():
            setattr(ring, name, torch.unflatten(tensor, 0, (-1, _KEPT // RING_PAGE))[rows].flatten(0, 1))
        self.ring = ring


def _tensors(ring: Pages) -> dict[str, Tensor]:
    return {name: getattr(ring, name) for name in ("data", "k", "v") if hasattr(ring, name)}


def _resized(ring: Pages, size: int, lens: Tensor) -> Pages:
    """Rings of `size`, with the last tokens of rows of these lengths."""
    rows = torch.arange(len(lens), device=ring.device)[:, None]
    positions = lens.to(ring.device)[:, None] + torch.arange(-_KEPT, 0, device=ring.device)
    resized = copy.copy(ring)
    for name, tensor in _tensors(ring).items():
        old = tensor.view(len(lens), -1, *tensor.shape[2:])
        new = old.new_empty(len(lens), size, *old.shape[2:])
        new[rows, positions % size] = old[rows, positions % old.shape[1]]
        setattr(resized, name, new.view(-1, *tensor.shape[1:]))
    return resized
