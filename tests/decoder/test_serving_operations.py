"""`rms_norm`, `rope_append`, `sample` and `copy_pages`, against float64."""

import math

import pytest
import torch

import latens
from support.cases import EVERY_FORMAT, Backend, Case, assert_same_bits, fill, gqa, memory_of, mla
from support.refusals import refused
from support.runtime import captured
from support.transforms import TransformedCase

dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def gaussian(device, *shape):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) + 0.3).to(device)


def assert_rounded(got, expected):
    assert (got - expected).norm() <= (torch.finfo(got.dtype).eps / 2 + 1e-6) * expected.norm()


def normalized(x, gain, eps):
    return x.double() / (x.double().square().mean(-1, keepdim=True) + eps).sqrt() * gain.double()


@dtypes
@pytest.mark.parametrize("shape", [(1, 1), (3, 50), (200, 576), (2, 8200), (0, 16)], ids=str)
def test_rms_norm(backend, dtype, shape):
    x = gaussian(backend.device, shape[0], shape[1] + 3).to(dtype)[:, 1:-2]
    gain, residual = gaussian(backend.device, shape[1]).to(dtype), 3 * gaussian(backend.device, *shape)
    assert_rounded(latens.rms_norm(x, gain, eps=0.1), normalized(x, gain, 0.1))
    for sums in residual, residual.to(dtype, copy=True):
        expected, out = sums.double() + x, torch.full_like(residual, math.nan)
        sums = sums.clone()
        assert latens.rms_norm(x, gain, eps=0.1, residual=sums, out=out) is out
        assert_rounded(sums, expected)
        assert_rounded(out, normalized(sums, gain, 0.1))


