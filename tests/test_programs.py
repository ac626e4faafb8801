"""The command line, the demo and the accuracy script, as a user runs them."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import latens
from latens import bench, cli
from latens.bench import decode, prefill, recorded, timing

ACCURACY = Path(__file__).parents[1] / "examples" / "accuracy.py"
CPU = torch.device("cpu")


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `latens` in this process, on brief timings. Gives its exit status or message, and its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "_CPU_WINDOW_S", 0.01)
    monkeypatch.setattr(timing, "_MAX_COPIES", 2)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["latens", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, capsys.readouterr().out

    return run


def python(*arguments, **environment):
    options = {"capture_output": True, "text": True, "check": False, "env": os.environ | environment}
    return subprocess.run([sys.executable, *map(str, arguments)], **options)


def test_info():
    result = python("-m", "latens", "info")
    assert result.returncode == 0
    assert latens.__version__ in result.stdout


def test_names_describe_workloads():
    w = decode.parse("mla-nvfp4-h24-q2-7x5000")
    assert (w.format, w.heads, w.queries, w.page_size, w.lengths) == ("nvfp4", 24, 2, 64, (5000,) * 7)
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
    assert list(bench.select([], CPU)) == ["mla-bf16-h16-4x4096", "gqa-bf16-4x4096", "prefill-1x1024"]
    assert len(bench.select(["decode", "gqa-*"], gpu)) == 22
    assert list(bench.select(["*-fp8-*"], gpu)) == ["mla-fp8-h16-32x32768", "gqa-fp8-64x4096"]
    assert all(decode.parse(name) for name in decode.rows(gpu))
    assert list(bench.select(["prefill"], gpu)) == prefill.rows(gpu)


@pytest.mark.parametrize(
    "name",
    [
        "prefill-h8-d64-2x100",
        "prefill-full-h2-d192-1x70",
        "chunk-nvfp4-h4-kv2-d64-q70-2x130",
        "mixed-h4-kv2-d64-q70-3x50",
        "shared-prefix-h4-kv2-d64-3x70",
    ],
)
@pytest.mark.usefixtures("command")
def test_prefill_rows_check_themselves_and_their_peers(name, device):
    row = prefill.measure(name, torch.device(device), peers=device == "cpu")
    assert 0 < row.error < 0.01
    assert not row.refusals
    assert bool(row.peers) == (device == "cpu" and "shared" not in name)


def test_bench_writes_json_and_plots_it_later(command, device):
    names = ["mla-nvfp4-h5-q2-3x100", "gqa-fp8-h4-kv2-d64-q3-p8-2x70", "plan-3x100"]
    status, table = command("bench", *names, "--device", device, "--json", "a.json")
    assert status == 0
    rows = json.loads(Path("a.json").read_text())["rows"]
    assert list(rows) == names
    assert all(row["us"] > 0 and name in table for name, row in rows.items())
    assert all(rows[name]["peers"] and 0 < rows[name]["error"] < 0.01 for name in names[:2])
    assert command("bench", "--from-json", "a.json", "--plot", "a.svg") == (0, table)
    assert names[0] in Path("a.svg").read_text()


def test_recorded_times_are_for_their_own_card(command, monkeypatch):
    monkeypatch.setitem(recorded._TIMES, "mla-bf16-h16-1x64", {"FlashMLA": 5})
    assert "FlashMLA" not in command("bench", "mla-fp8-h16-1x64", "--device", "cpu")[1]
    monkeypatch.setattr(bench, "device_name", lambda _: recorded.DEVICE)
    table = command("bench", "mla-fp8-h16-1x64", "--device", "cpu")[1]
    assert "FlashMLA* (5.0)" in table
    assert recorded.SOURCE in " ".join(table.split())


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
        (["prefill-fp8-1x64"], "pages"),
        (["gqa-bf16-h7-1x64", "--device", "cpu"], "7"),
        (["--device", "tpu"], "tpu"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--plot", "a.bmp"], "a.bmp"),
        (["--plot", "missing/a.svg"], "missing/a.svg"),
        (["--from-json", "missing.json"], "missing.json"),
        (["--from-json", __file__], "test_programs.py"),
    ],
)
def test_bad_arguments_get_one_line_and_write_nothing(command, arguments, word):
    message, output = command("bench", *arguments, "--json", "a.json")
    assert word in message
    assert "\n" not in message
    assert not output
    assert not os.listdir()


def test_the_demo_without_a_network_says_how_to_name_a_folder(tmp_path):
    result = python("-m", "latens.demo", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "make run MODEL=" in line


def test_the_accuracy_script_s_mla_records_give_the_same_attention():
    script = runpy.run_path(str(ACCURACY))
    data = script["synthetic"]([40], CPU, mla=False, outliers=False)
    mla = script["as_mla"](data)
    out = script["exact"](mla.q[0], mla.k, mla.v, mla.scale)[:, mla.columns.bool()]
    torch.testing.assert_close(out, script["exact"](data.q[0], data.k, data.v, data.scale).flatten(1))


def test_the_accuracy_script_keeps_the_two_errors_apart(real_model):
    result = python(ACCURACY, __file__, "--model", real_model, "--max-length", 256)
    assert result.returncode == 0, result.stderr
    rows = [line.split("|") for line in result.stdout.splitlines() if "| real | MLA | `nvfp4` |" in line]
    kernel_error, format_error = (float(row[-2]) for row in rows)
    assert 0 < kernel_error < 1 < format_error < 50
