"""`quantize` and `QuantizedTensor`, against encoders and decoders written from the formats' descriptions."""

import math

import ml_dtypes
import pytest
import torch

import latens
from support.decoders import e2m1, e4m3
from support.encoders import METHODS, assert_same_bytes, bytes_of, encoded, nearest_bytes
from support.matrices import BLOCKS, QUANTIZED, among_nan, uneven, values_of


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("format", QUANTIZED)
def test_nearest_gives_the_formats_bytes(backend, format, dtype):
    x = uneven(67, 1003 if format == "fp8" else 992, "cpu").to(dtype)
    w = latens.quantize(among_nan(x.to(backend.device), 1, 2), format, method="nearest")
    assert_same_bytes(bytes_of(w), nearest_bytes(x.float(), format))
    torch.testing.assert_close(w.dequantize().double(), values_of(w), rtol=2e-7, atol=0)


@pytest.mark.parametrize("format", QUANTIZED)
def test_search_gives_the_same_bytes_everywhere(backend, format, monkeypatch):
    x = uneven(128, 1024, "cpu") * torch.logspace(-6, 0, 128)[:, None]
    got = bytes_of(latens.quantize(x.to(backend.device), format))
    monkeypatch.setenv("LATENS_CPU_ISA", "baseline")
    assert_same_bytes(got, bytes_of(latens.quantize(x, format)))


@pytest.mark.parametrize(("format", "steps"), [("nvfp4", range(-2, 7)), ("mxfp4", range(-1, 2))])
def test_search_finds_the_best_scale_in_its_range(format, steps):
    x = uneven(64, 512, "cpu")
    nearest, searched = (latens.quantize(x, format, method=method) for method in METHODS)
    blocks = x.double().unflatten(1, (-1, BLOCKS[format]))
    grid = e2m1(torch.arange(16, dtype=torch.uint8)[:, None])[:, 0]

    def errors(step):
        codes = nearest.scales.view(torch.uint8).long() + step
        scales = (
            e4m3(codes.clamp(1, 126)) * nearest.global_scale if format == "nvfp4" else 2.0 ** (codes - 127)
        )
        return (blocks[..., None] - grid * scales[..., None, None]).square().amin(-1).sum(-1)

    got = (values_of(searched).view_as(blocks) - blocks).square().sum(-1)
    torch.testing.assert_close(got, torch.stack([errors(step) for step in steps]).amin(0), rtol=1e-5, atol=0)
    assert got.sum() < 0.95 * errors(0).sum()


def test_search_finds_an_fp8_row_s_best_scale(backend):
    x = uneven(64, 203, "cpu")

    def errors(step):
        scales = x.abs().amax(1, keepdim=True) / 448 * (1 + step / 32)
        return (e4m3(encoded(x / scales, ml_dtypes.float8_e4m3fn, 448)) * scales - x).square().sum(1)

    got = (values_of(latens.quantize(x.to(backend.device), "fp8")).cpu() - x).square().sum(1)
    torch.testing.assert_close(got, torch.stack([errors(s) for s in range(32)]).amin(0), rtol=1e-4, atol=0)
    assert got.sum() < 0.85 * errors(0).sum()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("format", QUANTIZED)
def test_zeros_stay_exact_under_finite_scales(device, format, method):
    some = uneven(3, 64, device)
    some[0, :32] = some[1] = 0
    for x in some, torch.zeros_like(some):
        w = latens.quantize(x, format, method=method)
        assert values_of(w).isfinite().all()
        assert w.global_scale is None or w.global_scale > 0
        assert not w.dequantize()[x == 0].any()


@pytest.mark.parametrize("size", [1e-36, 3e38])
@pytest.mark.parametrize("format", QUANTIZED)
def test_the_ends_of_float32s_range(device, format, size):
    x = torch.linspace(-1, 1, 64, device=device)[None] * size
    assert ((latens.quantize(x, format).dequantize() - x).abs() / size).max() < 0.2


def test_a_small_block_gets_a_subnormal_scale(device):
    x = torch.tensor([[1.0] * 16 + [1e-5] * 16 + [1e-9] * 16], device=device)
    w = latens.quantize(x, "nvfp4", method="nearest")
    assert w.scales.view(torch.uint8).tolist() == [[0x7E, 2, 1]]
    assert w.dequantize()[0, 16].item() == pytest.approx(6 * 2**-8 / 2688)


