"""`fp8_products=True`: Hopper's kernels multiply in E4M3, and apply a transform themselves."""

import math
from functools import partial

import pytest
import torch

import latens
from support import prefix_cases
from support.cases import BF16, FP16, Case, assert_same_bits, gqa, int32, join_records, mla
from support.reference import Expected
from support.refusals import refused
from support.runtime import captured
from support.sparse_cases import draw
from support.transforms import TransformedCase

E4M3 = torch.float8_e4m3fn
FORMATS = ["nvfp4", "fp8"]
# One for each kernel, and rows that fill several tiles or part of one.
SHAPES = [mla(format, heads) for format in FORMATS for heads in (16, 20, 64, 160)]
SHAPES += [
    gqa(format, 2 * group, 2, dim)
    for format in FORMATS
    for dim, group in [(64, 3), (64, 32), (64, 64), (128, 8), (128, 12), (128, 64), (256, 4), (256, 32)]
]
SHAPES += [mla("nvfp4", heads, rope=0) for heads in (16, 64, 100)]
SHAPES += [mla("nvfp4", heads, latent=256) for heads in (32, 40)]
SHAPES += [gqa("nvfp4", 16, 2, 512), gqa("nvfp4", 3, 1, 512, page=5)]
PROMPT_SHAPES = [gqa(format, 6, 2, dim) for format in FORMATS for dim in (64, 128, 256)]
some_shapes = pytest.mark.parametrize(
    "shape", [gqa("nvfp4", page=5), gqa("fp8", dtype=FP16), mla("nvfp4", 4), mla("fp8", 8, page=16)], ids=str
)
two_shapes = pytest.mark.parametrize("shape", [gqa("nvfp4"), mla("nvfp4")], ids=str)
both_kinds = pytest.mark.parametrize("kind", [Case, TransformedCase])


def check(case, splits=(None,), **options):
    rounds = case.rounds_to_fp8(fp8_products=True)
    assert rounds == (case.backend.name == "sm90")
    scoring = {name: options[name] for name in Expected.OPTIONS if name in options}
    expected = case.expected(**scoring, eight_bits="qkvp" * rounds)
    return case.check(splits=splits, expected=expected, fp8_products=True, **options)


@both_kinds
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_kernel(gpu_backend, shape, kind):
    if gpu_backend.tuned and not shape.is_tuned_on(gpu_backend):
        pytest.skip(f"{gpu_backend.name} has no kernel for the shape")
    case = kind(gpu_backend, shape, [1, 2, 700, 0, 65, 128, 1500], scales=(0.3, 1.0 if shape.mla else 2.0))
    check(case, splits=(None, 1, 3))
    if gpu_backend.name == "sm90":
        assert case.plan(fp8_products=True).kernels[1:] == ["merge_splits"]


@pytest.mark.parametrize(("dim", "group"), [(64, 3), (128, 8), (128, 12), (256, 4)])
@pytest.mark.parametrize(("page", "by_head"), [(16, True), (16, False), (128, True), (5, True)])
def test_records_as_vllm_keeps_them(gpu_backend, dim, group, page, by_head):
    shape = gqa("nvfp4", 2 * group, 2, dim, page=page)
    case = TransformedCase(gpu_backend, shape, [1, 2, 700, 0, 65, 128, 1500], scales=(0.3, 2.0))
    join_records(case.cache, by_head)
    if gpu_backend.name == "sm90":
        assert ("joined" in case.plan(fp8_products=True).kernels[0]) == by_head
    check(case, splits=(None, 3))
    check(case, **case.options("window", "sinks"))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("heads", [16, 64])
def test_latents_with_gaps_between_them(gpu_backend, format, heads):
    case = TransformedCase(gpu_backend, mla(format, heads, page=16), [1, 700, 65, 1500])
    packed = case.run(fp8_products=True)
    records = case.cache.data.view(torch.uint8)
    wide = torch.nn.functional.pad(records, (0, 48), value=0xFF)
    case.cache.data = wide[..., : records.shape[2]].view(case.cache.data.dtype)
    assert_same_bits(case.run(fp8_products=True), packed)


@both_kinds
@pytest.mark.parametrize("shape", PROMPT_SHAPES, ids=str)
@pytest.mark.parametrize("names", ["", "window sinks", "tree_mask window"])
def test_prompts_among_decodes(gpu_backend, shape, kind, names):
    new = [1, 60, 50, 1, 64, 3] if "tree" in names else [1, 300, 50, 1, 129, 3]
    case = kind(gpu_backend, shape, [1, 300, 700, 0, 135, 1500], new, scales=(0.3, 2.0))
    check(case, splits=(None, 3), **case.options(*names.split()))
    if gpu_backend.name == "sm90":
        assert case.plan(fp8_products=True, max_query_len=max(new)).kernels[0].startswith("sm90_prefill_q8")


