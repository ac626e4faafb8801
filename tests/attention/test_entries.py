"""DeepSeek-V4's caches: their bytes, and attention to a window and selected entries in one softmax."""

import math

import pytest
import torch

import latens
from latens.compat import flash_mla
from support import entries, reference
from support.cases import assert_same_bits, int32
from support.drop_ins import check

every_layout = pytest.mark.parametrize("layout", entries.LAYOUTS, ids=str)


def whole(cache):
    """As one request, whose positions are slots."""
    table = int32([list(range(cache.num_pages))], cache.device)
    return table, int32([cache.num_pages * cache.page_size], cache.device)


def queries(tokens, heads, device):
    return torch.randn(tokens, heads, 512, generator=torch.Generator().manual_seed(1)).to(
        device, torch.bfloat16
    )


@pytest.fixture
def general(backend):
    if backend.name == "sm100":
        pytest.skip("sm100 takes no entries")
    return backend


@every_layout
@pytest.mark.parametrize("page", [1, 2, 64])
def test_append_writes_the_records_and_read_decodes_them(device, layout, page):
    cache, held = entries.filled(layout, 3, page, device)
    rows, scales = entries.rows_and_scales(cache.data.cpu(), layout[1])
    expected_rows, expected_scales = entries.encode(entries.entries(3 * page, device), layout[0])
    assert torch.equal(rows, expected_rows)
    assert torch.equal(scales[:, : expected_scales.shape[1]], expected_scales)
    values, nothing = cache.read(torch.arange(3 * page, device=device))
    assert torch.equal(values.double(), held)
    assert nothing.shape == (3 * page, 0)


@pytest.mark.parametrize("size", [584, 528, 288])
def test_zeros_nan_and_large_values(device, size):
    cache, slots = latens.EntryCache(1, 4, record_bytes=size, device=device), torch.arange(3, device=device)
    x = torch.zeros(3, 512, device=device)
    x[1, 3], x[2, 70] = math.nan, 1536 if size == 288 else 2.0**100
    cache.append(x, None, slots)
    held = cache.read(slots)[0]
    assert torch.equal(held[::2], x[::2])
    assert held[1, 3].isnan()
    assert not held[1, 64:].any()


@every_layout
def test_copied_pages_hold_the_same(device, layout):
    cache, held = entries.filled(layout, 3, 4, device)
    cache.copy_pages(int32([2], device), int32([0], device))
    assert torch.equal(entries.decode(cache.data, layout[1]), torch.cat([held[8:], held[4:]]))


@every_layout
@pytest.mark.parametrize(("heads", "tokens"), [(1, 1), (16, 2), (64, 3)])
def test_a_window_of_entries(general, layout, heads, tokens):
    cache, held = entries.filled(layout, 20, 16, general.device)
    q, sinks = queries(tokens, heads, general.device), torch.linspace(-1, 5, heads, device=general.device)
    options = {"window": 128, "sinks": sinks}
    results = latens.attention(q, cache, *whole(cache), scale=entries.SCALE, backend=general.name, **options)
    reference.Expected(q, held[:, None], held[:, None], [320], [tokens], entries.SCALE, **options).check(
        *results
    )


