"""`latens bench`: its rows, their checks of themselves, and its files."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import latens
from latens import bench
from latens.bench import decode, generate, peers, prefill, sparse, timing
from latens.bench.peers import attention, pytorch
from latens.bench.prepared import FP8_TOLERANCE, TOLERANCE
from latens.bench.suite import Row

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr(timing, "_CPU_WINDOW_S", 0.01)
    monkeypatch.setattr(timing, "_MAX_COPIES", 2)


def test_names_describe_workloads():
    w = decode.parse("mla-nvfp4-h24-q2-7x5000")
    assert (w.format, w.heads, w.queries, w.page_size, w.lengths) == ("nvfp4", 24, 2, 64, (5000,) * 7)
    w = decode.parse("mla-nvfp4-h16-l256-r0-7x5000")
    assert (w.key_dim, w.value_dim) == (256, 256)
    w = decode.parse("gqa-fp8-64x4096")
    assert (w.heads, w.kv_heads, w.key_dim, w.page_size) == (32, 8, 128, 16)
    assert sum(decode.parse("mla-bf16-h16-ragged").lengths) == 650_446
    w = prefill.parse("prefill-h128-d192-1x8192")
    assert (w.kv_heads, w.key_dim, w.value_dim, w.query_lens, w.paged) == (128, 192, 128, (8192,), False)
    w = prefill.parse("mixed")
    assert (w.query_lens, w.lengths) == ((2048, *[1] * 63), (8192, *[4096] * 63))
    w = prefill.parse("shared-prefix")
    assert (w.shared_pages * w.page_size, w.lengths) == (32768, (33024,) * 64)
    assert prefill.parse("prefill-full-4x4096").flops == 4 * 4 * 4096**2 * 32 * 128


def test_suites_and_globs_select_rows():
    gpu = torch.device("cuda")
    expected = ["mla-bf16-h16-4x4096", "gqa-bf16-4x4096", "prefill-1x1024"]
    assert list(bench.select(["decode", "prefill"], CPU)) == expected
    assert list(bench.select([], CPU)) == list(bench.select(list(bench.SUITES), CPU))
    assert list(bench.select(["generate"], gpu))[:3] == ["llama7b-bf16", "llama7b-nvfp4", "llama8b-nvfp4"]
    assert len(bench.select(["decode", "gqa-*"], gpu)) == len(decode.rows(gpu))
    assert list(bench.select(["???-*-1x131072"], gpu)) == ["mla-nvfp4-h16-1x131072", "mla-bf16-h16-1x131072"]
    assert all(suite.parse(name) for suite in bench.SUITES.values() for name in suite.rows(gpu))
    assert list(bench.select(["prefill"], gpu)) == prefill.rows(gpu)


@pytest.mark.parametrize(
    "name",
    [
        "prefill-h8-d64-2x100",
        "prefill-full-h2-d192-1x70",
        "chunk-nvfp4-h4-kv2-d64-q70-2x130",
        "chunk-nvfp4-plain-h4-kv2-d64-q70-2x130",
        "mixed-h4-kv2-d64-q70-3x50",
        "shared-prefix-h4-kv2-d64-3x70",
    ],
)
def test_prefill_rows_check_themselves_and_their_peers(name, device):
    row = prefill.measure(name, torch.device(device), peers=device == "cpu")
    assert 0 < row.error < (FP8_TOLERANCE if row.fp8_products else TOLERANCE)
    assert not row.refusals
    assert bool(row.peers) == (device == "cpu" and "shared" not in name)


def test_sparse_rows_are_plotted_beside_dense_by_length(command, device):
    names = ["msa-decode-h4-kv2-k2-2x300", "msa-decode-h4-kv2-k2-2x2048", "msa-prefill-nvfp4-h4-kv2-k2-300"]
    names += ["dsa-decode-fp8_block-h4-q2-k50-2x300", "dsa-prefill-h2-k50-9-of-55"]
    assert command("bench", *names, "--device", device, "--json", "a.json", "--plot", "a.svg")[0] == 0
    rows = json.loads(Path("a.json").read_text())["rows"]
    assert all(0 < rows[name]["error"] < 0.01 for name in names)
    assert "msa-decode-h4-kv2-k2-2xN" in Path("a.svg").read_text()
    assert all(sparse.parse(name) for name in sparse.rows(torch.device("cuda")))


@pytest.mark.parametrize("name", ["v41-decode-h4-q2-k50-3x300", "v41-prefill-h2-k50-70-of-90"])
def test_entries_rows_check_themselves(command, device, name, monkeypatch):
    assert command("bench", name, "--device", device, "--no-peers", "--json", "a.json")[0] == 0
    assert 0 < json.loads(Path("a.json").read_text())["rows"][name]["error"] < 0.01
    right = latens.entry_attention
    monkeypatch.setattr(latens, "entry_attention", lambda *a, **k: right(*a, **k | {"sinks": None}))
    assert f"FAILED {name}" in command("bench", name, "--device", device, "--no-peers")[1]


def test_selection_rows_check_themselves(command, device, monkeypatch):
    names = ["topk-k7-3x500", "tokens-nvfp4-h3-q2-k9-2x300"]
    status, table = command("bench", *names, "--device", device)
    assert status == 0
    assert "torch.topk" in table
    topk, select_tokens = latens.topk, latens.select_tokens
    monkeypatch.setattr(latens, "topk", lambda *a: topk(*a) // 2)
    monkeypatch.setattr(latens, "select_tokens", lambda *a, **k: select_tokens(*a, **k) // 2)
    assert command("bench", *names, "--device", device)[1].count("FAILED") == 2


def test_a_wrong_selection_gets_no_time(command, monkeypatch):
    right = latens.select_blocks
    monkeypatch.setattr(latens, "select_blocks", lambda q, *a, **k: right(-q, *a, **k))
    status, table = command("bench", "msa-decode-h4-kv2-k3-1x4096", "--device", "cpu")
    assert status == 1
    assert "the selection is not the best" in table


@pytest.fixture
def small_vocabulary(monkeypatch):
    monkeypatch.setitem(generate._SHAPES, "smollm135m", (30, (576, 1536, 9, 3, 1000)))
    monkeypatch.setitem(generate._TIMED, "cpu", 3)


@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
@pytest.mark.usefixtures("small_vocabulary")
def test_generate_rows_check_themselves(format, device):
    row = generate.measure(f"smollm135m-{format}-l2-p9", torch.device(device), peers=format == "bf16")
    assert 0 < row.error < 0.01
    assert bool(row.peers) == (device == "cpu" and format == "bf16")


@pytest.mark.usefixtures("small_vocabulary")
def test_a_wrong_decoder_gets_no_time(command, monkeypatch):
    right = generate._reference
    monkeypatch.setattr(generate, "_reference", lambda *a: right(*a)[[0, *range(7)]])
    status, table = command("bench", "smollm135m-bf16-l1-p2", "--device", "cpu")
    assert status == 1
    assert "FAILED smollm135m-bf16-l1-p2: a greedy token" in table


def test_bench_writes_json_and_plots_it_later(command, device):
    names = ["mla-nvfp4-plain-h5-q2-3x100", "gqa-fp8-plain-h4-kv2-d64-q3-p8-2x70", "plan-3x100"]
    names += ["mla-nvfp4-h5-q2-3x100", "mla-nvfp4-h5-l256-r0-3x100"]  # fitted, as a row is by default
    status, table = command("bench", *names, "--device", device, "--json", "a.json")
    assert status == 0
    rows = json.loads(Path("a.json").read_text())["rows"]
    assert list(rows) == names
    assert all(row["us"] > 0 and name in table for name, row in rows.items())
    assert all(rows[name]["peers"] and 0 < rows[name]["error"] < 0.01 for name in names[:2])
    assert command("bench", "--from-json", "a.json", "--plot", "a.svg") == (0, table)
    assert names[0] in Path("a.svg").read_text()


def test_saved_results_are_joined_and_narrowed(command):
    def save(path, device, **rows):
        rows = {name: vars(Row(10, 1, 1, 0, [], peers=times)) | {"new": 1} for name, times in rows.items()}
        report = {"device": device, "torch": "2", "limits": {"gb_s": 1, "tflop_s": 1}, "failures": {}}
        Path(path).write_text(json.dumps(report | {"rows": rows}))

    save("a.json", "H100", won={"X FP8": 99}, other={"X FP8": 70}, lost={"X FP8": 8})
    save("b.json", "H100", won={"X BF16": 12, "X FP8": 15, "Y fp8": 17})
    save("c.json", "B200")
    files = "--from-json", "a.json", "--from-json", "b.json"
    assert "1.20" in command("bench", *files)[1]
    assert command("bench", *files, "w*", "lost", "--against", "FP8", "--plot", "a.svg")[0] == 0
    assert re.findall(r"<!-- (\d\.\d+)x ", Path("a.svg").read_text()) == ["1.50", "0.80"]
    assert "B200" in command("bench", *files, "--from-json", "c.json")[0]
    assert "'z*'" in command("bench", *files, "z*")[0]


def test_no_share_passes_the_limit():
    fp8, bf16 = Row(1, 10, 1200, 0, [], fp8_products=True), Row(1, 10, 400, 0, [])
    reads = [Row(1, gb_s, 1, 0, []) for gb_s in (3300, 1650)]
    limits = bench.set_shares([fp8, bf16, *reads], {"gb_s": 3000, "tflop_s": 800, "fp8_tflop_s": 1500})
    assert [row.share for row in (fp8, bf16, *reads)] == [0.8, 0.5, 1, 0.5]
    assert limits == {"gb_s": 3300, "tflop_s": 800, "fp8_tflop_s": 1500}


def test_a_peer_that_is_wrong_or_broken_gets_a_reason_and_no_time(monkeypatch):
    def wrong(x):
        return [lambda: x.q.flip(1)]

    def broken(x):
        raise AttributeError("renamed\nin a later release")

    right = list(pytorch.forms(decode.parse("gqa-bf16-2x77"), CPU))
    monkeypatch.setattr(pytorch, "forms", lambda *_: [("wrong", wrong), ("broken", broken), *right])
    row = decode.measure("gqa-nvfp4-2x77", CPU, peers=True)
    attention._measure_format.cache_clear()
    assert list(row.peers) == ["PyTorch"]
    assert row.refusals["wrong"].startswith("WrongResultError: the relative error")
    assert row.refusals["broken"] == "AttributeError: renamed"


def test_no_peers_are_timed_on_request(command):
    assert command("bench", "gqa-bf16-1x64", "--no-peers", "--device", "cpu", "--json", "a.json")[0] == 0
    assert json.loads(Path("a.json").read_text())["rows"]["gqa-bf16-1x64"]["peers"] == {}


@pytest.mark.timeout(900)
def test_the_peers_in_vllms_wheel_pass_their_checks(gpu, tmp_path):
    if not peers.usable("vllm", torch.device(gpu)):
        pytest.skip("needs vllm and a Hopper GPU")
    expected = {
        "mla-nvfp4-h16-q2-3x500": {"FlashMLA BF16", "FlashMLA FP8", "FA3 BF16"},
        "gqa-fp8-3x500": {"FA3 BF16", "FA3 FP8"},
        "mixed-nvfp4-q200-3x500": {"FA3 BF16", "FA3 FP8"},
        "prefill-h8-d192-2x300": {"FA3 BF16"},
        "shared-prefix-4x512": {"FA3 BF16"},
        "plan-3x500": {"FlashMLA FP8"},
        "dsa-decode-nvfp4-h16-q2-k128-3x500": {"FlashMLA BF16", "FlashMLA FP8"},
        "mla-nvfp4-h16-r0-3x500": {"FlashMLA BF16", "FlashMLA FP8"},
        "gqa-nvfp4-h16-kv2-d512-3x500": {"Triton BF16", "Triton FP8"},
        "v41-prefill-h16-k128-40-of-500": {"FlashMLA BF16", "FlashMLA FP8"},
        "append-gqa-nvfp4-9": {"vLLM BF16", "vLLM FP8"},
        "append-mla-fp8-9": {"vLLM BF16", "vLLM FP8"},
        "nvfp4-16x512x1024": {"Machete INT4"},
    }
    # In a process of its own, as vLLM changes torch.
    subprocess.run([sys.executable, "-m", "latens", "bench", *expected, "--json", tmp_path / "a"], check=True)
    rows = json.loads((tmp_path / "a").read_text())["rows"]
    assert {name: names & set(rows[name]["peers"]) for name, names in expected.items()} == expected


@pytest.mark.parametrize(
    "name", ["append-gqa-nvfp4-nearest-5", "append-mla-fp8_block-70", "append-mla-bf16-1"]
)
def test_append_rows_check_the_cache(command, device, name, monkeypatch):
    assert command("bench", name, "--device", device, "--no-peers")[0] == 0
    monkeypatch.setattr(latens._ops, "append", lambda *_: None)
    assert f"FAILED {name}: the cache's" in command("bench", name, "--device", device, "--no-peers")[1]


def test_a_wrong_result_gets_no_time(command, monkeypatch):
    right = latens.Plan.__call__
    monkeypatch.setattr(latens.Plan, "__call__", lambda *a, **k: right(*a, **k)[0].mul_(1.05))
    status, table = command("bench", "gqa-bf16-1x64", "--device", "cpu", "--json", "a.json")
    assert status == 1
    assert "FAILED gqa-bf16-1x64" in table
    assert json.loads(Path("a.json").read_text())["rows"] == {}


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["[bold]decod"], "'[bold]decod'"),
        (["mla-bf16-q9-1x4"], "mla-bf16-q9-1x4"),
        (["chunk-bf16-q65-1x64"], "keys"),
        (["gqa-bf16-h7-1x64", "--device", "cpu"], "7"),
        (["--device", "tpu"], "tpu"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--plot", "a.bmp"], "a.bmp"),
        (["--plot", "missing/a.svg"], "missing/a.svg"),
        (["--from-json", "missing.json"], "missing.json"),
        (["--from-json", __file__], "test_bench.py"),
    ],
)
def test_bad_arguments_get_one_line_and_write_nothing(command, arguments, word):
    message, output = command("bench", *arguments, "--json", "a.json")
    assert word in message
    assert "\n" not in message
    assert not output
    assert not os.listdir()


def test_llama8b_has_as_many_parameters_as_llama_3_1():
    import transformers

    config = transformers.AutoConfig.for_model(**generate.parse("llama8b-nvfp4").config)
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() == 8_030_261_248
