"""`append` and `read` on a cache with a key transform."""

import math

import pytest
import torch

import latens
from latens import _mla_prefill
from support.cases import FP16, Backend, assert_same_bits, gqa, int32, memory_of, mla
from support.reference import Expected
from support.refusals import refused
from support.transforms import TransformedCase, restored

SHAPES = [
    gqa("nvfp4"),
    gqa("nvfp4", 6, 3, 64, page=5, dtype=FP16),
    gqa("fp8", 4, 2, 192, v_dim=128),
    gqa("nvfp4", 2, 1, 80, page=1),
    gqa("fp8", 2, 2, 256),
    mla("nvfp4"),
    mla("fp8", latent=96, rope=0),
]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def case_on(device, shape, **options):
    return TransformedCase(Backend("auto", device), shape, [70, 1, 33], **options)


def read(case):
    a, b = case.cache.read(case.slots)
    return (torch.cat([a, b], 1)[:, None], a[:, None]) if case.shape.mla else (a, b)


def error(got, wanted):
    return float((got - wanted).norm() / wanted.norm())


@every_shape
def test_read_gives_the_bytes_in_the_original_basis(backend, shape):
    case = case_on(backend.device, shape, scales=(0.7, 1.0 if shape.mla else 0.3))
    for got, wanted in zip(
        read(case), restored(case.cache, case.slots, case.slots % shape.page == 0), strict=True
    ):
        assert error(got, wanted) < 1e-6


@every_shape
def test_loud_channels_and_a_bias_cost_nothing(device, shape):
    case = case_on(device, shape, bias=100, residuals=False)
    loudness = case.cache.transform.scales * 4
    noise = ((read(case)[0] - case.k) / loudness).square().mean().sqrt()
    assert noise < (0.1 if shape.format == "nvfp4" else 0.03)  # as on Gaussian values


@every_shape
def test_residuals_refine_the_first_token_of_a_page(device, shape):
    coarse, fine = (case_on(device, shape, residuals=residuals, refined=False) for residuals in (False, True))
    starts = fine.slots % shape.page == 0
    for wanted, without, got in zip((fine.k, fine.v), read(coarse), read(fine), strict=True):
        assert error(got[starts], wanted[starts]) < error(without[starts], wanted[starts]) / 6
        assert torch.equal(got[~starts], without[~starts])


def test_a_gather_refines_only_the_first_position_as_attention_does(device):
    case = case_on(device, mla("nvfp4", page=16))
    starts = int32([0, 70, 71, 104], device)
    chunk = _mla_prefill.Chunk(slice(0), starts, case.table, int32([0, 0, 0], device), starts, 104)
    keys = torch.cat(_mla_prefill.gather(case.cache, chunk, torch.float32), 1)
    assert error(keys, case.held()[0][:, 0]) < 1e-6


@every_shape
@pytest.mark.parametrize("method", ["search", "nearest"])
def test_every_backend_writes_the_same_bytes(backend, shape, method, monkeypatch):
    def written(device):
        cache = shape.cache(source.cache.num_pages, device)
        cache.transform = latens.KeyTransform(*(part.to(device) for part in source.cache.transform))
        cache.residuals = torch.zeros_like(source.cache.residuals, device=device)
        k, v = source.k.to(device), source.v.to(device)
        parts = (v[:, 0], k[:, 0, shape.value_dim :]) if shape.mla else (k, v)
        cache.append(*parts, source.slots.to(device), method=method)
        return [tensor.cpu() for tensor in (*memory_of(cache).values(), cache.residuals)]

    source = case_on("cpu", shape)
    got = written(backend.device)
    monkeypatch.setenv("LATENS_CPU_ISA", "baseline")
    assert_same_bits(got, written("cpu"))


@every_shape
@pytest.mark.parametrize("size", [1e6, 3e38, math.inf])
def test_data_far_outside_the_transform_stays_finite(device, shape, size):
    case = case_on(device, shape)
    case.k.copy_(case.k.sign() * size)
    case.write()
    assert read(case)[0].isfinite().all()
    assert all(result.isfinite().all() for result in case.run())


def test_a_nan_stays_in_its_own_token_and_head(device):
    case = case_on(device, gqa("nvfp4"))
    case.k[5, 1, 7] = math.nan
    case.write()
    assert read(case)[0].isnan().any(2).nonzero().tolist() == [[5, 1]]