@pytest.mark.parametrize("method", METHODS)
def test_a_value_past_the_global_scale_saturates(device, method):
    w = latens.quantize(
        torch.full((1, 16), 2.0, device=device), "nvfp4", global_scale=1 / 2688, method=method
    )
    assert w.scales.view(torch.uint8).item() == 0x7E
    torch.testing.assert_close(w.dequantize(), torch.ones(1, 16, device=device))


def test_a_global_scale_for_each_row(device):
    x = uneven(2, 64, device) * torch.tensor([[1], [1e4]], device=device)
    apart = [latens.quantize(row[None], "nvfp4") for row in x]
    together = latens.quantize(x, "nvfp4", global_scale=torch.stack([w.global_scale for w in apart]))
    assert torch.equal(together.dequantize(), torch.cat([w.dequantize() for w in apart]))


def test_checkpoints_spellings_of_scales_are_views():
    x = uneven(4, 64, "cpu")
    nvfp4, mxfp4, fp8 = (latens.quantize(x, format) for format in QUANTIZED)
    for w, scales, g in [
        (nvfp4, nvfp4.scales.view(torch.uint8), nvfp4.global_scale.item()),
        (nvfp4, nvfp4.scales, nvfp4.global_scale[0]),
        (mxfp4, mxfp4.scales.view(getattr(torch, "float8_e8m0fnu", torch.uint8)), None),
        (fp8, fp8.scales[:, None], None),
    ]:
        again = latens.QuantizedTensor(w.codes, scales, g, w.format)
        assert again.scales.data_ptr() == w.scales.data_ptr()
        assert torch.equal(again.dequantize(), w.dequantize())


@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
@pytest.mark.parametrize("format", QUANTIZED)
def test_an_empty_matrix(device, format, shape):
    assert latens.quantize(torch.empty(shape, device=device), format).dequantize().shape == shape


@pytest.mark.parametrize(("value", "word"), [(math.nan, "NaN"), (-math.inf, "infinity")])
@pytest.mark.parametrize("format", QUANTIZED)
def test_a_value_that_is_not_finite_is_refused(device, format, value, word):
    x = uneven(300, 1056, device)
    x[-1, -1] = value
    with pytest.raises(ValueError, match=f"quantize: x must be finite, got {word}"):
        latens.quantize(x, format)


X = torch.ones(4, 32)
CODES, SCALES = torch.zeros(4, 16, dtype=torch.uint8), torch.zeros(4, 2, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: latens.quantize([1.0], "fp8"), TypeError, "x must be a torch.Tensor, got list"),
        (lambda: latens.quantize(X.double(), "fp8"), TypeError, "x must be .* got float64"),
        (lambda: latens.quantize(X, "int4"), ValueError, "format must be one of .* got 'int4'"),
        (lambda: latens.quantize(X, "fp8", method="best"), ValueError, "method must be one of .* got 'best'"),
        (lambda: latens.quantize(X[:, :16], "mxfp4"), ValueError, r"multiple of 32 in mxfp4, got \[4, 16\]"),
        (lambda: latens.quantize(X.T, "fp8"), ValueError, "x must have a dense"),
        (lambda: latens.quantize(X, "fp8", global_scale=1.0), ValueError, "global_scale must be none in fp8"),
        (lambda: latens.quantize(X, "nvfp4", global_scale=0.0), ValueError, "global_scale must be positive"),
        (
            lambda: latens.quantize(X, "nvfp4", global_scale=-X[0, 0]),
            ValueError,
            "positive and finite, got -1",
        ),
        (lambda: latens.quantize(X, "nvfp4", global_scale=X[0, :3]), ValueError, "1 value or 4, .* got 3"),
        (lambda: latens.QuantizedTensor(CODES, SCALES, None, "nvfp4"), TypeError, "global_scale must be a"),
        (lambda: latens.QuantizedTensor(CODES, SCALES, "1", "nvfp4"), TypeError, "global_scale .* got str"),
        (lambda: latens.QuantizedTensor(CODES, SCALES, None, "mxfp4"), ValueError, r"\[4, 1\], got \[4, 2\]"),
        (
            lambda: latens.QuantizedTensor(CODES[:, :12], SCALES, 1, "nvfp4"),
            ValueError,
            "16 in nvfp4, got 24",
        ),
        (
            lambda: latens.QuantizedTensor(X, SCALES, 1, "nvfp4"),
            TypeError,
            "codes must be uint8, got float32",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