@pytest.mark.parametrize(("near", "far", "page"), [(0, 0, 2), (1, 1, 32), (1, 3, 64), (2, 4, 16)])
@pytest.mark.parametrize("splits", [None, 3])
def test_two_caches_and_sinks_in_one_softmax(general, near, far, page, splits):
    device = general.device
    window, recent = entries.filled(entries.LAYOUTS[near], 4, 64, device)
    compressed, older = entries.filled(entries.LAYOUTS[far], 768 // page, page, device, 2)
    q, sinks = queries(5, 16, device), torch.linspace(-1, 5, 16, device=device)
    chosen = entries.selection(5, 128, 256, device), entries.selection(5, 512, 768, device)
    extra = [latens.Extra(compressed, *whole(compressed), causal=False, tokens=chosen[1])]
    planned = {
        "causal": False,
        "tokens": chosen[0],
        "extra": extra,
        "splits": splits,
        "backend": general.name,
    }
    results = latens.attention(q, window, *whole(window), scale=entries.SCALE, sinks=sinks, **planned)
    expected = entries.expected(q, [(recent, chosen[0]), (older, chosen[1])], sinks)
    expected.check(*results)
    plan = latens.plan(q, window, *whole(window), **planned)
    call = {"sinks": sinks, "tokens": chosen[0], "extra": [compressed], "extra_tokens": [chosen[1]]}
    expected.check(*plan(q, window, scale=entries.SCALE, **call))


@every_layout
@pytest.mark.parametrize(("heads", "page"), [(3, 64), (32, 2), (64, 64), (128, 16), (24, 6)])
def test_a_prompt_of_entries(general, layout, heads, page):
    """With the slots after the last entry full of NaN."""
    cache, held = entries.filled(layout, -(-700 // page), page, general.device)
    cache.append(
        torch.full_like(held[650:], math.nan).float(), None, torch.arange(650, len(held)).to(held.device)
    )
    q, held = 4 * queries(5, heads, general.device), held[:650, None]
    expected = reference.Expected(q, held, held, [650], [5], entries.SCALE)
    batch = whole(cache)[0], int32([650], general.device)
    for splits in (None, 1):
        expected.check(
            *latens.attention(q, cache, *batch, scale=entries.SCALE, splits=splits, backend=general.name)
        )


@pytest.mark.parametrize("scales_after", ["entry", "page"])
@pytest.mark.parametrize("heads", [16, 64])
def test_fp8_products_on_the_compressed_cache(general, scales_after, heads):
    device = general.device
    window, recent = entries.filled((528, "entry"), 2, 64, device)
    compressed, older = entries.filled((288, scales_after), 48, 16, device, 2)
    q, chosen = queries(5, heads, device), [entries.selection(5, *k, device) for k in [(64, 128), (512, 768)]]
    extra = [latens.Extra(compressed, *whole(compressed), causal=False, tokens=chosen[1], fp8_products=True)]
    planned = {"causal": False, "tokens": chosen[0], "extra": extra, "backend": general.name}
    rounds = any("q8" in name for name in latens.plan(q, window, *whole(window), **planned).kernels)
    assert rounds == (general.name == "sm90")
    expected = entries.expected(q, [(recent, chosen[0]), (older, chosen[1])], eight_bits="qkvp" * rounds)
    expected.check(*latens.attention(q, window, *whole(window), scale=entries.SCALE, **planned))


def test_it_compiles(device):
    cache = latens.EntryCache(2, 16, record_bytes=288, device=device)
    batch, slots = whole(cache), torch.arange(32, device=device)

    def layer(q, x):
        cache.append(x, None, slots)
        return latens.attention(q, cache, *batch, scale=entries.SCALE)

    inputs = queries(1, 8, device), entries.entries(32, device)
    assert_same_bits(torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs), layer(*inputs))


@pytest.mark.parametrize(("near", "far"), [(0, None), (1, None), (3, None), (0, 0), (1, 1), (1, 3)])
@pytest.mark.parametrize("extras", [False, True])
def test_the_flash_mla_drop_in(device, near, far, extras):
    q, parts, arguments = queries(6, 64, device), [], []
    for layout, page, k in [(near, 64, 128), (far, 2, 64)][: 1 + (far is not None)]:
        cache, held = entries.filled(entries.LAYOUTS[layout], 256 // page, page, device, page)
        slots = entries.selection(6, k, 256, device, page)
        lengths = int32([k, 0, 17], device) if extras else None
        arguments.append((cache.data[:, :, None], slots.view(3, 2, k), lengths))
        kept = torch.arange(k, device=device) < (lengths.repeat_interleave(2)[:, None] if extras else k)
        parts.append((held, slots.where(kept, -1)))
    options = dict(zip(["k_cache", "indices", "topk_length"], arguments[0], strict=True))
    if far is not None:
        options |= zip(
            ["extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"], arguments[1], strict=True
        )
    expected, sink = entries.expected(q, parts), None
    if extras:
        sink = torch.linspace(-1, 5, 64, device=device)
        with_sink = entries.expected(q, parts, sink)
        expected.out, expected.yardstick = with_sink.out, with_sink.yardstick
    out, lse = flash_mla.flash_mla_with_kvcache(
        q.view(3, 2, 64, 512),
        block_table=None,
        cache_seqlens=None,
        head_dim_v=512,
        tile_scheduler_metadata=flash_mla.get_mla_metadata()[0],
        is_fp8_kvcache=True,
        attn_sink=sink,
        **options,
    )
    assert (out.dtype, lse.shape) == (q.dtype, (3, 64, 2))
    check(expected, out, lse.mT, math.inf)


def test_the_drop_in_takes_8_bit_queries_and_any_sinks(device):
    cache, _ = entries.filled((288, "entry"), 2, 64, device)
    q, sinks = queries(2, 8, device).to(torch.float8_e4m3fn), torch.arange(16.0, device=device)

    def decode(q, sink):
        indices = entries.selection(2, 64, 128, device)[None]
        arguments = q[None], cache.data[:, :, None], None, None, 512, flash_mla.get_mla_metadata()[0]
        options = {"is_fp8_kvcache": True, "indices": indices, "attn_sink": sink}
        return flash_mla.flash_mla_with_kvcache(*arguments, **options)[0].float()

    expected = decode(q.bfloat16(), sinks[::2].contiguous())
    for call in (
        (q, sinks[::2].contiguous()),
        (q.bfloat16(), sinks[::2]),
        (q.bfloat16(), sinks[::2].bfloat16()),
    ):
        assert (decode(*call) - expected).norm() < 0.06 * expected.norm()


def pages(size):
    return torch.zeros(2, 4, size, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("data", "scales_after", "message"),
    [
        (pages(352), "entry", "a record must have 584, 528 or 288 bytes, got 352"),
        (pages(528), None, "scales_after must be entry or page for records of 528"),
        (pages(288), None, "scales_after must be entry or page for records of 288"),
        (pages(584), "entry", "scales_after must be page for records of 584"),
        (pages(288), "token", "scales_after must be one of entry, page"),
        (pages(600)[..., :584], None, "data must have contiguous pages"),
    ],
)
def test_an_unknown_record_or_layout_is_refused(data, scales_after, message):
    with pytest.raises(ValueError, match=message):
        latens.EntryCache.wrap(data, scales_after=scales_after)


def test_bad_calls_are_refused():
    cache, q = latens.EntryCache.wrap(pages(584)), queries(1, 2, "cpu")
    with pytest.raises(ValueError, match="must hold entries from -1 to 7"):
        latens.attention(q, cache, *whole(cache), scale=1.0, tokens=int32([[8]], "cpu"))
    with pytest.raises(TypeError, match="q must be bfloat16"):
        latens.attention(q.half(), cache, *whole(cache), scale=1.0)
    with pytest.raises(ValueError, match="entries must have shape"):
        cache.append(torch.ones(1, 448), torch.ones(1, 64), torch.arange(1))
    with pytest.raises(ValueError, match="format must be one of"):
        latens.MLACache(1, 1, format="mxfp8")
    with pytest.raises(ValueError, match="584, 528 or 288"):
        latens.EntryCache(2**20, 64, record_bytes=2**20)
    assert not cache.data.any()
