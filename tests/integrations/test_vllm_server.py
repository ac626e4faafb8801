"""`vllm serve` as a user starts it, with its own processes. On a GPU it also compiles and captures graphs."""

import importlib.util
import itertools
import json
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch

import latens
from support import engines, entries, sparse_models
from support.vllm_server import Server

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vllm"),
    pytest.mark.timeout(900),
]
BACKENDS = {"real": ("LATENS", "FLASH_ATTN"), "mla": ("LATENS_MLA", "FLASHMLA")}
# Of the mean error in a token's log-probability. Attention to the wrong keys gives several nats.
BOUNDS = {"auto": 0.06, "fp8": 0.15, "fp8_ds_mla": 0.15, "nvfp4": 0.3, "nvfp4_ds_mla": 0.3}


@pytest.fixture
def model(kind, real_model, tmp_path):
    if kind == "real":
        return real_model
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    tokenizer.save_pretrained(tmp_path / kind)
    return engines.small_model(tmp_path / kind, kind, len(tokenizer))


@pytest.fixture
def serve(gpu, model, tmp_path):
    """Only sizes are given, so that several servers fit on one card."""

    def start(backend, cache, *flags):
        sizes = "--max-model-len", 1024, "--max-num-seqs", 32, "--gpu-memory-utilization", 0.02
        chosen = "--attention-backend", backend, "--kv-cache-dtype", cache, "--dtype", "bfloat16"
        log = tmp_path / f"{backend}.log"
        return Server(model, [*sizes, "--kv-cache-memory-bytes", 2**29, *chosen, *flags], log)

    return start


def mean_error(model, answers):
    return engines.errors_of(model, answers, "cuda").mean().item()


def until_they_part(one, other):
    """How far apart two answers' log-probabilities are, for as long as their tokens are the same."""
    steps = itertools.takewhile(lambda step: step[0] == step[2], zip(*one[1:], *other[1:], strict=True))
    return [abs(first - second) for _, first, _, second in steps]


