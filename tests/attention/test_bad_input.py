"""Bad input raises a one-line error that names the argument and what came, and writes nothing."""

import math

import pytest
import torch

import latens
from support.cases import BF16, FP16, Backend, Case, assert_same_bits, fill, gqa, int32, memory_of, mla
from support.refusals import arguments_of, assert_attention_refuses, refused

ABSENT_BACKEND = "sm90" if any(backend == "sm100" for *_, backend in latens._core.gpus()) else "sm100"


BAD_ARGUMENTS = [
    ("q", lambda q: q[0], []),
    ("q", lambda q: q[..., :48], ["48"]),
    ("q", lambda q: q[:, :7], ["7"]),
    ("q", lambda q: q.to(FP16), ["float16"]),
    ("q", lambda q: q.double(), []),
    ("q", lambda q: q.repeat(1, 1, 2)[..., ::2], []),
    ("q", lambda q: q.tolist(), ["list"]),
    ("q", lambda q: None, []),
    ("cache", lambda cache: cache.k, ["Tensor"]),
    ("page_table", lambda table: table.long(), ["int32", "int64"]),
    ("page_table", lambda table: table[0], []),
    ("kv_lens", lambda lens: lens.long(), ["int32", "int64"]),
    ("kv_lens", lambda lens: lens.repeat(3), ["6"]),
    ("kv_lens", lambda lens: lens.tolist(), ["list"]),
    ("query_starts", lambda starts: starts[:2], ["2"]),
    ("query_starts", lambda starts: starts.float(), ["float32"]),
    ("scale", lambda _: None, []),
    ("scale", lambda _: "0.1", []),
    ("scale", lambda _: math.nan, ["nan"]),
    ("scale", lambda _: math.inf, ["inf"]),
    ("out", lambda out: out[:2], ["2"]),
    ("out", lambda out: out.to(FP16), ["float16"]),
    ("out", lambda out: out[:1].expand(3, -1, -1), []),
    ("out_dtype", lambda _: torch.int8, []),
    ("out_dtype", lambda _: torch.float32, ["float32"]),  # `out` is BF16
    ("splits", lambda _: 0, ["0"]),
    ("splits", lambda _: [2, -3], ["-3"]),
    ("splits", lambda _: [1, 2, 3], ["3"]),
    ("splits", lambda _: 1.5, []),
    ("backend", lambda _: "sm89", ["sm89"]),
    ("backend", lambda _: ABSENT_BACKEND, [ABSENT_BACKEND]),
]


@pytest.mark.parametrize(("name", "change", "words"), BAD_ARGUMENTS, ids=[row[0] for row in BAD_ARGUMENTS])
def test_attention_arguments(device, name, change, words):
    assert_attention_refuses(Case(Backend("auto", device), gqa(), [20, 5], [1, 2]), name, change, *words)


BAD_INDICES = [
    ("page_table", [[1, 99, 0], [2, 0, 0]], "99"),
    ("page_table", [[1, 2, 0], [-4, 0, 0]], "-4"),
    ("kv_lens", [20, -5], "-5"),
    ("kv_lens", [49, 5], "49"),
    ("query_starts", [0, 3, 2], "2"),
    ("query_starts", [0, 1, 44], "44"),
    ("query_starts", [-1, 1, 3], "-1"),
]


@pytest.mark.parametrize(("name", "values", "word"), BAD_INDICES, ids=[row[0] for row in BAD_INDICES])
def test_indices_are_checked(backend, monkeypatch, name, values, word):
    if backend.name != "cpu":
        monkeypatch.setenv("LATENS_CHECK", "1")
    case = Case(backend, gqa(), [20, 5], [1, 2])
    assert_attention_refuses(case, name, lambda _: int32(values, case.device), word)

    plan = case.plan()
    batch = {key: arguments_of(case)[key] for key in ("page_table", "kv_lens", "query_starts")}
    with refused(name, word):
        plan.update(**batch | {name: int32(values, case.device)})
    case.expected().check(*plan(case.q, case.cache, scale=case.scale))


def test_a_request_longer_than_max_query_len(backend, monkeypatch):
    monkeypatch.setenv("LATENS_CHECK", "1")
    with refused("max_query_len", "5"):
        Case(backend, gqa(), [20, 9], [1, 5]).plan(max_query_len=4)


