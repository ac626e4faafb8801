"""The SGLang plugin's layers against float64, on SGLang's tensor layouts. These need no engine."""

from types import SimpleNamespace

import pytest
import torch

import engines
from cases import gqa, int32, mla
from drop_ins import case_on, check
from latens.integrations.sglang._layers import Layers
from test_graphs import captured

KV_LENS, QUERY_LENS = [700, 40, 150], [1, 3, 70]
BYTES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


def made(kind, **attributes):
    instance = kind()
    vars(instance).update(attributes)
    return instance


def engine_case(device, shape, query_lens=QUERY_LENS, **options):
    """Engines hand over 16-bit keys, and their caches are written with the default method."""
    case = case_on(device, shape, KV_LENS, query_lens, **options)
    case.k, case.v = case.k.bfloat16(), case.v.bfloat16()
    case.parts = (case.v[:, 0], case.k[:, 0, 512:]) if shape.mla else (case.k, case.v)
    case.cache.append(*case.parts, case.slots)
    return case


def replayed(case, lens, work):
    """On a GPU, as an engine does it: captured with lengths of 1, and replayed with the real ones."""
    if case.device == "cpu":
        return work()
    lens.fill_(1)
    graph, result = captured(work)
    lens.copy_(case.lens)
    graph.replay()
    return result


def sglang_buffer(size, page, heads, width, dtype, device="cpu"):
    """A layer's K or V, or its MLA records. The first page is for padding to write to."""
    return engines.nans((size + page, heads, width), dtype, device)


@pytest.mark.parametrize("mode", ["extend", "decode"])
@pytest.mark.parametrize("shape", [gqa(page=1), gqa("fp8"), mla(page=1), mla("fp8")], ids=str)
def test_sglang(device, shape, mode):
    case = engine_case(device, shape, QUERY_LENS if mode == "extend" else 1)
    sizes = (case.cache.num_pages - 1) * shape.page, shape.page, shape.kv_heads, shape.key_dim
    keys, values = (sglang_buffer(*sizes, BYTES[shape.format], device) for _ in "kv")
    pool = SimpleNamespace(
        get_key_buffer=lambda _: keys,
        get_value_buffer=lambda _: values,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
    )
    requests, table = (
        torch.tensor([3, 1, 2], device=device),
        torch.zeros(4, 1000, dtype=torch.int32, device=device),
    )
    for request, slots in zip(requests, case.slots.split(KV_LENS), strict=True):
        table[request, : len(slots)] = slots.int()
    pools = {"token_to_kv_pool": pool, "req_to_token_pool": SimpleNamespace(req_to_token=table)}
    backend = made(Layers, page_size=shape.page, use_mla=shape.mla, **pools)
    layer = SimpleNamespace(
        layer_id=0, tp_q_head_num=shape.heads, qk_head_dim=shape.key_dim, v_head_dim=shape.value_dim
    )
    vars(layer).update(
        scaling=case.scale, sliding_window_size=99, logit_cap=3.0, k_scale_float=None, v_scale_float=None
    )
    batch = SimpleNamespace(
        req_pool_indices=requests, seq_lens=case.lens.long(), seq_lens_cpu=case.lens.cpu()
    )
    vars(batch).update(
        extend_seq_lens=int32(QUERY_LENS, device), extend_seq_lens_cpu=QUERY_LENS, out_cache_loc=case.slots
    )
    batch.bidir_blocks = None
    batch.forward_mode = SimpleNamespace(is_extend=lambda: mode == "extend")

    def work():
        (backend.init_forward_metadata if mode == "extend" else backend.init_forward_metadata_in_graph)(batch)
        return getattr(backend, f"forward_{mode}")(case.q.flatten(1), case.k, case.v, layer, batch)

    out = work() if mode == "extend" else replayed(case, batch.seq_lens, work)
    check(case.expected(window=100, softcap=3.0), out.view(len(case.q), shape.heads, -1))
    if mode == "extend":
        batch.bidir_blocks = [(-1, -1), (-1, -1), (100, 150)]
        with pytest.raises(ValueError, match="bidir_prefix_len"):
            work()
