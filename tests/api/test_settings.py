"""Every operation gives the same bits in any thread, and under any of torch's global settings."""

import contextlib
import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import latens
from latens.integrations.transformers import LatensCache
from support import checkpoints
from support.cases import BF16, FP16, Backend, Case, assert_same_bits, gqa, int32, mla, poisoned_allocations
from support.indexers import IndexCase, index


def one_attention(shape, queries, device):
    case = Case(Backend("auto", device), shape, [300, 140], queries)
    return lambda: latens.attention(case.q, case.cache, *case.batch, scale=0.1)


def planned(shape, queries, device):
    """The call alone, which allocates nothing, and so is the thread's first to need CUDA."""
    case = Case(Backend("auto", device), shape, [300, 140], queries)
    plan, outputs = case.plan(), case.outputs()
    return lambda: plan(case.q, case.cache, scale=0.1, **outputs)


def planning(device):
    case = Case(Backend("auto", device), gqa("fp8"), [300, 140])

    def run():
        plan = latens.plan(case.q, case.cache, *case.batch)
        plan.update(*case.batch)
        return plan(case.q, case.cache, scale=0.1)

    return run


def caches(device):
    k, slots = torch.randn(5, 2, 64, device=device), torch.arange(5, device=device)

    def run():
        per_head = latens.KVCache(1, 8, 2, 64, format="nvfp4", device=device)
        latent = latens.MLACache(1, 8, format="fp8", latent_dim=64, device=device)
        per_head.append(k, k, slots)
        latent.append(k[:, 0], k[:, 1], slots)
        return *per_head.read(slots), *latent.read(slots)

    return run


def varlen_and_merge(device):
    q, starts = torch.randn(150, 2, 64, dtype=BF16, device=device), int32([0, 150], device)

    def run():
        parts = [latens.varlen_attention(q, q, q, starts, starts, scale=scale) for scale in (0.1, 0.2)]
        return latens.merge(*zip(*parts, strict=True))

    return run


def both_forms_of_mla(device):
    case = Case(Backend("auto", device), mla("fp8", 2), [300, 140], [1, 140])
    w = (case.gaussian(2, 128, 512) / 20).to(BF16)
    return lambda: latens.mla(
        case.q[..., :128], case.q[..., 512:], case.cache, w, w.mT, *case.batch, scale=0.1
    )


def selections(device):
    case = IndexCase(Backend("auto", device), index(), [300, 140], [1, 140])
    return lambda: (
        latens.select_blocks(case.q, case.cache, *case.batch, k=2),
        latens.select_tokens(case.q, case.weights, case.cache, *case.batch, k=9),
        latens.topk(latens.block_scores(case.q, case.cache, *case.batch), 2),
    )


def product(tokens, device):
    x = torch.randn(tokens, 512, dtype=BF16, device=device)
    w, out = latens.quantize(torch.randn(128, 512, device=device), "nvfp4"), x.new_empty(tokens, 128)
    return lambda: [latens.linear(x, w, out=out)]


def quantizing(device):
    x = torch.randn(4, 64, device=device)
    options = [("fp8", None), ("mxfp4", None), ("nvfp4", None), ("nvfp4", 0.5)]
    return lambda: [latens.quantize(x, format, global_scale=g).dequantize() for format, g in options]


OPERATIONS = {
    "attention": functools.partial(one_attention, gqa("nvfp4"), [1, 140]),
    "planned_decode": functools.partial(planned, mla("nvfp4"), 1),
    "planned_prefill": functools.partial(planned, gqa("bf16"), 140),
    "planning": planning,
    "caches": caches,
    "varlen_and_merge": varlen_and_merge,
    "mla": both_forms_of_mla,
    "selections": selections,
    "gemv": functools.partial(product, 1),
    "gemm": functools.partial(product, 200),
    "quantize": quantizing,
}


def in_a_new_thread(run, _=None):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def deterministic():
    with poisoned_allocations():
        torch.use_deterministic_algorithms(True)
        yield


def under(setting):
    def call(run, device):
        with setting(device):
            return run()

    return call


SETTINGS = {
    "new_thread": in_a_new_thread,
    "default_device": under(lambda device: torch.device("meta" if device == "cpu" else device)),
    "default_float64": under(lambda _: default_dtype(torch.float64)),
    "default_bfloat16": under(lambda _: default_dtype(BF16)),
    "deterministic": under(lambda _: deterministic()),
    "autocast": under(lambda device: torch.autocast(device, FP16)),
    "inference_mode": under(lambda _: torch.inference_mode()),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_operations(device, operation, setting):
    run = OPERATIONS[operation](device)
    expected = [result.clone() for result in run()]
    assert_same_bits(SETTINGS[setting](run, device), expected)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 768}
    return checkpoints.write(tmp_path_factory.mktemp("model"), "llama3", **sizes)


def generated(model):
    run = model.generate("A prompt.", 8, seed=1)
    list(run)
    return run.token_ids


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_model(folder, device, setting):
    def run():
        return generated(latens.Model.load(folder, "nvfp4", "fp8", device))

    assert SETTINGS[setting](run, device) == run()


def test_transformers_with_a_default_device(folder, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="latens").to(device)
    ids = torch.tensor([checkpoints.some_ids(9)], device=device)

    @torch.no_grad()
    def run():
        return [model(ids, past_key_values=LatensCache()).logits]

    assert_same_bits(SETTINGS["default_device"](run, device), run())


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def test_a_thread_with_no_context_is_left_with_none(gpu):
    """The runtime calls that thread's device 0. Going back to it would make a context on GPU 0."""
    run = OPERATIONS["planned_decode"](gpu)
    assert in_a_new_thread(lambda: (run(), current_context())[1]) is None
    before = current_context()
    run()
    assert current_context() == before


def test_a_generation_goes_from_thread_to_thread(folder, gpu):
    model = latens.Model.load(folder, device=gpu)
    run = model.generate("A prompt.", 8, seed=1)
    while in_a_new_thread(lambda: next(run, None)) is not None:
        pass
    assert run.token_ids == generated(model)
