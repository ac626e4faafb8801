"""The registered operations: torch's own checks of each, and whole graphs under torch.compile."""

import pytest
import torch

import latens
from latens.compat import flash_attn, flash_mla
from support import entries
from support.cases import Backend, assert_same_bits, fill, gqa, int32, memory_of, mla
from support.drop_ins import by_request, case_on, packed, starts_of
from support.transforms import TransformedCase


def as_bytes(cache):
    """opcheck compares tensors by arithmetic, which torch lacks for 8-bit floats."""
    for name, tensor in memory_of(cache).items():
        setattr(cache, name, tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor)
    return cache


def small(device, shape, **options):
    case = case_on(device, shape, [150, 40], [1, 9], unused=0, **options)
    as_bytes(case.cache)
    return case


def caches(device):
    case = small(device, gqa("nvfp4"), scales=(torch.tensor([0.5], device=device), 2.0))

    def work():
        case.cache.append(case.k, case.v, case.slots)
        return case.cache.read(case.slots)

    return work


def attention(device):
    case, latent = small(device, gqa("fp8")), small(device, mla("nvfp4"))
    options = case.options("window", "softcap", "sinks", "tree_mask")
    tokens, pair = int32([[3, 0, -1]] * 10, device), latent.q.tensor_split([512], 2)
    return lambda: (
        *latens.attention(
            case.q, case.cache, *case.batch, scale=0.1, splits=[2, 1], shard=(0, 2, 4), **options
        ),
        *latens.attention(pair, latent.cache, *latent.batch, scale=0.1, tokens=tokens, splits=2),
    )


def transforms_and_extra_caches(device):
    case, other = (
        TransformedCase(Backend("auto", device), gqa("nvfp4"), [150, 40], [1, 9]),
        small(device, gqa()),
    )
    as_bytes(case.cache)
    extra = [latens.Extra(other.cache, other.table, other.lens, window=8)]
    plan = case.plan(extra=extra)

    def work():
        case.cache.append(case.k, case.v, case.slots)
        plan.update(*case.batch, extra=[(other.table, other.lens)])
        return (
            *latens.attention(case.q, case.cache, *case.batch, scale=0.1, extra=extra),
            *plan(case.q, case.cache, scale=0.1, extra=[other.cache]),
        )

    return work


def varlen_and_merge(device):
    case = small(device, gqa())
    operands = case.q, *packed(case), case.starts, starts_of(case.kv_lens, device)

    def work():
        first, second = (latens.varlen_attention(*operands, scale=scale) for scale in (0.1, 0.2))
        return latens.merge([first[0], second[0]], [first[1], second[1]], out_dtype=torch.float32)

    return work


def plans(device):
    case = small(device, gqa())
    plan, shorter = case.plan(), case.lens - 20

    def work():
        plan.update(case.table, shorter, case.starts)
        first = plan(case.q, case.cache, scale=0.1)
        plan.update(*case.batch)
        return *first, *plan(case.q, case.cache, scale=0.1)

    return work


def selection(device):
    case = small(device, gqa(kv_heads=1))
    weights, batch = case.gaussian(10, 8), (case.cache, *case.batch)
    return lambda: (
        latens.topk(latens.block_scores(case.q, *batch, block_size=32), 3, keep_first=1),
        latens.token_scores(case.q, weights, *batch),
        latens.select_blocks(case.q, *batch, k=3, block_size=16, groups=2),
        latens.select_tokens(case.q, weights, *batch, k=7),
    )


def weights(device):
    torch.manual_seed(0)
    x, w = (torch.randn(shape).to(device, torch.bfloat16) for shape in [(2, 3, 128), (64, 128)])

    def work():
        quantized = latens.quantize(w, "mxfp4")
        return latens.linear(x, quantized, activation="swiglu"), latens.linear(x, w), quantized.dequantize()

    return work


def serving(device):
    case, x = small(device, gqa()), torch.linspace(-1, 2, 2 * 768, device=device).view(2, 768)
    numbers, frequencies = torch.arange(3, device=device), torch.ones(64, device=device)

    def work():
        residual = x.clone()
        heads = latens.rms_norm(x, x[0], residual=residual).view(2, 6, 128)
        q, k, v = (part.clone() for part in heads.split(2, 1))
        latens.rope_append(q, k, v, case.cache, numbers[:2], numbers[1:], frequencies)
        case.cache.copy_pages(numbers[:1], numbers[2:])
        return (
            q,
            residual,
            latens.sample(x, numbers[:2], numbers[1:], top_k=5),
            *case.cache.read(numbers + 32),
        )

    return work