@both_kinds
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fp8_products", [False, True])
def test_a_large_mixed_batch_has_a_kernel_for_its_decodes(gpu_backend, format, kind, fp8_products):
    case = kind(gpu_backend, gqa(format, 32, 8), [3000, 300, 700, 0, 135, 1500, 9], [1, 300, 2, 1, 3, 0, 1])
    case.q = torch.cat([case.q, case.q[:2]])  # padding
    plan, results = case.plan(fp8_products=fp8_products), case.outputs()
    plan(case.q, case.cache, scale=case.scale, **results, **(options := case.options("sinks")))
    if gpu_backend.name == "sm90":
        assert [name.split("_")[1] for name in plan.kernels if "sm90" in name] == ["prefill", "decode"]
    case.q = case.q[:-2]
    expected = case.expected(**options, eight_bits="qkvp" * (fp8_products and gpu_backend.name == "sm90"))
    expected.check(*(result[:-2] for result in results.values()))
    assert not results["out"][-2:].any()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("names", ["", "sinks"])
@pytest.mark.parametrize("new", [1, 200])
def test_padding_may_hold_anything(gpu_backend, format, names, new):
    case = TransformedCase(gpu_backend, gqa(format), [300, 9], [new, 1])
    options = {"scale": case.scale, "backend": gpu_backend.name, **case.options(*names.split())}

    def run(value):
        q = torch.cat([case.q, torch.full_like(case.q[:1], value).expand(3, -1, -1)])
        return latens.attention(q, case.cache, *case.batch, fp8_products=True, **options)

    clean = run(0)
    assert not clean[0][-3:].any()
    for value in math.nan, math.inf, 1e30:
        assert_same_bits(run(value), clean)


def test_wrong_query_starts_fit_both_lists_of_a_mixed_batch(gpu_backend):
    """Starts that fall and rise again ask for more tiles of rows than the prompts' list has room for."""
    case = Case(gpu_backend, gqa("nvfp4", 32, 8), [300] + [3] * 255, [137] + [1] * 255)
    plan = case.plan(share_prefixes=False)
    first = plan(case.q, case.cache, scale=case.scale)
    plan.update(case.table, case.lens, int32([0, len(case.q)] * 128 + [0], case.q.device))
    plan(case.q, case.cache, scale=case.scale)
    plan.update(*case.batch)
    assert_same_bits(plan(case.q, case.cache, scale=case.scale), first)


@pytest.mark.parametrize("format", FORMATS)
def test_a_prompt_with_a_softcap_and_a_negative_scale(gpu_backend, format):
    case = TransformedCase(gpu_backend, gqa(format), [90, 200], 80, mean=False)
    case.scale *= -1
    check(case, splits=(None, 2), **case.options("softcap", "sinks"))


@both_kinds
@some_shapes
@pytest.mark.parametrize("names", ["", "window", "sinks", "tree_mask", "window sinks tree_mask"])
def test_masks_and_sinks(gpu_backend, shape, kind, names):
    case = kind(gpu_backend, shape, [1, 9, 40, 300, 0, 3, 64], [1, 9, 8, 3, 1, 4, 0])
    check(case, splits=(None, 2), **case.options(*names.split()))


@two_shapes
def test_a_softcap_and_a_negative_scale(backend, shape):
    case = TransformedCase(backend, shape, [1, 200, 9], 2, mean=False)
    case.scale *= -1
    check(case, splits=(None, 2), **case.options("softcap", "sinks"))


@two_shapes
def test_a_tuned_plan_refuses_a_softcap_on_centred_keys(gpu_backend, shape):
    case = TransformedCase(gpu_backend, shape, [1, 200])
    call = partial(case.plan(fp8_products=True), case.q, case.cache, scale=case.scale, softcap=2.5)
    if not gpu_backend.tuned:
        return case.expected(softcap=2.5).check(*call())
    with refused("softcap", "portable"):
        call()


@two_shapes
def test_keys_that_left_the_window_may_hold_anything(gpu_backend, shape):
    case = TransformedCase(gpu_backend, shape, [90, 400, 20], 2)
    expected = case.expected(window=37, eight_bits="qkvp")
    case.evict(37)
    case.check(expected=expected, window=37, fp8_products=True)


@two_shapes
def test_shards(gpu_backend, shape):
    case = TransformedCase(gpu_backend, shape, [1, 4, 400], [1, 4, 2], shard=(1, 2, 3))
    check(case, **case.options("sinks"))


@two_shapes
@pytest.mark.parametrize("block_size", [None, 16])
def test_selections(gpu_backend, shape, block_size):
    case = TransformedCase(gpu_backend, shape, [3, 900, 90], [3, 1, 2], refined=False)
    check(case, **draw(case, 20 if block_size else 200, block_size), **case.options("sinks"))


@both_kinds
@pytest.mark.parametrize("shape", [gqa("nvfp4", 8, 4), mla("nvfp4", 8)], ids=str)
def test_shared_prefixes(gpu_backend, shape, kind, monkeypatch):
    monkeypatch.setattr(prefix_cases, "Case", kind if kind is Case else partial(kind, bias=0.2))
    case = prefix_cases.sharing(gpu_backend, shape)
    case.q /= 3  # or a few keys would hold all the weight, and their errors be a matter of luck
    assert any(name.endswith("on_shared_prefixes") for name in case.plan(fp8_products=True).kernels)
    check(case)


