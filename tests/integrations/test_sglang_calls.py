"""The SGLang plugin's layers against float64, on stand-ins for SGLang's batches. These need no engine."""

from types import SimpleNamespace

import pytest
import torch

import latens
from latens.integrations.sglang._layers import DraftSteps, Layers
from support import engines
from support.cases import fill, gqa, int32, mla
from support.drop_ins import case_on, check
from support.runtime import captured

KV_LENS, QUERY_LENS, DRAFTS = [700, 40, 150], [1, 3, 70], 5
SHAPES = [gqa(page=1), gqa("nvfp4"), mla(page=1), mla("fp8", page=16)]


def mode(name):
    return SimpleNamespace(
        name=name,
        is_extend=lambda: name in ("extend", "verify"),
        is_target_verify=lambda: name == "verify",
        is_draft_extend_v2=lambda: name == "draft_extend",
    )


def request_pool(rows, device):
    """Requests 3, 1 and 2 have these slots. The rest of a row holds slot 0."""
    table = torch.zeros(4, 1000, dtype=torch.int32, device=device)
    for request, slots in zip([3, 1, 2], rows, strict=False):
        table[request, : len(slots)] = slots.int()
    return SimpleNamespace(req_to_token=table), torch.tensor([3, 1, 2][: len(rows)], device=device)


class Engine:
    """One layer's step. Its cache starts as NaN, and the step stores every token."""

    def __init__(self, device, shape, name, query_lens, **drafts):
        case = self.case = case_on(device, shape, KV_LENS, query_lens)
        case.k, case.v = case.k.bfloat16(), case.v.bfloat16()
        case.cache.append(
            *((case.v[:, 0], case.k[:, 0, 512:]) if shape.mla else (case.k, case.v)), case.slots
        )
        cache = fill(shape.cache(case.cache.num_pages, device))
        requests, rows = request_pool(case.slots.split(KV_LENS), device)
        self.backend = Layers(
            requests, SimpleNamespace(page_size=shape.page, cache=lambda _: cache), **drafts
        )
        sizes = {"tp_q_head_num": shape.heads, "qk_head_dim": shape.key_dim, "v_head_dim": shape.value_dim}
        self.layer = SimpleNamespace(
            layer_id=0, scaling=case.scale, sliding_window_size=99, logit_cap=3.0, **sizes
        )
        lens = case.lens.long() - (DRAFTS if name == "verify" else 0)  # which does not count the drafts
        self.batch = SimpleNamespace(
            forward_mode=mode(name),
            batch_size=len(rows),
            req_pool_indices=rows,
            seq_lens=lens,
            seq_lens_cpu=lens.cpu().clone(),
            extend_seq_lens=int32(case.query_lens, device),
            extend_seq_lens_cpu=case.query_lens,
            out_cache_loc=case.slots,
            bidir_blocks=None,
            spec_info=SimpleNamespace(draft_token_num=DRAFTS),
        )

    def _attend(self):
        case = self.case
        out = self.backend.forward_extend(case.q.flatten(1), case.k, case.v, self.layer, self.batch)
        return out.view(*case.q.shape[:2], -1)

    def eager(self):
        self.backend.init_forward_metadata(self.batch)
        return self._attend()

    def graphed(self):
        """On a GPU, captured with lengths of 1 and replayed with the real ones."""

        def work():
            self.backend.init_forward_metadata_in_graph(self.batch)
            return self._attend()

        if self.case.device == "cpu":
            self.backend.init_forward_metadata_out_graph(self.batch)
            return work()
        self.batch.seq_lens.fill_(1)
        graph, out = captured(work)
        self.batch.seq_lens.copy_(self.batch.seq_lens_cpu)
        self.backend.init_forward_metadata_out_graph(self.batch)
        graph.replay()
        return out

    def check(self, out, **options):
        check(self.case.expected(window=100, softcap=3.0, **options), out)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_extend(device, shape):
    engine = Engine(device, shape, "extend", QUERY_LENS)
    engine.check(engine.eager())
    engine.batch.bidir_blocks = [(-1, -1), (-1, -1), (100, 150)]
    with pytest.raises(ValueError, match="bidir_prefix_len"):
        engine.eager()


@pytest.mark.parametrize("run", ["eager", "graphed"])
@pytest.mark.parametrize(("name", "count"), [("decode", 1), ("verify", DRAFTS), ("draft_extend", DRAFTS)])
@pytest.mark.parametrize("shape", SHAPES[1:3], ids=str)
def test_causal_steps(device, shape, name, count, run):
    engine = Engine(device, shape, name, count)
    engine.check(getattr(engine, run)())


@pytest.mark.parametrize("run", ["eager", "graphed"])
@pytest.mark.parametrize("source", ["in_place", "new_columns", "all_columns"])
def test_trees(device, source, run):
    trees = torch.zeros(200, dtype=torch.bool, device=device)
    engine = Engine(device, gqa("fp8"), "verify", DRAFTS, trees=trees, ngrams=source != "in_place")
    mask = engine.case.options("tree_mask")["tree_mask"]
    if source == "in_place":
        trees[: mask.numel()] = mask.flatten()
    else:
        olds = [n - DRAFTS if source == "all_columns" else 0 for n in KV_LENS]
        rows = [
            torch.cat([x.new_ones(DRAFTS, n), x], 1) for n, x in zip(olds, mask.split(DRAFTS), strict=True)
        ]
        engine.batch.spec_info.custom_mask = torch.cat([x.flatten() for x in rows])
    engine.check(getattr(engine, run)(), tree_mask=mask)


def test_a_plan_lasts_while_requests_grow(monkeypatch):
    engine, plans = Engine("cpu", gqa(), "decode", 1), engines.spy(monkeypatch, latens, "plan")
    for growth in -30, 30:
        engine.batch.seq_lens = engine.batch.seq_lens_cpu = engine.batch.seq_lens + growth
        out = engine.eager()
    engine.check(out)
    assert len(plans) == 1


@pytest.mark.parametrize(("page", "branches"), [(1, 1), (16, 1), (1, 3), (16, 3)])
def test_each_branch_of_a_draft_sees_its_own_tokens(page, branches):
    """A request's row holds its full pages, and then those of each branch in turn."""
    steps, olds = 4, [45, 32, 3]
    case = case_on("cpu", gqa(page=page), [old + steps for old in olds for _ in range(branches)])
    rows = []
    for request, old in enumerate(olds):
        first, pages = request * branches, -(-(old + steps) // page)
        for branch in range(first + 1, first + branches):
            case.share(branch, first, old // page)
        own = case.table[first : first + branches, old // page : pages]
        row = torch.cat([case.table[first, : old // page], own.flatten()])
        rows.append((row[:, None] * page + torch.arange(page)).flatten())
    requests, indices = request_pool(rows, "cpu")
    draft = DraftSteps(
        [Layers(requests, SimpleNamespace(page_size=page)) for _ in range(steps - 1)], branches
    )
    lens = torch.tensor(olds)
    draft.init_forward_metadata(SimpleNamespace(req_pool_indices=indices, seq_lens=lens, seq_lens_cpu=lens))
    for step, backend in enumerate(draft.attn_backends):
        table, kv_lens, _ = backend.forward_metadata.batch
        assert torch.equal(kv_lens, case.lens - steps + step + 1)
        for found, expected, length in zip(table, case.table, kv_lens.tolist(), strict=True):
            assert torch.equal(found[: -(-length // page)], expected[: -(-length // page)])