def entry_attention(device):
    return entries.Case(
        Backend("auto", device), 3, 8, [((584, "page"), 64, 128), ((288, "entry"), 2, 200)]
    ).run


WORKS = [
    caches,
    attention,
    entry_attention,
    transforms_and_extra_caches,
    varlen_and_merge,
    plans,
    selection,
    weights,
    serving,
]


def calls_of(work):
    """Each registered operation that `work` becomes, with its real arguments."""
    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "latens":
                calls.append((target, args))
            return super().call_function(target, args, kwargs)

    torch.compile(work, backend=lambda graph, _: Recorder(graph).run, fullgraph=True)()
    return calls


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_every_operation_passes_opcheck(device):
    checked = set()
    for make in WORKS:
        work = make(device)  # which keeps a plan alive
        for operation, arguments in calls_of(work):
            torch.library.opcheck(operation, arguments)
            checked.add(operation.name())
    assert checked == {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("latens::")}


@pytest.mark.parametrize("make", WORKS)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_whole_graph_gives_the_same_bits(device, make, dynamic):
    work = make(device)
    assert_same_bits(torch.compile(work, backend="aot_eager", fullgraph=True, dynamic=dynamic)(), work())


def test_inductor_writes_an_engines_buffer_in_place(device):
    """K and V are views of one buffer, wrapped inside the graph."""
    case = small(device, gqa("fp8"))
    buffer = torch.zeros(*case.cache.k.shape[:3], 256, dtype=torch.float8_e4m3fn, device=device)
    fill(case.cache).append(case.k, case.v, case.slots)
    plan = case.plan()

    def layer(q, buffer):
        cache = latens.KVCache.wrap(buffer[..., :128], buffer[..., 128:], format="fp8")
        cache.append(case.k, case.v, case.slots)
        plan.update(*case.batch)
        return plan(q, cache, scale=case.scale)

    assert_same_bits(torch.compile(layer, fullgraph=True)(case.q, buffer), case.run())
    assert torch.equal(
        buffer.view(torch.uint8).flatten(0, 1)[case.slots, :, 128:], case.cache.v.flatten(0, 1)[case.slots]
    )


def test_mla_and_drop_ins(device):
    case, dense = case_on(device, mla(), [150, 0], 2), case_on(device, gqa(), [40, 40], 40)
    w_uk, w_uv = (case.gaussian(*shape).bfloat16() / 16 for shape in [(16, 128, 512), (16, 512, 128)])
    (metadata, _), qkv = (
        flash_mla.get_mla_metadata(),
        [by_request(dense, x) for x in (dense.q, *packed(dense))],
    )

    def work():
        operands = by_request(case), case.cache.data[:, :, None], case.table, case.lens
        return (
            *latens.mla(case.q[..., :128], case.q[..., 512:], case.cache, w_uk, w_uv, *case.batch, scale=0.1),
            *flash_mla.flash_mla_with_kvcache(*operands, 512, metadata, causal=True),
            flash_attn.flash_attn_func(*qkv, causal=True),
        )

    assert_same_bits(torch.compile(work, backend="aot_eager", fullgraph=True)(), work())


def test_a_drop_in_that_appends_checks_first(device):
    q, pad = torch.ones(2, 2, 2, 16, dtype=torch.bfloat16, device=device), int32([1, 3], device)
    k, v = q.new_zeros(2, 8, 2, 16), q.new_zeros(2, 8, 2, 16)

    def work(queries):
        return flash_attn.flash_attn_with_kvcache(queries, k, v, q, q, cache_seqlens=3, cache_leftpad=pad)

    compiled = torch.compile(work, backend="aot_eager", fullgraph=True, dynamic=False)
    with pytest.raises(ValueError, match="multiple of the cache's 2 kv_heads"):
        compiled(q[:, :, :1])
    assert not k.any()
    assert_same_bits([compiled(q)], [work(q)])


def test_bad_input_is_refused_as_the_graph_runs():
    case = small("cpu", gqa())
    work = torch.compile(
        lambda lens: latens.attention(case.q, case.cache, case.table, lens, case.starts, scale=1.0),
        backend="aot_eager",
        fullgraph=True,
    )
    with pytest.raises(ValueError, match=r"attention: kv_lens\[0\] must be from 0"):
        work(case.lens + 1000)