def test_a_negative_slot_writes_nothing(device):
    case = case_on(device, gqa("nvfp4"))
    before = [tensor.clone() for tensor in (*memory_of(case.cache).values(), case.cache.residuals)]
    case.cache.append(-case.k, -case.v, torch.full_like(case.slots, -1))
    assert_same_bits([*memory_of(case.cache).values(), case.cache.residuals], before)


def test_a_cache_is_saved_and_wrapped_again(device):
    transform = latens.KeyTransform(torch.full((2, 64), 0.25, device=device))
    cache = latens.KVCache(3, 16, 2, 64, format="nvfp4", transform=transform, residuals=True, device=device)
    slots, (k, v) = torch.arange(40, device=device), torch.randn(2, 40, 2, 64, device=device)
    cache.append(k, v, slots)
    twin = latens.KVCache.wrap(
        **memory_of(cache), format="nvfp4", transform=transform, residuals=cache.residuals
    )
    assert_same_bits(twin.read(slots), cache.read(slots))
    assert error(twin.read(slots)[0], k) < 0.1


@pytest.mark.parametrize("shape", [gqa("nvfp4"), mla("nvfp4"), mla("fp8")], ids=str)
@pytest.mark.parametrize("size", [0.004, 1, 100])
def test_a_fitted_transform_is_as_good_as_the_true_one(device, shape, size):
    case = TransformedCase(Backend("auto", device), shape, [400], 200, bias=20, residuals=False)
    keys, values = case.k.double(), case.v.double()
    exact = Expected(case.q, keys, values, [400], [200], case.scale).out
    most = 1.1 * (case.run(out_dtype=torch.float32)[0] - exact).norm()
    case.k *= size
    case.scale /= size
    latent_dim = shape.value_dim if shape.mla else 0
    case.cache.transform = latens.fit_transform(case.q, case.k, scale=case.scale, latent_dim=latent_dim)
    case.write()
    assert (case.run(out_dtype=torch.float32)[0] / (size if shape.mla else 1) - exact).norm() < most


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"q": torch.ones(4, 64)}, "q"),
        ({"k": torch.ones(0, 2, 64)}, "k"),
        ({"k": torch.ones(4, 4, 64)}, "heads"),
        ({"k": torch.full((4, 2, 64), math.inf)}, "finite"),
        ({"latent_dim": 65}, "latent_dim"),
    ],
)
def test_what_fit_transform_refuses(changes, word):
    with refused(word):
        latens.fit_transform(**{"q": torch.ones(4, 6, 64), "k": torch.ones(4, 2, 64), "scale": 1.0} | changes)


ONES = torch.ones(2, 64)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"format": "bf16"}, ["transform", "bf16"]),
        ({"transform": ONES}, ["transform", "KeyTransform"]),
        ({"transform": latens.KeyTransform(ONES[:1])}, ["transform.scales", "2, 64"]),
        ({"transform": latens.KeyTransform(ONES, ONES.half())}, ["transform.mean", "float32"]),
        ({"transform": latens.KeyTransform(ONES, query=ONES[:1])}, ["transform.query", "2, 64"]),
        ({"transform": latens.KeyTransform(torch.ones(2, 128)[:, :64])}, ["contiguous"]),
        ({"transform": None, "residuals": True}, ["residuals", "transform"]),
        ({"residuals": 1}, ["residuals", "bool"]),
        ({"format": "fp8", "v_dim": 24}, ["transform", "16"]),
    ],
)
def test_what_a_cache_refuses(options, words):
    with refused(*words):
        latens.KVCache(1, 16, 2, 64, **{"format": "nvfp4", "transform": latens.KeyTransform(ONES)} | options)


@pytest.mark.parametrize(
    ("field", "value"),
    [("scales", 0), ("scales", -1), ("scales", math.inf), ("mean", math.nan), ("query", math.inf)],
)
def test_values_that_are_not_finite_are_refused(field, value):
    case = case_on("cpu", gqa("fp8"))
    getattr(case.cache.transform, field)[1, 9] = value
    for use in case.write, case.run, lambda: read(case):
        with refused(f"transform.{field}", "channel 9 of head 1"):
            use()


def test_an_indexer_takes_no_transform():
    case = case_on("cpu", gqa("fp8"))
    with refused("index_cache", "transform"):
        latens.block_scores(case.q, case.cache, *case.batch)
