"""select_blocks and select_tokens: by their definition, in slices, in graphs, and beside transformers."""

import pytest
import torch

import latens
from support.cases import Backend, int32
from support.indexers import IndexCase, expected_topk, index
from support.runtime import captured, scratch_of

CPU = Backend("cpu", "cpu")


def expected_blocks(case, k, block_size=128, groups=None, keep_first=0, keep_last=1):
    """From scores that have been held to float64, so that no near tie can blur the comparison."""
    scores = case.check_blocks(block_size).unflatten(1, (groups or case.shape.heads, -1)).amax(2)
    return expected_topk(scores, k, -(-case.visible() // block_size), keep_first, keep_last)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (index(), {"k": 4}),
        (index("nvfp4"), {"k": 5, "block_size": 16, "keep_first": 1, "keep_last": 2}),
        (index("fp8_block"), {"k": 3, "block_size": 32, "groups": 1, "keep_last": 0}),
        (index("mxfp4"), {"k": 3, "block_size": 64, "groups": 2}),
        (index("bf16", 12, 2, v_dim=128), {"k": 6, "block_size": 64, "groups": 2}),
    ],
    ids=str,
)
def test_select_blocks(backend, shape, options):
    case = IndexCase(backend, shape, [1500, 0, 140, 3], [2, 1, 80, 5])
    assert torch.equal(case.call("select_blocks", **options), expected_blocks(case, **options))


@pytest.mark.parametrize("k", [1, 64, 2048, 8192])
@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_select_tokens(backend, format, k):
    case = IndexCase(backend, index(format, 16), [2500, 0, 90, 3], [2, 1, 40, 5])
    assert torch.equal(case.call("select_tokens", k=k), expected_topk(case.check_tokens(), k))


def test_sixteen_blocks_cover_2048_tokens(backend):
    case = IndexCase(backend, index(), [2048])
    assert case.call("select_blocks", k=16).tolist() == [[list(range(16))] * 4]


@pytest.mark.parametrize("query_lens", [70, [3, 0, 207]], ids=["uniform", "ragged"])
def test_slices_of_queries_give_the_same_selection(backend, query_lens):
    """A wide page table makes each token's scores so large that a call takes several slices."""
    case = IndexCase(backend, index(heads=16, page=64), [300, 50, 260], query_lens)
    calls = [("select_blocks", {"k": 3, "block_size": 16, "groups": 4}), ("select_tokens", {"k": 9})]
    whole = [case.call(name, **options) for name, options in calls]
    case.widen(2**18 if case.device == "cpu" else 2**21)
    for (name, options), expected in zip(calls, whole, strict=True):
        assert torch.equal(case.call(name, **options), expected)


@pytest.mark.parametrize("tokens", [False, True], ids=["blocks", "tokens"])
def test_scratch_is_bounded_at_a_million_tokens(device, tokens):
    """Whole, the scores would take 8 GB or more."""
    queries = 2048 if tokens else 65_536
    cache = latens.KVCache(1, 256, 1, 16, v_dim=0, device=device)
    q = torch.ones(1, 4, 16, dtype=torch.bfloat16, device=device).expand(queries, 4, 16)
    batch = cache, torch.zeros(1, 4096, dtype=torch.int32, device=device), int32([100], device)
    if tokens:
        scratch = scratch_of(device, lambda: latens.select_tokens(q, q[..., 0].contiguous(), *batch, k=2048))
    else:
        scratch = scratch_of(device, lambda: latens.select_blocks(q, *batch, k=16))
    assert 2**20 < scratch < 1.5e9


@pytest.mark.parametrize("name", ["select_blocks", "select_tokens", "block_scores"])
def test_replay_after_lengths_and_pages_change(gpu_backend, name):
    case = IndexCase(gpu_backend, index(), [100_000] + [0] * 7)
    options = {"k": 16} if "select" in name else {}
    expected, table, lens = case.call(name, **options), case.table, case.lens
    case.table, case.lens = torch.full_like(table, int(table[0, 0])), torch.ones_like(lens)
    graph, result = captured(lambda: case.call(name, **options))
    graph.replay()
    case.table.copy_(table)
    case.lens.copy_(lens)
    for _ in range(2):
        graph.replay()
    assert torch.equal(result, expected)


