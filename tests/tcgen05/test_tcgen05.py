"""That the model catches faults, and that `auto` trusts no sm100 kernel which it has not tried."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import latens
from rewrite import NotModelledError, rewrite
from support.cases import BF16, FP16, Backend, Case, assert_same_bits, mla
from support.runtime import IS_SM100_MODEL, PLANTED

needs_sm100 = pytest.mark.skipif(
    all(backend != "sm100" for *_, backend in latens._core.gpus()), reason="needs a B200, or the model of one"
)
needs_model = pytest.mark.skipif(
    not (IS_SM100_MODEL and latens._core.gpus()), reason="needs a GPU, and the build of tests/tcgen05/run"
)
starts_slowly = pytest.mark.timeout(300, method="thread")

FAULTS = {
    "none": "right values",
    "wrong_stride": "wrong values",
    "wrong_scale_column": "wrong values",
    "stage_reused_early": "wrong values",
    "hopper_descriptor": "lacks Blackwell's version",
    "no_wait_for_mma": "columns that an MMA in flight still uses",
    "no_wait_for_stores": "before tcgen05.wait::st",
    "wrong_lanes": "outside its quarter of the lanes",
    "leak": "without freeing its tensor memory",
    "no_commit": "awaits parity 0 of the barrier at byte 13312",
}


@pytest.mark.gpu
@needs_model
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    result = subprocess.run([PLANTED, fault], capture_output=True, text=True, check=False, timeout=30)
    assert FAULTS[fault] in result.stdout
    assert result.returncode == (fault != "none")


@pytest.mark.parametrize(
    "instruction",
    [
        "tcgen05.mma.cta_group::2.kind::f16 [%r1], %rd1, %rd2, %r2, %p1;",
        "tcgen05.mma.cta_group::1.kind::tf32 [%r1], %rd1, %rd2, %r2, %p1;",
        "tcgen05.ld.sync.aligned.16x64b.x1.b32 {%r1}, [%r2];",
        "tcgen05.shift.cta_group::1.down [%r1];",
        "mbarrier.test_wait.parity.shared::cta.b64 %p1, [%r1], %r2;",
    ],
)
def test_a_form_that_is_not_modelled_is_refused(instruction):
    with pytest.raises(NotModelledError, match=instruction.split()[0]):
        rewrite(f".address_size 64\n.entry k()\n.maxntid 32\n{{\n{instruction}\n}}", ".address_size 64")


@pytest.mark.gpu
@needs_sm100
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_queries_of_any_spread_survive_their_split_into_4_bit_terms(dtype):
    case = Case(Backend("sm100", "cuda"), mla("nvfp4", dtype=dtype), [700, 40])
    case.q *= (3 * case.gaussian(*case.q.shape)).exp().clamp(max=3000).to(dtype) / 30
    out, lse = case.check(splits=(2, 1))
    case.q[0, 3, 100] = torch.inf
    spoiled = case.run(splits=1)
    assert spoiled[0][0, 3].isnan().all()
    spoiled[0][0, 3], spoiled[1][0, 3] = out[0, 3], lse[0, 3]
    assert_same_bits(spoiled, (out, lse))


@pytest.mark.parametrize(
    "name", ["portable", pytest.param("sm100", marks=needs_sm100)], ids=["plain", "sm100"]
)
@starts_slowly
def test_a_small_llama_s_greedy_tokens_on_a_forced_backend(tmp_path, monkeypatch, gpu, name):
    from support import checkpoints  # it imports transformers, which is slow

    monkeypatch.setenv("LATENS_BACKEND", name)
    folder = checkpoints.write(tmp_path, "llama3", intermediate_size=192)
    assert latens.Model.load(folder, device=gpu)._network.decoder(64).kernels[0].startswith(name)
    checkpoints.assert_greedy_tokens_are_the_best(folder, gpu)


# A verdict lasts as long as its process, so each story has one of its own.
PROLOGUE = """
import os, pytest, torch, latens
from support.cases import MLA_FORMATS, Backend, Case, gqa, mla, query_dtypes
from support.indexers import IndexCase, index
from support.gemm_cases import PAIRS, check, operands
auto = Backend("auto", "cuda")
def chosen(shape):
    case = Case(auto, shape, [70, 5])
    case.check()
    return case.plan().kernels[0].split("_")[0]