def rotated(x, positions, frequencies, amplitude=1.0, interleaved=False):
    """By complex numbers. The angles are rounded as transformers rounds them."""
    width, x = 2 * len(frequencies), x.double().clone()
    first, second = (
        (slice(0, width, 2), slice(1, width, 2))
        if interleaved
        else (slice(width // 2), slice(width // 2, width))
    )
    angles = (positions.float()[:, None] * frequencies).double().view(len(x), *[1] * (x.ndim - 2), -1)
    turned = torch.complex(x[..., first], x[..., second]) * amplitude * torch.exp(1j * angles)
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


@pytest.mark.parametrize("shape", [*EVERY_FORMAT, "transformed"], ids=str)
@pytest.mark.parametrize("kind", ["plain", "interleaved", "partial"])
def test_rope_append(backend, shape, kind):
    make, shape = (TransformedCase, gqa("nvfp4")) if shape == "transformed" else (Case, shape)
    case, twin = (make(Backend("auto", backend.device), shape, [40, 150]) for _ in range(2))
    dim, device = 64 if shape.mla else shape.key_dim, backend.device
    q = gaussian(device, 190, 3, dim + 8).to(shape.dtype)[..., :dim]
    k, v = case.k.to(shape.dtype), case.v.to(shape.dtype)
    a, b = (v[:, 0], k[:, 0, 512:]) if shape.mla else (k, v)
    keys, positions = b if shape.mla else a, torch.arange(190, device=device) * 5000
    frequencies = 1e4 ** -torch.linspace(0, 1, 12 if kind == "partial" else dim // 2, device=device)
    options = {"amplitude": 1.3, "interleaved": True} if kind == "interleaved" else {}
    gains = {"q_gain": gaussian(device, dim), "k_gain": -gaussian(device, dim)} if kind == "partial" else {}
    inputs = [normalized(x, gain, 0.2) for x, gain in zip((q, keys), gains.values(), strict=False)] or (
        q,
        keys,
    )
    expected = [rotated(x, positions, frequencies, **options) for x in inputs]
    case.slots[::7] = -1

    latens.rope_append(
        q, a, b, fill(case.cache), case.slots, positions, frequencies, eps=0.2, **options, **gains
    )
    assert_rounded(q, expected[0])
    assert_rounded(keys, expected[1])
    fill(twin.cache).append(a, b, case.slots)
    assert_same_bits(memory_of(case.cache).values(), memory_of(twin.cache).values())


def test_rope_append_to_mxfp4_index_keys(device):
    cache, twin = (fill(latens.KVCache(2, 8, 1, 128, v_dim=0, format="mxfp4", device=device)) for _ in "ab")
    q, k, slots = gaussian(device, 9, 2, 128), gaussian(device, 9, 1, 128), torch.arange(9, device=device)
    latens.rope_append(q, k, None, cache, slots, slots, torch.ones(32, device=device))
    twin.append(k, None, slots)
    assert_same_bits(memory_of(cache).values(), memory_of(twin).values())


PROBABILITIES = torch.tensor([0.4, 0.05, 0.25, 0.0, 0.2, 0.1])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, torch.eye(6)[0]),
        ({"top_k": 3}, PROBABILITIES * (PROBABILITIES >= 0.2)),
        ({"top_p": 0.6}, PROBABILITIES * (PROBABILITIES >= 0.25)),
        ({"top_k": 100, "top_p": 0.9}, PROBABILITIES * (PROBABILITIES >= 0.1)),
    ],
)
def test_sample_follows_the_probabilities(backend, options, weights):
    draws = 8000
    numbers = torch.arange(draws, device=backend.device)
    logits = PROBABILITIES.log().to(backend.device).expand(draws, -1)
    tokens = latens.sample(logits, numbers // 50, numbers % 50, **options)
    shares, expected = tokens.bincount(minlength=6).cpu() / draws, weights / weights.sum()
    assert ((shares - expected).abs() <= 4.5 * (expected * (1 - expected) / draws).sqrt()).all()


def test_each_row_has_its_own_settings_and_ignores_the_others(device):
    logits, seeds = 2 * gaussian(device, 5, 50_000), torch.tensor([7, 7, -1, 2**62, 3], device=device)
    logits[4, 99] = math.nan
    positions = torch.tensor([0, 1, 5, 5, 0], dtype=torch.int32, device=device)
    settings = {"temperature": [0, 1, 2, 0.7, 1], "top_k": [0, 0, 1, 40, 0], "top_p": [1, 0.9, 1, 0.5, 1]}
    tensors = {name: torch.tensor(values, device=device) for name, values in settings.items()}
    together = latens.sample(logits, seeds, positions, **tensors | {"top_k": tensors["top_k"].int()}).tolist()
    assert [together[0], together[2], together[4]] == [logits[0].argmax(), logits[2].argmax(), -1]
    for row in range(5):
        own = {name: values[row] for name, values in settings.items()}
        assert (
            latens.sample(*(x[row : row + 1] for x in (logits, seeds, positions)), **own).item()
            == together[row]
        )


@pytest.mark.parametrize(
    "shape", [*EVERY_FORMAT, gqa("nvfp4", 3, 3, 48, page=3), mla("nvfp4", page=1), None], ids=str
)
def test_copy_pages(backend, shape):
    case = (Case if shape else TransformedCase)(Backend("auto", backend.device), shape or gqa("nvfp4"), [400])
    tensors = [*memory_of(case.cache).values(), *[case.cache.residuals] * (shape is None)]
    expected = [tensor.view(torch.uint8).clone() for tensor in tensors]
    for pages in expected:
        pages[[0, 4, 3]] = pages[[2, 2, 5]]
    sources, targets = torch.tensor([[2, 2, 99, 5], [0, 4, -1, 3]], device=backend.device)
    case.cache.copy_pages(sources, targets.int())
    assert_same_bits([tensor.view(torch.uint8) for tensor in tensors], expected)


@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_copy_pages_of_an_index_cache(device, format):
    cache = latens.KVCache(3, 4, 2, 32, v_dim=0, format=format, device=device)
    slots = torch.arange(12, device=device)
    if format == "fp8_block":
        cache.k_block_scales = cache.k_block_scales[..., 0]
    cache.append(gaussian(device, 4, 2, 32), None, slots[:4])
    cache.copy_pages(slots[:1], slots[2:3])
    assert torch.equal(cache.read(slots[8:])[0], cache.read(slots[:4])[0])


def test_a_graph_holds_all_four(gpu):
    cache, x = latens.KVCache(2, 4, 1, 64, device=gpu), gaussian(gpu, 1, 192).bfloat16()
    zero, one = torch.tensor([[0], [1]], device=gpu)

    def work():
        heads = latens.rms_norm(x, x[0].abs())
        latens.rope_append(*heads.view(1, 3, 64).split(1, 1), cache, zero, one, torch.ones(32, device=gpu))
        cache.copy_pages(zero, one)
        return latens.sample(heads, zero, one), cache.k.clone()

    graph, results = captured(work)
    x.neg_()
    graph.replay()
    assert_same_bits(results, work())


def ints(*values):
    return torch.tensor(values)


def rope_append(**changes):
    q, cache = torch.ones(2, 4, 64), latens.KVCache(1, 16, 2, 64)
    arguments = {"q": q, "a": q[:, :2].clone(), "b": q[:, 2:].clone(), "cache": cache, "slots": ints(0, 1)}
    try:
        latens.rope_append(**arguments | {"positions": ints(3, 4), "frequencies": torch.ones(32)} | changes)
    finally:
        assert (q == 1).all()
        assert not cache.k.any()


def sample(**changes):
    latens.sample(**{"logits": torch.ones(2, 9), "seeds": ints(0, 1), "positions": ints(0, 0)} | changes)


def copy_pages(sources, targets):
    latens.KVCache(4, 16, 2, 64).copy_pages(ints(*sources), ints(*targets))


@pytest.mark.parametrize(
    ("call", "word"),
    [
        (lambda: latens.rms_norm(torch.ones(2, 3, 4), torch.ones(4)), "x"),
        (lambda: latens.rms_norm(torch.ones(2, 4), torch.ones(5)), "gain"),
        (lambda: latens.rms_norm(torch.ones(2, 4), torch.ones(4), eps=-1), "eps"),
        (
            lambda: latens.rms_norm(torch.ones(2, 4), torch.ones(4), residual=torch.ones(4).expand(2, 4)),
            "residual",
        ),
        (lambda: rope_append(slots=ints(0, 16)), "slots"),
        (lambda: rope_append(positions=ints(0)), "positions"),
        (lambda: rope_append(frequencies=torch.ones(33)), "frequencies"),
        (lambda: rope_append(q=torch.ones(2, 4, 32)), "q"),
        (lambda: rope_append(a=torch.ones(2, 1, 64).expand(2, 2, 64)), "k"),
        (lambda: rope_append(k_gain=torch.ones(64).half()), "k_gain"),
        (lambda: rope_append(amplitude=math.inf), "amplitude"),
        (lambda: sample(logits=torch.ones(2, 0)), "vocabulary"),
        (lambda: sample(seeds=0), "seeds"),
        (lambda: sample(temperature=math.nan), "temperature"),
        (lambda: sample(temperature=torch.tensor([1.0, -1.0])), "temperature"),
        (lambda: sample(top_k=0.5), "top_k"),
        (lambda: sample(top_p=torch.tensor([0.0, 1.0])), "top_p"),
        (lambda: copy_pages([4], [0]), "sources"),
        (lambda: copy_pages([0, 1], [2, 2]), "distinct"),
        (lambda: copy_pages([0, 1], [1, 2]), "among the targets"),
        (lambda: copy_pages([0, 1], [2]), "targets"),
    ],
)
def test_bad_input_is_refused(call, word):
    with refused(word):
        call()