ONE_LAYER = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "initializer_range": 0.2}
ONE_LAYER |= {"num_attention_heads": 4, "num_key_value_heads": 4, "bos_token_id": 0, "eos_token_id": 1}


def run_indexer(module, monkeypatch, model, length):
    """Returns its result, and the queries and keys that leave its rotation. The whole model runs, because
    the indexer's own arguments change between releases."""
    indexer, rotate, seen, results = model.layers[0].self_attn.indexer, module.apply_rotary_pos_emb, [], []

    def recording(q, k, *args, **options):
        # Rounded to BF16, so that both sides multiply the same numbers.
        seen.extend(part.bfloat16().float() for part in rotate(q, k, *args, **options))
        return seen[-2:]

    indexer.register_forward_pre_hook(
        lambda *_: monkeypatch.setattr(module, "apply_rotary_pos_emb", recording)
    )
    indexer.register_forward_hook(lambda *call: results.append(call[2]))
    with torch.no_grad():
        model(inputs_embeds=torch.randn(2, length, 64), use_cache=False)
    return results[0][0] if isinstance(results[0], tuple) else results[0], *seen[:2]


def paged(keys, device):
    """[B, S, dim] as a cache and its batch."""
    requests, length, dim = keys.shape
    cache = latens.KVCache(requests, length, 1, dim, v_dim=0, device=device)
    cache.append(keys.reshape(-1, 1, dim).to(device), None, torch.arange(requests * length, device=device))
    return cache, int32([[i] for i in range(requests)], device), int32([length] * requests, device)


def ascending(indices):
    ordered = indices.masked_fill(indices < 0, 2**30).sort().values
    return ordered.masked_fill(ordered == 2**30, -1).int()


@pytest.mark.parametrize("local_blocks", [1, 2])
def test_blocks_agree_with_minimax_m3(device, local_blocks, monkeypatch):
    module = pytest.importorskip("transformers.models.minimax_m3_vl.modeling_minimax_m3_vl")
    torch.manual_seed(0)
    sizes = {"index_n_heads": 4, "index_head_dim": 128, "index_block_size": 16, "index_topk_blocks": 5}
    layers = {
        "layer_types": ["minimax_m3_sparse"],
        "mlp_layer_types": ["dense"],
        "dense_intermediate_size": 64,
    }
    config = module.MiniMaxM3VLTextConfig(index_local_blocks=local_blocks, **ONE_LAYER, **layers, **sizes)
    theirs, q, k = run_indexer(module, monkeypatch, module.MiniMaxM3VLTextModel(config), 300)
    q = q.transpose(1, 2).flatten(0, 1).to(device, torch.bfloat16)
    ours = latens.select_blocks(q, *paged(k[:, 0], device), k=5, block_size=16, keep_last=local_blocks)
    assert torch.equal(ours.cpu(), ascending(theirs.transpose(1, 2).flatten(0, 1)))


def test_tokens_agree_with_deepseek_v32(device, monkeypatch):
    module = pytest.importorskip("transformers.models.deepseek_v32.modeling_deepseek_v32")
    torch.manual_seed(0)
    sizes = {"index_n_heads": 32, "index_head_dim": 128, "qk_rope_head_dim": 64, "index_topk": 24}
    config = module.DeepseekV32Config(q_lora_rank=48, intermediate_size=64, **ONE_LAYER, **sizes)
    model, outputs = module.DeepseekV32Model(config), {}
    indexer = model.layers[0].self_attn.indexer
    for layer in (indexer.wq_b, indexer.k_norm, indexer.weights_proj):
        layer.register_forward_hook(lambda layer, _, out: outputs.setdefault(layer, out.bfloat16().float()))
    theirs, q, k = run_indexer(module, monkeypatch, model, 200)
    q = torch.cat([q, outputs[indexer.wq_b].unflatten(-1, (32, 128))[..., 64:]], -1).flatten(0, 1)
    k = torch.cat([k[:, :, 0], outputs[indexer.k_norm][..., 64:]], -1)
    weights = outputs[indexer.weights_proj].flatten(0, 1) * (32 * 128) ** -0.5
    ours = latens.select_tokens(q.to(device, torch.bfloat16), weights.to(device), *paged(k, device), k=24)
    # Where fewer than k keys are visible, theirs may name later ones, which its attention then masks.
    theirs = theirs.masked_fill(theirs > torch.arange(200)[:, None], -1)
    assert torch.equal(ours.cpu(), ascending(theirs.flatten(0, 1)))


