"""Promise 6 over millions of keys, and beside a key that takes nearly all the weight."""

import math

import pytest
import torch

from support.cases import BF16, EVERY_FORMAT, FP16, Case, gqa, int32, mla
from support.reference import _assert_within_bound
from support.runtime import IS_SM100_MODEL

PAGE = 64
E4M3 = torch.float8_e4m3fn
# Four stretches. The model takes up to 30 s over a full request, and does not round as Blackwell does.
MODEL_KEYS = 2**16


def per_head(format, dim=128, **options):
    return gqa(format, 4, 2, dim, page=PAGE, **options)


# Shapes with their query counts: every family of kernels, and each way that one holds its sums.
KERNELS = [
    *(
        (mla(format, heads), 1)
        for format in ("bf16", "fp16", "fp8", "fp8_block", "nvfp4")
        for heads in (16, 128)
    ),
    *((per_head(format), queries) for format in ("bf16", "fp16", "fp8", "nvfp4") for queries in (1, 100)),
    (mla("nvfp4", 32, dtype=FP16), 1),
    (per_head("bf16", 64), 30),
    (per_head("nvfp4", 256), 10),
    (per_head("fp8", 256, dtype=FP16), 100),
    (per_head("bf16", 192, v_dim=128), 100),
]
QUANTIZED = [(shape, queries) for shape, queries in KERNELS if shape.format not in {"bf16", "fp16"}]
MODES = [{"splits": 1}, {}, {"invariant": True}]


def plant_sink(case, key, share, value, keys):
    """Gives each `key` about `share` of the weight among `keys`, through the last 16 columns."""
    case.k[..., -16:] = case.k[key] = 0
    case.k[key, :, -16:] = 6
    case.v[key] = value
    score = math.log(share / (1 - share) * keys) + 0.5
    case.q[..., -16:] = score / (6 * 16 * case.scale)