def test_queries_must_divide_among_requests(backend):
    case = Case(backend, mla(), [20, 5], 2)
    case.q = case.q[:3]
    with refused("q", "3"):
        case.run()


def test_a_backend_of_the_other_device(backend):
    with refused("backend"):
        Case(backend, gqa(), [20]).run(backend="portable" if backend.name == "cpu" else "cpu")


@pytest.mark.parametrize("name", ["q", "page_table", "kv_lens", "query_starts", "out"])
def test_a_tensor_on_the_other_device(gpu, name):
    case = Case(Backend("auto", gpu), gqa(), [20, 5], [1, 2])
    assert_attention_refuses(case, name, torch.Tensor.cpu, "cpu")


@pytest.mark.parametrize(
    "name", ["window", "softcap", "sinks", "tree_mask", "blocks", "tokens", "shard", "q_scale"]
)
def test_no_argument_is_ignored(name):
    assert_attention_refuses(Case(Backend("cpu", "cpu"), gqa(), [20]), name, lambda _: "wrong")


@pytest.mark.parametrize("dim", [68, 592])
def test_head_dimensions_that_no_gpu_kernel_takes(gpu_backend, dim):
    with refused(str(dim)):
        Case(gpu_backend, gqa(dim=dim), [20]).run()


def test_keys_alone_cannot_be_attended_to(device):
    case = Case(Backend("auto", device), gqa(), [20])
    case.cache = latens.KVCache.wrap(case.cache.k, None, format="bf16")
    with refused("cache"):
        case.run()


@pytest.mark.parametrize("shape", [mla("nvfp4"), gqa("nvfp4")], ids=str)
def test_append_and_read_arguments(device, shape, monkeypatch):
    if device == "cuda":
        monkeypatch.setenv("LATENS_CHECK", "1")
    cache = fill(shape.cache(2, device))
    a, b = (
        torch.ones(3, *size, device=device) for size in ([(512,), (64,)] if shape.mla else [(2, 128)] * 2)
    )
    first, second = ("(a|latent)", "(b|rope)") if shape.mla else ("(a|k)", "(b|v)")
    slots, end = torch.arange(3, device=device), 2 * shape.page
    for words, arguments in [
        ([first, "48"], (a[..., :48], b, slots)),
        ([first], (a.int(), b, slots)),
        ([second, "2"], (a, b[:2], slots)),
        ([second], (a, None, slots)),
        (["slots", "float32"], (a, b, slots.float())),
        (["slots"], (a, b, slots[:, None])),
        (["slots", str(end)], (a, b, slots + end - 2)),
        (["distinct", "7", r"slots\[0\]", r"slots\[2\]"], (a, b, 7 - slots % 2)),
    ]:
        with refused(*words):
            cache.append(*arguments)
    with refused("method", "best"):
        cache.append(a, b, slots, method="best")
    with refused("slots", str(end)):
        cache.read(slots + end - 2)
    assert all((tensor.view(torch.uint8) == 0xFF).all() for tensor in memory_of(cache).values())


@pytest.mark.parametrize("value", [0.0, -1.0, math.inf, math.nan])
@pytest.mark.parametrize("name", ["scale", "k_scale", "v_scale", "q_scale"])
def test_a_scale_s_tensor_is_checked_when_it_is_used(device, monkeypatch, name, value):
    if device == "cuda":
        monkeypatch.setenv("LATENS_CHECK", "1")
    case = Case(Backend("auto", device), mla("nvfp4") if name == "scale" else gqa("fp8"), [20])
    plan, before = case.plan(), [tensor.clone() for tensor in memory_of(case.cache).values()]
    scale = torch.tensor([value] if name == "scale" else [1, value], device=device)
    if name == "q_scale":
        case.q = case.q.to(torch.float8_e4m3fn)
        calls = [lambda: case.run(q_scale=scale)]
    else:
        setattr(case.cache, name, scale)
        calls = [case.write, case.run, lambda: case.cache.read(case.slots)]
        calls.append(lambda: plan(case.q, case.cache, scale=1.0))
    if name == "k_scale":
        calls.append(lambda: latens.block_scores(case.q, case.cache, *case.batch))
    for call in calls:
        with refused(name, "positive", f"{value:g}"):
            call()
    assert_same_bits(memory_of(case.cache).values(), before)