def arguments_for(name):
    case = IndexCase(CPU, index(), [40, 20], 2)
    arguments = {"index_q": case.q, "index_cache": case.cache, "page_table": case.table, "kv_lens": case.lens}
    return (
        arguments
        | ({"weights": case.weights} if "token" in name else {})
        | ({"k": 4} if "select" in name else {})
    )


def assert_refused(name, change, error, message):
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        getattr(latens, name)(**arguments_for(name) | change)


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("name", ["block_scores", "token_scores", "select_blocks", "select_tokens"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"index_q": None}, TypeError, "index_q must be a torch.Tensor, got NoneType"),
        ({"index_q": bf16(4, 4, 128).half()}, TypeError, "index_q must be bfloat16 or float32, got float16"),
        ({"index_q": bf16(4, 4, 64)}, ValueError, r"index_q must have shape \[T, H, 128\], got \[4, 4, 64\]"),
        ({"index_q": bf16(4, 0, 128)}, ValueError, "H of index_q must be from 1 to 1024, got 0"),
        ({"index_q": bf16(3, 4, 128)}, ValueError, "multiple of the 2 requests as its tokens, got 3"),
        ({"index_cache": None}, TypeError, "index_cache must be a KVCache, got NoneType"),
        ({"index_cache": latens.MLACache(1, 16)}, TypeError, "index_cache must be a KVCache, got .*MLACache"),
        ({"index_cache": latens.KVCache(9, 16, 3, 128)}, ValueError, "multiple of index_cache's 3 kv_heads"),
        ({"page_table": torch.full((2, 3), 99).int()}, ValueError, r"page_table\[0, 0\] must be from 0 to 6"),
        ({"kv_lens": int32([65, 1], "cpu")}, ValueError, r"kv_lens\[0\] must be from 0 to 64"),
        (
            {"query_starts": int32([0, 3, 2], "cpu")},
            ValueError,
            r"query_starts\[2\] must be from 3 to 4, got 2",
        ),
        ({"backend": "portable"}, ValueError, "backend must be auto or cpu on cpu, got portable"),
    ],
)
def test_bad_input_to_any(name, change, error, message):
    assert_refused(name, change, error, message)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("block_scores", {"block_size": 0}, ValueError, "block_size must be from 1 to 65536, got 0"),
        ("select_blocks", {"k": 8193}, ValueError, "k must be from 1 to 8192, got 8193"),
        ("select_tokens", {"k": None}, TypeError, "k must be an int, got NoneType"),
        (
            "select_blocks",
            {"groups": 3},
            ValueError,
            "groups must be a positive divisor of .* 4 heads, got 3",
        ),
        ("select_blocks", {"groups": 0}, ValueError, "groups must be a positive divisor"),
        ("select_blocks", {"keep_first": 4}, ValueError, r"must be at most k = 4, got 4 \+ 1"),
        (
            "token_scores",
            {"weights": bf16(4, 3)},
            ValueError,
            r"weights must have shape \[4, 4\], got \[4, 3\]",
        ),
        (
            "token_scores",
            {"index_cache": latens.KVCache(9, 16, 2, 128)},
            ValueError,
            "1 as its kv_heads, got 2",
        ),
    ],
)
def test_bad_options(name, change, error, message):
    assert_refused(name, change, error, message)


def test_a_gpu_refuses_what_it_has_no_kernel_for(gpu):
    portable = Backend("portable", gpu)
    with pytest.raises(ValueError, match="block_size in multiples of 16"):
        IndexCase(portable, index(), [20]).call("block_scores", block_size=8)
    with pytest.raises(ValueError, match="sums up to 192"):
        IndexCase(portable, index(heads=193), [20]).call("token_scores")