@some_shapes
def test_a_first_token_is_not_rounded_to_eight_bits(gpu_backend, shape):
    case = TransformedCase(gpu_backend, shape, [1] * 5)
    expected, (out, lse) = case.expected(), case.run(fp8_products=True, out_dtype=torch.float32)
    centre = case.cache.transform.mean[0, : shape.value_dim] if shape.mla else 0
    assert (out - expected.out).norm() < 2e-3 * (expected.out - centre).norm()
    assert (lse - expected.lse).abs().max() < 0.03


@pytest.mark.parametrize("shape", [gqa("nvfp4"), gqa("fp8", 64), mla("fp8")], ids=str)
def test_few_rows_keep_their_queries_precision(gpu_backend, shape):
    """Where E4M3 holds the key, its lse shows the query's rounding alone. One term would give 0.08."""
    case = Case(gpu_backend, shape, [1] * 50)
    case.k[:] = 3 * case.k.sign()
    case.write()
    assert (case.run(fp8_products=True)[1] - case.expected().lse).square().mean().sqrt() < 3 * 0.004


@two_shapes
@pytest.mark.parametrize("size", [2.0**-20, 2.0**20])
def test_queries_need_no_scale(gpu_backend, shape, size):
    case = Case(gpu_backend, shape, [300, 20])
    case.q[0] *= size
    case.scale /= max(size, 1)
    check(case)


@two_shapes
def test_the_largest_block_scales(gpu_backend, shape):
    check(Case(gpu_backend, shape, [300, 20], scales=(4 / (6 * 448),) * 2))


@two_shapes
@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_queries_and_outputs_at_odd_addresses(gpu_backend, shape, dtype):
    def moved(x):
        return x.new_empty((*x.shape[:2], x.shape[2] + 1))[..., 1:].copy_(x)

    case = TransformedCase(gpu_backend, shape, [200, 30])
    case.q = case.q.to(dtype)
    first = case.run(fp8_products=True)
    case.q = moved(case.q)
    assert_same_bits(case.run(fp8_products=True, out=moved(torch.zeros_like(first[0]))), first)


@pytest.mark.parametrize("shape", [gqa("nvfp4", 4, 1, 64), mla("nvfp4", 8), mla("fp8", 64)], ids=str)
@pytest.mark.parametrize("share", [0.5, 0.9])
def test_no_bias_at_a_million_keys(gpu_backend, shape, share):
    """Values have a mean of 1, but for the first token's, which holds `share` of the weight."""
    keys = 2**20
    case = Case(gpu_backend, shape, [keys])
    case.v += 1
    case.q[..., : shape.value_dim * shape.mla] = 0
    case.k[0], case.v[0], case.k[..., -16:] = 0, 0, 0
    case.k[0, :, -16:], case.q[..., -16:] = 6, 4
    case.scale = math.log(keys * share / (1 - share)) / (16 * 6 * 4)
    case.write()
    k, v = case.held()
    probabilities = (case.q[0].double() @ k[:, 0].double().T * case.scale).softmax(1)
    assert (probabilities[:, 0] - share).abs().max() < 0.2
    for splits in None, 1:
        out = case.run(fp8_products=True, splits=splits, out_dtype=torch.float32)[0][0]
        assert (out.mean(1) / (probabilities @ v[:, 0].double()).mean(1) - 1).abs().max() < 0.01


@two_shapes
def test_a_nan_stays_in_its_rows(gpu_backend, shape):
    case = Case(gpu_backend, shape, [200, 200, 200])
    case.q[0, 1, 5] = case.v[250, :, 7] = math.nan
    case.write()
    spoilt = case.run(fp8_products=True)[0].isnan().any(2)
    assert spoilt.sum(1).tolist() == [1, shape.heads, 0]


@two_shapes
def test_a_graph_follows_new_lengths_and_padding(gpu_backend, shape):
    case = TransformedCase(gpu_backend, shape, [200, 1, 70], [1, 1, 1])
    plan, results, lens = case.plan(fp8_products=True), case.outputs(), int32([0, 0, 1], case.device)
    starts = case.starts.clone()

    def step():
        plan.update(case.table, lens, starts)
        plan(case.q, case.cache, scale=case.scale, **results)

    graph, _ = captured(step)
    lens.copy_(case.lens)
    graph.replay()
    case.expected(eight_bits="qkvp").check(*results.values())
    starts[-1] -= 1
    graph.replay()
    assert not results["out"][2].any()
    assert (results["lse"][2] == -math.inf).all()


@two_shapes
def test_invariant_rows_do_not_depend_on_the_batch(gpu_backend, shape):
    case = TransformedCase(gpu_backend, shape, [1500, 40, 1])
    together = case.run(invariant=True, fp8_products=True)
    case.q, case.table, case.lens = case.q[:1], case.table[:1], case.lens[:1]
    assert_same_bits(case.run(invariant=True, fp8_products=True), [result[:1] for result in together])


@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
def test_other_formats_are_refused(backend, format):
    with refused("fp8_products", "fp8 or nvfp4", format):
        Case(backend, mla(format), [20]).run(fp8_products=True)