class Repeated(Case):
    """One request that goes round 31 pages again and again, so that neither its cache nor float64 grows with
    its length. A page that holds key 0 comes once, at `column` of the table."""

    def __init__(self, backend, shape, queries, keys, mean=1.0, column=0):
        super().__init__(backend, shape, [32 * PAGE], queries)
        self.v += mean
        self.write()
        self.keys = min(keys, MODEL_KEYS) if IS_SM100_MODEL and backend.name == "sm100" else keys
        pages = 1 + torch.arange(self.keys // PAGE, device=self.device) % 31
        pages[column] = 0
        self.counts = pages.bincount().repeat_interleave(PAGE).double()
        self.table, self.lens = self.table[:, pages].contiguous(), int32([self.keys], self.device)

    def check_modes(self, modes=MODES, lse_bound=1e-3, bound=None):
        rounding = BF16 if self.q.dtype == E4M3 else self.q.dtype
        k, v = self.held()
        q = self.q.double().unflatten(1, (self.shape.kv_heads, -1))
        scores = torch.einsum("ihgd,jhd->ihgj", q, k) * self.scale
        exact_lse = (scores + self.counts.log()).logsumexp(-1)
        probabilities = (scores - exact_lse[..., None]).exp()

        def output(narrow):
            return narrow(torch.einsum("ihgj,jhd->ihgd", narrow(probabilities) * self.counts, v)).flatten(
                1, 2
            )

        exact, yardstick = output(lambda x: x), output(lambda x: x.to(rounding).double())
        for mode in modes:
            out, lse = self.run(causal=False, **mode)
            size, error, allowed = (float(x.square().sum()) for x in (exact, out - exact, yardstick - exact))
            if bound is None:
                _assert_within_bound(size, error, allowed, f"the call with {mode}")
            else:
                assert math.sqrt(error / size) <= bound, mode
            assert ((lse - exact_lse.flatten(1)).abs() <= lse_bound * lse.abs().clamp(min=1)).all(), mode


@pytest.mark.parametrize(("shape", "queries"), KERNELS, ids=str)
def test_values_that_do_not_cancel(gpu_backend, shape, queries):
    Repeated(gpu_backend, shape, queries, 2**21).check_modes()


@pytest.mark.parametrize(("shape", "queries"), KERNELS, ids=str)
def test_small_terms_after_a_large_one(gpu_backend, shape, queries):
    case = Repeated(gpu_backend, shape, queries, 2**20)
    plant_sink(case, 0, 0.9, 1 / 8, case.keys)
    case.write()
    case.check_modes()


@pytest.mark.parametrize("mean", [0.0, 1.0])
@pytest.mark.parametrize(
    ("keys", "share", "column"),
    [(2**11, 0.99999, 0), (2**17, 0.9999, 0), (2**17, 0.99999, 701), (2**20, 0.99999, 0)],
)
@pytest.mark.parametrize(("shape", "queries"), [pair for pair in QUANTIZED if pair[0].dtype == BF16], ids=str)
def test_a_sink_without_a_value(gpu_backend, shape, queries, keys, share, column, mean):
    case = Repeated(gpu_backend, shape, queries, keys, mean, column)
    plant_sink(case, 0, share, 0, case.keys)
    case.write()
    case.check_modes()


@pytest.mark.parametrize(
    ("shape", "queries"), [(per_head("fp16"), 1), (per_head("fp16"), 100), (mla("fp16", 64), 1)], ids=str
)
def test_fp16_queries_beside_a_sink(gpu_backend, shape, queries):
    """The yardstick's own probabilities vanish here, so the bound is a few roundings."""
    case = Repeated(gpu_backend, shape, queries, 2**17, mean=100)
    if shape.mla:
        case.q[..., :512] = 0
    plant_sink(case, 0, 0.99999, 0, case.keys)
    case.write()
    case.check_modes(bound=1e-3)


@pytest.mark.parametrize(
    ("shape", "queries"),
    [
        (per_head("fp8"), 1),
        (per_head("nvfp4"), 100),
        (mla("nvfp4"), 1),
        (mla("fp8", 64), 1),
        (per_head("fp8", 256), 100),
    ],
    ids=str,
)
def test_sixteen_sinks(gpu_backend, shape, queries):
    case = Repeated(gpu_backend, shape, queries, 2**17, mean=0)
    plant_sink(case, slice(16), 0.99999, 0, case.keys / 16)
    case.write()
    case.check_modes()


def test_eight_bit_queries(gpu_backend):
    case = Repeated(gpu_backend, per_head("fp8"), 100, 2**21)
    case.q = case.q.to(E4M3)
    case.check_modes(lse_bound=5e-3, bound=5e-3)


@pytest.mark.parametrize("dtype", [torch.float32, FP16], ids=["float32", "float16"])
def test_equal_terms_after_a_large_one(backend, dtype):
    """Rounding to nearest errs the same way each time."""
    if dtype == torch.float32 and backend.device != "cpu":
        pytest.skip("only the CPU takes float32")
    case = Repeated(backend, gqa("fp8", 2, 1, 64, page=PAGE, dtype=dtype), 1, 2**22)
    case.k[:], case.v[:] = 0, case.v[1].clone()
    plant_sink(case, 0, 0.9, 1, case.keys)
    case.write()
    case.check_modes([{"splits": 1}], bound=1e-4 if dtype == torch.float32 else 5e-4)


@pytest.mark.parametrize("shape", [gqa("bf16", 2, 1, 64), gqa("nvfp4", 2, 1, 64)], ids=str)
def test_masks_and_sinks_across_stretches(backend, shape):
    """Requests end just before, at and after a flush, and each has a sink."""
    check_across_stretches(backend, shape, [16384, 16385, 33000], [1, 3, 2])


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("shape", [*EVERY_FORMAT, mla("nvfp4", 8)], ids=str)
def test_every_format_across_stretches(gpu_backend, shape, queries):
    check_across_stretches(gpu_backend, shape, [16384, 2200, 16385, 16600, 33000], [queries] * 5)


def check_across_stretches(backend, shape, kv_lens, query_lens):
    case = Case(backend, shape, kv_lens, query_lens)
    plant_sink(case, torch.tensor([0, *kv_lens[:-1]]).cumsum(0), 0.99999, 0, 2**14)
    case.q[:, ::2, -16:] /= 3  # rows that need no flush lie beside those that do
    case.q[torch.arange(len(case.q)) % 16 >= 4, :, -16:] = 0  # and so do whole warps
    case.write()
    case.check(splits=(1, None))
    case.check(splits=[1], window=20000, **case.options("sinks"))


def test_a_chunk_that_fills_the_gpu(gpu_backend):
    Repeated(gpu_backend, gqa("bf16", 8, 1, page=PAGE), 2112, 2**20).check_modes([{}])
