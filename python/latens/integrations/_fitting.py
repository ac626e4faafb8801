"""How a serving engine's model is measured for its quantized cache. It imports no engine."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import latens
from latens._statistics import sample
from latens._statistics.layer import LayerStatistics, Recorder, pooled
from latens._statistics.model import NONE, Setting, Statistics, check_setting, obtain, recorded, serialized

VARIABLE = "LATENS_STATISTICS"
_TOKENS = 2048


def setting_for(format: str, exchanges_pages: bool) -> Setting:
    """Pages that leave an engine are read with another's statistics, so those must come from one file."""
    setting = os.environ.get(VARIABLE) or None
    check_setting(VARIABLE, setting, format)
    if not exchanges_pages or setting == NONE or (setting is not None and os.path.exists(setting)):
        return setting
    if setting is None and format == "fp8":
        return NONE
    raise ValueError(
        f"Latens: engines that exchange {format} pages need the same cache statistics. Start one alone with "
        f"{VARIABLE}=FILE, which writes them, and then give each that file. {VARIABLE}={NONE} uses none"
    )


def digest(statistics: Statistics) -> str:
    return hashlib.sha256(serialized(statistics)).hexdigest()[:16]


def neutral(kv_heads: int, key_dim: int, device: torch.device) -> dict[str, Any]:
    """For random weights, which real ones may replace later. It takes as long as any other transform."""
    ones = torch.ones(kv_heads, key_dim, dtype=torch.float32, device=device)
    return {"transform": latens.KeyTransform(ones, query=torch.zeros_like(ones))}


class Sample:
    """The sample, in as many forward passes as an engine needs. Each is a sequence of its own."""

    def __init__(self, context: int, vocabulary: int, tokenizer: Any) -> None:
        self.left = count = min(_TOKENS, context)
        text = (
            []
            if tokenizer is None
            else tokenizer.encode(sample.prose()[: 8 * count], add_special_tokens=False)
        )
        # Drawn tokens stand for all that one text lacks.
        ids = sample.token_ids(count // 2, vocabulary, [token for token in text if token < vocabulary])
        ids += sample.token_ids(count, vocabulary)[len(ids) :]
        self._columns = torch.tensor([ids, sample.positions(count, context)], device="cpu")

    def take(self, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Token ids and positions. An engine may have padded its pass, and then the text begins again."""
        total = self._columns.shape[1]
        ids, positions = self._columns[:, (torch.arange(count, device="cpu") - self.left) % total].to(device)
        self.left = max(self.left - count, 0)
        return ids, positions


class Observer:
    """Attention with no cache, which records what it is given."""

    def __init__(self) -> None:
        self.recorders: dict[str, Recorder] = defaultdict(Recorder)

    def per_head(self, name: str, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        self.recorders[name].add(q, k, v, options["scale"])
        return _attend(q, k, v, **options)

    def latent(
        self,
        name: str,
        q: Tensor,
        latent: Tensor,
        rope: Tensor,
        project: Callable[[Tensor], Any],
        scale: float,
    ) -> Tensor:
        """`q` is not absorbed. `project` makes each head's keys without RoPE, and its values, of latents."""
        w_uk = project(torch.eye(latent.shape[1], dtype=latent.dtype, device=latent.device))[0]
        q_nope, q_rope = q.tensor_split((w_uk.shape[2],), 2)
        absorbed = torch.cat([torch.einsum("thn,lhn->thl", q_nope, w_uk), q_rope], 2)
        records = torch.cat([latent, rope], 1)[:, None]
        self.recorders[name].add(absorbed, records, records, scale)
        k, v = project(latent)
        return _attend(q, torch.cat([k, rope[:, None].expand(-1, k.shape[1], -1)], 2), v, scale=scale)


def _attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    starts = torch.tensor([0, len(q)], dtype=torch.int32, device=q.device)
    return latens.varlen_attention(q, k, v, starts, starts, **options)[0]


class Ranks(NamedTuple):
    """A worker's place in its engine. The groups are torch's, for the CPU."""

    tensor_group: Any
    pipeline_group: Any
    replicas: int  # neighbouring tensor ranks that hold the same KV head, where a layer has one for each


def _gathered(value: Statistics, group: Any) -> list[Statistics]:
    values = [value] * torch.distributed.get_world_size(group)
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value, group)
    return values


def joined(parts: Sequence[LayerStatistics], replicas: int) -> LayerStatistics:
    """All of a layer's heads, from each tensor rank's. Replicas of a head have seen different queries."""
    step = replicas if len(parts[0].value_max) == 1 else 1
    heads = [pooled(tuple(parts[first : first + step]), (1,) * step) for first in range(0, len(parts), step)]
    return LayerStatistics(*map(torch.cat, zip(*heads, strict=True)))


def heads_of(whole: LayerStatistics, rank: int, world: int) -> LayerStatistics:
    heads = len(whole.value_max)
    first = rank * heads // world
    return LayerStatistics(*(field[first : first + max(heads // world, 1)] for field in whole))


def _measured(observe: Callable[[Observer], None]) -> Statistics:
    observer = Observer()
    try:
        observe(observer)
    except Exception as error:  # a model's code can raise anything
        raise RuntimeError(f"Latens could not measure this model; {VARIABLE}={NONE} skips that") from error
    return recorded(observer.recorders)


def local_statistics(observe: Callable[[Observer], None], context: int) -> Statistics:
    """For pages that no other worker reads, so that none need agree."""
    return obtain(None, lambda *_: _measured(observe), context)


def statistics_for(
    setting: Setting, observe: Callable[[Observer], None], context: int, ranks: Ranks
) -> tuple[Statistics, str]:
    """For this worker's heads, and a digest of all. Every worker runs `observe`, with a file or without."""

    def measure(*_: int) -> Statistics:
        shards = _gathered(_measured(observe), ranks.tensor_group)
        stage = {name: joined([shard[name] for shard in shards], ranks.replicas) for name in shards[0]}
        return {name: own for each in _gathered(stage, ranks.pipeline_group) for name, own in each.items()}

    whole = obtain(setting, measure, context)
    logging.getLogger(__name__).info("Latens: the cache statistics are %s", digest(whole))
    place = (
        torch.distributed.get_rank(ranks.tensor_group),
        torch.distributed.get_world_size(ranks.tensor_group),
    )
    return {name: heads_of(own, *place) for name, own in whole.items()}, digest(whole)
