"""One small call of each kernel family, to repeat or to run under a sanitizer."""

import pytest

import latens
from support import entries, sparse_cases
from support.cases import Case, gqa, join_records, mla
from support.gemm_cases import operands
from support.indexers import IndexCase, index
from support.transforms import TransformedCase


def attending(shape, kv_lens, query_lens=1, sparse=False, fp8_products=False, kind=Case):
    def prepare(backend):
        case = kind(backend, shape, kv_lens, query_lens)
        case.share(1, 0, 32)
        options = {"scale": case.scale, "backend": backend.name, "fp8_products": fp8_products}
        options |= sparse_cases.draw(case, 4, 64) if sparse else {}
        return lambda: latens.attention(case.q, case.cache, *case.batch, **options)

    return prepare


def joined_case(*arguments):
    case = TransformedCase(*arguments)
    join_records(case.cache, by_head=True)
    return case


def attending_entries(tokens):
    def prepare(backend):
        if backend.name == "sm100":
            pytest.skip("sm100 takes no entries")
        return entries.Case(backend, tokens, 24, [((584, "page"), 64, 128), ((288, "entry"), 2, 300)]).run

    return prepare


def multiplying(pair, tokens):
    def prepare(backend):
        x, w = operands(pair, tokens, 512, 2048, backend.device)
        return lambda: [latens.linear(x, w, backend=backend.name)]

    return prepare


def selecting(backend):
    case = IndexCase(backend, index("fp8_block", 16), [20_000, 70], [1, 8])
    return lambda: [latens.select_tokens(case.q, case.weights, case.cache, *case.batch, k=64)]


WORK = {
    "mla": attending(mla("nvfp4"), [3000, 700, 1]),
    "wide_mla": attending(mla("bf16", 128), [900, 130]),
    "gqa": attending(gqa("fp8"), [3000, 700, 1]),
    "mla_in_fp8": attending(mla("nvfp4"), [3000, 700, 1], fp8_products=True),
    "wide_mla_in_fp8": attending(mla("fp8", 128), [900, 130], fp8_products=True),
    "gqa_in_fp8": attending(gqa("nvfp4"), [3000, 700, 1], fp8_products=True),
    "fitted_gqa_in_fp8": attending(gqa("nvfp4"), [3000, 1], fp8_products=True, kind=TransformedCase),
    "joined_gqa_in_fp8": attending(gqa("nvfp4"), [3000, 1], fp8_products=True, kind=joined_case),
    "fitted_mla_in_fp8": attending(mla("nvfp4", 64), [900, 130], fp8_products=True, kind=TransformedCase),
    "mixed_in_fp8": attending(gqa("nvfp4"), [1700, 900], [300, 1], fp8_products=True, kind=TransformedCase),
    "mixed": attending(gqa("nvfp4"), [700, 900], [300, 1]),
    "sparse": attending(gqa(), [700, 600], [500, 1], sparse=True),
    "entries": attending_entries(270),
    "split_entries": attending_entries(3),
    "selection": selecting,
    "one_token": multiplying(("bf16", "nvfp4"), 1),
    "some_tokens": multiplying(("bf16", "nvfp4"), 16),
    "fp8": multiplying(("fp8", "fp8"), 200),
}