"""


def warnings_of(story, **environment):
    path = os.pathsep.join([str(PLANTED.parent.parent), str(Path(__file__).parent.parent)])
    result = subprocess.run(
        [sys.executable, "-c", PROLOGUE + story],
        env=os.environ | environment | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return [line for line in result.stderr.splitlines() if line.startswith("latens: warning")]


@pytest.mark.gpu
@needs_sm100
@starts_slowly
def test_every_family_passes_its_first_use_check():
    story = """
for format in MLA_FORMATS:
    for dtype in query_dtypes(format):
        assert chosen(mla(format, dtype=dtype)) == "sm100"
        if format != "fp8_block":
            assert all(chosen(gqa(format, dim=dim, dtype=dtype)) == "sm100" for dim in (64, 128, 256))
            assert chosen(gqa(format, dim=192, v_dim=128, dtype=dtype)) == "sm100"
            IndexCase(auto, index(format, dtype=dtype), [300], 200).check_blocks()
for pair in PAIRS:
    for tokens in (40, 100):
        check(auto, *operands(pair, tokens, 64, 256, "cuda"))
"""
    assert warnings_of(story) == []


@pytest.mark.gpu
@needs_model
@starts_slowly
def test_auto_warns_once_of_a_broken_kernel_and_avoids_it():
    story = """
for _ in range(2):
    assert chosen(mla("nvfp4")) == "portable"
    check(auto, *operands(("fp8", "fp8"), 100, 64, 256, "cuda"))
    IndexCase(auto, index("bf16"), [300], 200).check_blocks()
del os.environ["TCGEN05_BROKEN"]
assert chosen(mla("nvfp4")) == "portable"
assert chosen(mla("fp8")) == "sm100"
os.environ["LATENS_BACKEND"] = "sm100"
assert chosen(mla("nvfp4")) == "sm100"
os.environ["LATENS_BACKEND"] = "portable"
assert chosen(mla("fp8")) == "portable"
os.environ["LATENS_BACKEND"] = "sm90"
with pytest.raises(ValueError, match="LATENS_BACKEND must be auto, portable or sm100 on cuda:0, got sm90"):
    chosen(mla("fp8"))
"""
    warnings = warnings_of(story, TCGEN05_BROKEN="1")
    for warning, operation in zip(warnings, ["attention", "linear", "block scores"], strict=True):
        assert f"for {operation} failed its first-use check on cuda:0" in warning


@pytest.mark.gpu
@needs_model
@starts_slowly
def test_a_capture_before_the_check_neither_runs_it_nor_trusts_the_kernel():
    story = """
case = Case(auto, gqa(), [70, 5])
case.run(backend="portable")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = case.run()
graph.replay()
case.expected().check(*result)
del os.environ["TCGEN05_BROKEN"]
assert chosen(gqa()) == "sm100"
"""
    assert warnings_of(story, TCGEN05_BROKEN="1") == []


@pytest.mark.gpu
@needs_model
@starts_slowly
def test_a_check_that_finds_no_memory_is_tried_again():
    story = """
assert chosen(gqa()) == "portable"
del os.environ["TCGEN05_FULL"]
assert chosen(gqa()) == "sm100"
"""
    assert warnings_of(story, TCGEN05_FULL="1") == []


@pytest.mark.gpu
@needs_model
def test_other_blackwell_cards_do_without(monkeypatch):
    monkeypatch.setenv("TCGEN05_MINOR", "3")
    assert latens._core.gpus()[0][1:] == (103, "portable")