def as_deepseek_v2(model, folder):
    """The same network. vLLM takes any DeepSeek-V3 draft for a layer of multi-token prediction."""
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "deepseek_v2", "architectures": ["DeepseekV2ForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_healthy(server):
    assert server.metric("prefix_cache_hits_total") > 0
    assert "ERROR" not in server.serving_log
    assert "Traceback" not in server.serving_log


def answers_on_the_cpu(
    folder, backend, *flags, prefix=40, rest=30, main="support.vllm_cpu_main", **environment
):
    flags = ["--block-size", 16, "--worker-cls", "support.vllm_cpu_worker.Worker", *flags]
    flags += ["--attention-backend", backend, "--dtype", "float32", "--skip-tokenizer-init"]
    flags += ["--enforce-eager", "--max-model-len", 256, "--max-num-seqs", 4]
    flags += ["--kv-cache-memory-bytes", 2**26]
    # What the wheel's lack of CPU kernels needs, with that worker.
    flags += ["--compilation-config", '{"custom_ops": ["none"]}']
    flags += ["--kernel-config", '{"enable_jit_warmup": false}']
    cpu = {
        "VLLM_TARGET_DEVICE": "cpu",
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",  # or each rank compiles C++ for the embedding's mask
    }
    with Server(folder, flags, Path(folder).with_name("log"), cpu | environment, main) as server:
        server.wait()
        answers = [
            server.complete(ids, 3) for ids in itertools.chain(*engines.rounds_of_prompts(prefix, rest))
        ]
        assert_healthy(server)
        assert "(Worker" in server.log, "the model did not run in a child process"
    return answers


def test_the_cpu_platform_with_its_child_processes(tmp_path):
    folder = engines.small_model(tmp_path / "model", "windows")
    answers = answers_on_the_cpu(folder, "LATENS", main="vllm.entrypoints.cli.main")  # which spawns them
    assert engines.error_of(folder, answers) < 1e-4


@pytest.mark.parametrize("parallel", ["tensor", "pipeline"])
def test_two_cpu_ranks_fit_their_caches_together(tmp_path, parallel):
    folder, file = engines.hard_model(tmp_path / "model", "biased"), tmp_path / "statistics"
    flags = f"--{parallel}-parallel-size", 2, "--kv-cache-dtype", "fp8"
    answers = answers_on_the_cpu(folder, "LATENS", *flags, LATENS_STATISTICS=str(file))
    means = [x for name, x in safetensors.torch.load_file(file).items() if name.endswith("key_mean")]
    assert [(x.shape, x[:, 31].min() > 90) for x in means] == [((2, 64), True)] * 2
    assert engines.errors_of(folder, answers).mean() < BOUNDS["fp8"]


@pytest.mark.parametrize(("kind", "interleave"), [("one_kv_head", 1), ("mla", 4)])
def test_two_cpu_ranks_hold_a_shard_of_each_context(tmp_path, kind, interleave):
    """The long prompt has cached pages and comes in chunks, so MLA's prefill gathers both ranks' keys."""
    folder, backend = (
        engines.small_model(tmp_path / "model", kind),
        "LATENS_MLA" if kind == "mla" else "LATENS",
    )
    flags = ["--tensor-parallel-size", 2, "--decode-context-parallel-size", 2]
    flags += ["--cp-kv-cache-interleave-size", interleave, "--max-num-batched-tokens", 70]
    assert engines.error_of(folder, answers_on_the_cpu(folder, backend, *flags, rest=130)) < 1e-4


def test_two_cpu_ranks_hold_a_shard_of_a_sparse_context(tmp_path, monkeypatch):
    served, reference = sparse_models.checkpoints_of(tmp_path, "glm5")
    sparse_models.draw_transformers_selection(monkeypatch)
    flags = ["--tensor-parallel-size", 2, "--decode-context-parallel-size", 2, "--block-size", 64]
    flags += ["--worker-cls", "support.vllm_sparse_worker.Worker", "--max-num-batched-tokens", 70]
    answers = answers_on_the_cpu(served, "LATENS_MLA", *flags, prefix=130)
    assert engines.error_of(reference, answers) < 1e-4


@pytest.mark.parametrize("kind", BACKENDS)
def test_a_bf16_cache_matches_vllms_own_backend(serve, model, kind, record_property):
    with serve(BACKENDS[kind][0], "auto") as server, serve(BACKENDS[kind][1], "auto") as peer:
        ours, theirs = server.wait().load(0), peer.wait().load(0)
        assert_healthy(server)
    # Rounding is what parts vLLM's own backend from float32. Answers can be compared until it parts them.
    rounding = mean_error(model, theirs)
    differences = [*itertools.chain(*map(until_they_part, ours, theirs))]
    error, difference = mean_error(model, ours), torch.tensor(differences).mean().item()
    record_property("errors", {"ours": error, "theirs": rounding, "between": difference})
    assert len(differences) > 4 * len(ours)
    assert error < 1.25 * rounding
    assert difference < 2 * rounding


@pytest.mark.parametrize(
    ("kind", "cache"),
    [
        *itertools.product(["deepseek_v32", "glm5", "kimi"], ["auto", "fp8_ds_mla", "nvfp4_ds_mla"]),
        *itertools.product(["minimax_m3"], ["auto", "fp8", "nvfp4"]),
    ],
)
def test_a_sparse_model_with_its_indexer(gpu, tmp_path, kind, cache, record_property):
    """Rounding changes a few of a token's 256 selected keys, so the bound is on the median."""
    served, reference = sparse_models.checkpoints_of(tmp_path, kind, selected=256, recurrent=True)
    flags = ["--attention-backend", "LATENS" if kind == "minimax_m3" else "LATENS_MLA"]
    flags += ["--kv-cache-dtype", cache, "--dtype", "bfloat16", "--skip-tokenizer-init"]
    flags += ["--max-num-seqs", 8, "--gpu-memory-utilization", 0.05, "--kv-cache-memory-bytes", 2**29]
    rounds, environment = engines.rounds_of_prompts(300, 400), {}
    if kind == "kimi":  # its pages are as large as its recurrent state, which takes up to 896 tokens
        rounds = engines.rounds_of_prompts(900, 80)
        environment["VLLM_TRITON_FORCE_FIRST_CONFIG"] = "1"  # tuning the recurrent kernels takes minutes
    with Server(served, flags, tmp_path / "log", environment) as server:
        server.wait()
        answers = [server.complete(ids, 32) for ids in itertools.chain(*rounds)]
        assert_healthy(server)
    record_property("error", error := engines.errors_of(reference, answers, "cuda").median().item())
    assert error < BOUNDS[cache]


def distances_between(server, peer):
    """Both get the same requests in the same order, so both find the same prefixes in their caches.

    After a hit V4.1 rebuilds its windows from the last 128 tokens alone, which moves this model by 0.5 nats.
    """
    ids = torch.randint(100, 500, (17, 700), generator=torch.Generator().manual_seed(0)).tolist()
    lengths = 3, 400, 2, 51, 120, 277, 18, 333
    fresh = [row[:length] for row, length in zip(ids, (303, 5, 700, 127, 60, 511, 250, 640), strict=False)]
    cached = [ids[0][:300] + row[:length] for row, length in zip(ids[8:], lengths, strict=False)]

    def answers(one):
        return [one.complete(prompt, 24) for prompt in fresh + cached], torch.tensor(one.score(ids[-1]))

    with ThreadPoolExecutor() as pool:  # each compiles kernels for its first requests
        (ours, our_scores), (theirs, their_scores) = pool.map(answers, [server, peer])
    steps = [*map(until_they_part, ours, theirs)]
    return {
        "prefill": (our_scores - their_scores).abs().tolist(),
        "first_token": [x for row in steps for x in row[:1]],
        "decode": [x for row in steps[: len(fresh)] for x in row[1:]],
        "decode_after_a_hit": [x for row in steps[len(fresh) :] for x in row[1:]],
    }


@pytest.mark.parametrize(
    ("kind", "cache", "record", "bound"),
    [
        ("deepseek_v41", "auto", 288, 0.2),
        ("deepseek_v41", "fp8", 584, 0.1),
        ("deepseek_v4", "auto", 584, 0.1),
    ],
    ids=["v41_288", "v41_584", "v4_584"],
)
def test_compressed_entries_match_vllms_own_backend(
    gpu, tmp_path, kind, cache, record, bound, record_property
):
    """In an imitation of this model, rounding gives about half the bound, and a lost page 0.4 nats."""
    folder = sparse_models.entry_config(tmp_path, kind)
    flags = ["--load-format", "seeded", "--dtype", "bfloat16"]
    flags += ["--skip-tokenizer-init", "--language-model-only"]
    flags += ["--gpu-memory-utilization", 0.05, "--kv-cache-memory-bytes", 2**29, "--max-num-seqs", 4]
    # TileLang takes 20 s for each variant of mHC. Larger batches need more, and the warm-up compiles all.
    flags += ["--max-num-batched-tokens", 128, "--kernel-config", '{"enable_jit_warmup": false}']

    def start(name, extension, *own):
        own = *own, "--worker-extension-cls", f"support.{extension}.Extension"
        return Server(folder, [*flags, *own], tmp_path / f"{name}.log", {"VLLM_SERVER_DEV_MODE": "1"})

    reference = "vllm_nvfp4_entries" if record == 288 else "vllm_seeded_loader"
    ours = "--attention-backend", "LATENS_MLA", "--kv-cache-dtype", cache
    with (
        start("ours", "vllm_seeded_loader", *ours) as server,
        start("theirs", reference, "--kv-cache-dtype", "fp8") as peer,
    ):
        distances = distances_between(server.wait(), peer.wait())
        means = {name: torch.tensor(x).mean().item() for name, x in distances.items()}
        for name, x in distances.items():
            median = statistics.median(x or [None])
            record_property(name, {"tokens": len(x), "mean": means[name], "median": median})
        assert_healthy(server)
        assert server.metric("prefix_cache_hits_total") == peer.metric("prefix_cache_hits_total")
        assert server.ask_worker("entry_bytes") == [record] * 2
    assert all(mean < bound for mean in means.values()), means
    assert min(len(distances["decode"]), len(distances["decode_after_a_hit"])) >= 12, "they part at once"


def test_vllms_writer_of_288_bytes_gives_the_same_bytes(gpu, monkeypatch):
    from vllm.models.deepseek_v41.common.ops import fused_compress_quant_cache as theirs

    from support import triton_e2m1

    if torch.cuda.get_device_capability()[0] < 10:
        monkeypatch.setattr(theirs, "_fp32x2_to_fp4x2", triton_e2m1.pack)
    values, slots = entries.entries(256, "cuda"), torch.randperm(256).cuda()
    positions, unturned = torch.zeros_like(slots), torch.tensor([[1.0] * 32 + [0.0] * 32]).cuda()
    ours = latens.EntryCache(4, 64, record_bytes=288, device="cuda")
    ours.append(values, None, slots)
    pages = torch.zeros(4, 64, 288, dtype=torch.uint8, device="cuda")
    theirs.rope_quant_insert(values, positions, unturned, pages, slots, 1)
    assert torch.equal(ours.data, pages)


def test_the_references_rounding_is_that_of_the_288_byte_record():
    values = torch.cat([entries.entries(256, "cpu") * size for size in (0, 2**-8, 1, 2**10)])
    held = entries.decode(torch.cat(entries.encode(values, 288), 1)[:, None], "entry")
    assert torch.equal(sparse_models.through_nvfp4(values).double(), held)


@pytest.mark.parametrize(("kind", "cache"), [("real", "fp8"), ("mla", "fp8"), ("mla", "fp8_ds_mla")])
def test_the_8_bit_caches(serve, model, kind, cache, record_property):
    with serve(BACKENDS[kind][0], cache) as server:
        answers = server.wait().load(0)
        assert_healthy(server)
    record_property("error", error := mean_error(model, answers))
    assert error < BOUNDS[cache]


@pytest.mark.parametrize(("kind", "cache"), [("real", "nvfp4"), ("mla", "nvfp4_ds_mla")])
def test_two_minutes_of_load_with_preemption(serve, model, kind, cache, record_property):
    # 2,560 tokens, where the requests of a round need about 5,000.
    with serve(BACKENDS[kind][0], cache, "--block-size", 16, "--num-gpu-blocks-override", 160) as server:
        seeds, memory = itertools.count(), []
        server.wait()
        for seconds in 40, 80:  # allocators settle in the first part
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                answers = server.load(next(seeds))
            memory.append(server.memory())
        preemptions = server.metric("num_preemptions_total")
        assert_healthy(server)
    error = mean_error(model, answers)
    record_property(
        "load", {"rounds": next(seeds), "preemptions": preemptions, "MiB": memory, "error": error}
    )
    assert preemptions > 0
    assert error < BOUNDS[cache]
    assert all(memory[0]), "nvidia-smi does not list the server's processes"
    assert memory[1] == pytest.approx(memory[0], abs=32)


@pytest.mark.parametrize(("kind", "cache"), [("real", "nvfp4"), ("mla", "auto")])
def test_speculation_with_the_fused_draft_graph(serve, model, kind, cache, record_property, tmp_path):
    """The model drafts for itself, so few drafts are refused unless their attention is wrong."""
    draft = as_deepseek_v2(model, tmp_path / "draft") if kind == "mla" else model
    drafts = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 3}
    with serve(BACKENDS[kind][0], cache, "--speculative-config", json.dumps(drafts)) as server:
        answers = server.wait().load(0)
        accepted, drafted = (
            server.metric(f"spec_decode_num_{x}_tokens_total") for x in ("accepted", "draft")
        )
        assert_healthy(server)
        assert "cannot update draft decode metadata" not in server.log
    error = mean_error(model, answers)
    record_property("drafts", {"accepted": accepted / drafted, "error": error})
    assert accepted > 0.75 * drafted
    assert error < BOUNDS[cache]
