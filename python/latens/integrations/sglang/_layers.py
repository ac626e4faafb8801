"""SGLang's calls on a backend, as calls on Latens. This imports no SGLang, so it can be run without it."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

import latens
from latens.integrations._serving import Plans, Step


class Layers:
    """An `AttentionBackend`'s work. The pool's `cache` gives each layer's cache."""

    needs_cpu_seq_lens = False  # so that speculation does not wait for the GPU between its steps
    forward_metadata: Step

    def __init__(self, requests: Any, pool: Any, trees: Tensor | None = None, ngrams: bool = False) -> None:
        """`trees` is for the masks of drafted trees: n x n booleans for each request, packed."""
        self.req_to_token_pool, self.token_to_kv_pool = requests, pool
        self.page_size: int = pool.page_size
        self._trees, self._ngrams = trees, ngrams
        self._tree_mask: Tensor | None = None
        self._plans: dict[object, Plans] = defaultdict(Plans)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self.init_forward_metadata_out_graph(forward_batch)
        self._begin(forward_batch, forward_batch.seq_lens_cpu)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """EAGLE writes its masks into `trees`. An n-gram draft brings its own."""
        if self._ngrams and forward_batch.forward_mode.is_target_verify() and not in_capture:
            drafts, padding = forward_batch.spec_info, getattr(forward_batch, "num_padding", 0)
            lens = forward_batch.seq_lens[: forward_batch.batch_size - padding]
            trees = _new_columns(drafts.custom_mask, lens, drafts.draft_token_num)
            assert self._trees is not None
            self._trees[: len(trees)] = trees

    @property
    def requires_eager_metadata(self) -> bool:
        return self._ngrams  # each step's masks are a new tensor

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._begin(forward_batch, None)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph makes all that it needs from the runner's own buffers."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """The layers read the masks where the draft wrote them."""

    def _first_slots(self, host_lens: Tensor | None, more: int) -> Tensor:
        """The first slot of each page of every request, for the longest one and `more` tokens."""
        tokens = None
        if host_lens is not None and len(host_lens):
            # A power of two, so that a plan lasts while its requests grow.
            tokens = 1 << (int(host_lens.max()) + more - 1).bit_length()
        slots: Tensor = self.req_to_token_pool.req_to_token[:, : tokens : self.page_size]
        return slots

    def _begin(self, batch: Any, host_lens: Tensor | None) -> None:
        """Copies, since the scheduler may change its tables while the layers run."""
        mode, starts, count, uncounted = batch.forward_mode, None, 1, 0
        self._tree_mask = None
        if mode.is_target_verify():
            count = uncounted = batch.spec_info.draft_token_num
            starts = _even_starts(batch.seq_lens, count)
            if self._trees is not None:
                self._tree_mask = self._trees[: len(batch.seq_lens) * count * count].view(-1, count)
        elif mode.is_draft_extend_v2():
            count = max(batch.extend_seq_lens_cpu)
            starts = _even_starts(batch.seq_lens, count)
        elif mode.is_extend():
            if batch.bidir_blocks is not None:
                raise ValueError("latens: a request with bidir_prefix_len is not supported")
            starts = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
            count = max(batch.extend_seq_lens_cpu)
        table = self._first_slots(host_lens, uncounted)[batch.req_pool_indices]
        if self.page_size > 1:
            table //= self.page_size
        lens = batch.seq_lens.to(torch.int32, copy=True)
        if uncounted:
            lens += uncounted
        self.forward_metadata = Step(table, lens, starts, count, self._plans[mode.name])

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: object,
    ) -> Tensor:
        for name, value in others.items():
            if value is not None:
                raise ValueError(f"latens: a model whose attention takes {name} is not supported")
        step, cache = self.forward_metadata, self.token_to_kv_pool.cache(layer.layer_id)
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        window, options = options_of(layer, sinks)
        options["tree_mask"] = self._tree_mask
        if isinstance(cache, latens.MLACache) and layer.v_head_dim != cache.latent_dim:
            # A prefill with no prefix comes expanded, and the model has stored its latents.
            starts = step.batch[2]
            if k is None or v is None or starts is None or any(forward_batch.extend_prefix_lens_cpu):
                raise ValueError("latens: a model that expands its cached latents is not supported")
            return latens.varlen_attention(q, k, v, starts, starts, window=window, **options)[0].flatten(1)
        if save_kv_cache and k is not None:
            if isinstance(cache, latens.MLACache):
                k, v = k[:, 0, : cache.latent_dim], k[:, 0, cache.latent_dim :]
            cache.append(k, v, forward_batch.out_cache_loc)
        return step.attend(layer, q, cache, window, **options)[0].flatten(1)

    forward_decode = forward_extend


def options_of(layer: Any, sinks: Tensor | None) -> tuple[int | None, dict[str, Any]]:
    """A layer's window, and what shapes its scores."""
    window = layer.sliding_window_size + 1 if layer.sliding_window_size >= 0 else None
    sinks = None if sinks is None else sinks.float()
    return window, {"scale": layer.scaling, "softcap": layer.logit_cap or None, "sinks": sinks}


def _even_starts(rows: Tensor, count: int) -> Tensor:
    """Given outright, as data parallelism may pad the queries after the step has begun."""
    return torch.arange(0, len(rows) * count + 1, count, dtype=torch.int32, device=rows.device)


def _new_columns(masks: Tensor, lens: Tensor, count: int) -> Tensor:
    """The last `count` columns of each request's mask. On a GPU it also has one for each old token."""
    if masks.numel() == len(lens) * count * count:
        return masks
    offsets = torch.arange(count, device=lens.device)
    row_ends = (lens + count).repeat_interleave(count).cumsum(0)
    return masks[(row_ends[:, None] - count + offsets).flatten()]


class DraftSteps:
    """The decode steps of a draft model, one backend for each. Every branch of a tree is a request."""

    needs_cpu_seq_lens = False

    def __init__(self, backends: list[Layers], branches: int) -> None:
        self.attn_backends = backends
        self._branches = branches

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._begin(forward_batch, forward_batch.seq_lens_cpu)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._begin(forward_batch, None)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """A graph reads the runner's own buffers."""

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph makes all that it needs."""

    def _begin(self, batch: Any, host_lens: Tensor | None) -> None:
        first, steps = self.attn_backends[0], len(self.attn_backends) + 1  # the last step runs no model
        page, lens = first.page_size, batch.seq_lens
        table = first._first_slots(host_lens, self._branches * (steps + 2 * page))[batch.req_pool_indices]
        if self._branches > 1:
            # After a request's full pages come each branch's own, which begin with a copy of the partial one.
            columns = torch.arange(table.shape[1], device=lens.device)
            own_pages = (lens % page + steps + page - 1) // page
            skips = own_pages[:, None] * torch.arange(self._branches, device=lens.device)
            columns = columns + skips[:, :, None] * (columns >= (lens // page)[:, None, None])
            table = table.gather(1, columns.clamp_(max=table.shape[1] - 1).flatten(1))
            table, lens = table.view(-1, columns.shape[2]), lens.repeat_interleave(self._branches)
        if page > 1:
            table //= page
        starts = _even_starts(lens, 1)
        step_lens = torch.arange(1, steps, dtype=torch.int32, device=lens.device)[:, None] + lens.int()
        for backend, own_lens in zip(self.attn_backends, step_lens, strict=True):
            backend.forward_metadata = Step(table, own_lens, starts, 1, backend._plans["draft"])
