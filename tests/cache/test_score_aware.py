"""Score-aware rounding: what `append` does with a transform's `query` on an NVFP4 cache."""

import pytest
import torch

import latens
from support.cases import assert_same_bits, gqa, memory_of, mla
from support.transforms import rotation

SHAPES = [gqa("nvfp4", 6, 3, 64), gqa("nvfp4", 4, 1, 128), gqa("nvfp4", 2, 2, 80), mla("nvfp4")]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def gaussian(*size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def written(shape, transform, k, device="cpu", **options):
    cache = shape.cache(-(-len(k) // shape.page), device)
    cache.transform = latens.KeyTransform(*(None if part is None else part.to(device) for part in transform))
    k = k.to(device)
    parts = k[:, 0].tensor_split([shape.value_dim], 1) if shape.mla else (k, k)
    cache.append(*parts, torch.arange(len(k), device=device), **options)
    return cache


def key_errors(shape, transform, k, device):
    a, b = written(shape, transform, k, device).read(torch.arange(len(k), device=device))
    return (torch.cat([a, b], 1)[:, None] if shape.mla else a).cpu() - k


def sample(shape, tokens):
    """Channels differ in loudness, and half of the queries' power is in their mean."""
    size = shape.kv_heads, shape.key_dim
    loudness = 4 ** gaussian(*size, seed=1).tanh()
    q = (gaussian(tokens, *size, seed=2) + gaussian(*size, seed=3)) / loudness
    return q, (gaussian(tokens, *size, seed=4) + 1) * loudness


def fitted(shape, q, k):
    return latens.fit_transform(q, k, scale=0.25, latent_dim=shape.value_dim if shape.mla else 0)


@every_shape
def test_the_scores_that_count_err_less_and_keys_little_more(device, shape):
    def weighted(errors):
        return (probabilities * torch.einsum("thd,shd->hts", q, errors).square()).sum()

    q, k = sample(shape, 1024)
    probabilities = (torch.einsum("thd,shd->hts", q, k) * 2 / shape.key_dim**0.5).softmax(2)
    transform = fitted(shape, q, k)
    aware, plain = (
        key_errors(shape, each, k, device) for each in (transform, transform._replace(query=None))
    )
    assert weighted(aware) < 0.9 * weighted(plain)
    assert aware.norm() < 1.1 * plain.norm()


@every_shape
def test_a_fitted_query_is_the_mean_one_in_the_basis_of_the_cache(shape):
    q, k = sample(shape, 256)
    transform = fitted(shape, q, k)
    width = shape.value_dim if shape.mla else shape.key_dim
    wanted = (q.mean(0) * transform.scales)[:, :width].double() @ rotation(width)
    assert torch.cosine_similarity(transform.query[:, :width].double(), wanted).min() > 1 - 1e-6
    assert 0.5 < transform.query[:, :width].square().mean().sqrt() < 0.85


def test_the_query_leaves_values_and_the_nearest_scales_alone(device):
    shape = SHAPES[0]
    q, k = sample(shape, 64)
    transforms = [transform := fitted(shape, q, k), transform._replace(query=None)]
    aware, plain = (written(shape, each, k, device) for each in transforms)
    assert_same_bits([aware.v, aware.v_block_scales], [plain.v, plain.v_block_scales])
    assert not torch.equal(aware.k, plain.k)
    aware, plain = (memory_of(written(shape, each, k, device, method="nearest")) for each in transforms)
    assert_same_bits(list(aware.values()), list(plain.values()))


# On a GPU, the number of tokens decides how many lanes share a block.
@every_shape
@pytest.mark.parametrize("tokens", [1, 4, 8, 16, 80, 160, 320, 1100])
@pytest.mark.parametrize("size", [1, 1e30], ids=["fitted", "huge_query"])
def test_every_backend_writes_the_same_bytes(backend, shape, tokens, size, monkeypatch):
    q, k = sample(shape, max(tokens, 64))
    scales, mean, query = fitted(shape, q, k)
    sizes = torch.tensor([1, 1, 1e4, 1, 1e-3, 0]).repeat(tokens)[
        :tokens, None, None
    ]  # past the scales' ends too
    k = mean + (k[:tokens] - mean) * sizes
    transform = scales, mean, query * size
    got = [tensor.cpu() for tensor in memory_of(written(shape, transform, k, backend.device)).values()]
    monkeypatch.setenv("LATENS_CPU_ISA", "baseline")
    assert_same_bits(got, list(memory_of(written(shape, transform, k)).values()))