def zeros(*size, dtype=torch.uint8):
    return torch.zeros(size, dtype=dtype)


CODES = zeros(2, 16, 2, 64), zeros(2, 16, 2, 64)
SCALES = zeros(2, 16, 2, 8)
BAD_CACHES = [
    (["format", "int4"], lambda: latens.MLACache(2, 16, format="int4")),
    (["num_pages", "-1"], lambda: latens.MLACache(-1, 16)),
    (["page_size", "0"], lambda: latens.MLACache(2, 0)),
    (["page_size"], lambda: latens.MLACache(2, 1.5)),
    (["latent_dim", "100"], lambda: latens.MLACache(2, 16, latent_dim=100, format="nvfp4")),
    (["scale", "0"], lambda: latens.MLACache(2, 16, format="fp8", scale=0.0)),
    (["scale", "nan"], lambda: latens.MLACache(2, 16, format="fp8", scale=math.nan)),
    (["scale"], lambda: latens.MLACache(2, 16, format="bf16", scale=2.0)),
    (["kv_heads", "0"], lambda: latens.KVCache(2, 16, 0, 64)),
    (["(head_dim|k)", "72"], lambda: latens.KVCache(2, 16, 2, 72, format="nvfp4")),
    (["fp8_block"], lambda: latens.KVCache(2, 16, 2, 128, format="fp8_block")),
    (["mxfp4", "v_dim"], lambda: latens.KVCache(2, 16, 2, 128, format="mxfp4")),
    (["mxfp4", "KVCache"], lambda: latens.MLACache(2, 16, format="mxfp4")),
    (["mxfp4", "KVCache"], lambda: latens.MLACache.wrap(zeros(2, 16, 272), format="mxfp4")),
    (["head_dim", "32", "48"], lambda: latens.KVCache(2, 16, 1, 48, v_dim=0, format="mxfp4")),
    (["k_scale", "mxfp4"], lambda: latens.KVCache(2, 16, 1, 64, v_dim=0, format="mxfp4", k_scale=2.0)),
    (
        ["k_block_scales", "4", "8"],
        lambda: latens.KVCache.wrap(CODES[0], None, format="mxfp4", k_block_scales=SCALES),
    ),
    (["k_scale", "3"], lambda: latens.KVCache(2, 16, 2, 64, format="fp8", k_scale=torch.ones(3))),
    (["v_scale", "-1"], lambda: latens.KVCache(2, 16, 2, 64, format="fp8", v_scale=-1.0)),
    (["data", "352", "368"], lambda: latens.MLACache.wrap(zeros(2, 16, 368), format="nvfp4")),
    (["data"], lambda: latens.MLACache.wrap(zeros(32, 352), format="nvfp4")),
    (["data", "float16"], lambda: latens.MLACache.wrap(zeros(2, 16, 576, dtype=FP16), format="bf16")),
    (["v", "3"], lambda: latens.KVCache.wrap(CODES[0], zeros(3, 16, 2, 64), format="fp8")),
    (["k"], lambda: latens.KVCache.wrap(zeros(2, 16, 2, 64, dtype=BF16), CODES[1], format="fp8")),
    (["k_block_scales"], lambda: latens.KVCache.wrap(*CODES, format="nvfp4", v_block_scales=SCALES)),
    (["k_block_scales"], lambda: latens.KVCache.wrap(*CODES, format="fp8", k_block_scales=SCALES)),
    (["interleaved_v_scales"], lambda: latens.KVCache.wrap(*CODES, format="fp8", interleaved_v_scales=True)),
    (
        ["v_block_scales", "4"],
        lambda: latens.KVCache.wrap(
            *CODES, format="nvfp4", k_block_scales=SCALES, v_block_scales=SCALES[..., :4]
        ),
    ),
]


@pytest.mark.parametrize(("words", "make"), BAD_CACHES, ids=[row[0][0] for row in BAD_CACHES])
def test_cache_arguments(words, make):
    with refused(*words):
        make()
