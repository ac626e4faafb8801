"""The command line, the demo and the scripts that print the manual's tables, as a user runs them."""

import json
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import latens
from latens import bench, demo
from latens._decoder import convert as _convert
from latens._decoder.checkpoint import Checkpoint
from latens._decoder.text import Text
from latens._terminal import one_line_errors
from support import checkpoints

ACCURACY = Path(__file__).parents[2] / "examples" / "accuracy.py"
CPU = torch.device("cpu")


def python(*arguments, input="", **environment):
    options = {"capture_output": True, "text": True, "check": False, "env": os.environ | environment}
    return subprocess.run([sys.executable, *map(str, arguments)], input=input, **options)


def test_info():
    result = python("-m", "latens", "info")
    assert result.returncode == 0
    assert latens.__version__ in result.stdout


@pytest.fixture
def model(tmp_path_factory):
    return str(checkpoints.write(tmp_path_factory.mktemp("model"), max_position_embeddings=96))


def test_generate_streams_what_its_json_holds(command, model, device):
    arguments = "generate", "Hi", "--model", model, "--device", device, "--max-tokens", "9", "--seed", "3"
    status, output = command(*arguments, "--json")
    result = json.loads(output)
    assert (status, list(result)) == (0, ["text", "prompt_ids", "token_ids", "tokens_per_second"])
    assert len(result["token_ids"]) == 9
    assert result["tokens_per_second"] > 0
    assert command(*arguments) == (0, result["text"] + "\n")
    assert result["text"] == "".join(latens.Model.load(model, device=device).generate("Hi", 9, seed=3))
    assert len(json.loads(command(*arguments, "--json", "--raw")[1])["prompt_ids"]) == 3


def test_generate_takes_a_system_prompt_and_a_file(command, model):
    Path("prompt").write_bytes("\ufeffé\r\n<|end|>\r\n".encode())
    status, output = command(
        "generate", "--file", "prompt", "--system", "Be brief.", "--model", model, "--json"
    )
    ids = json.loads(output)["prompt_ids"]
    assert (status, ids.count(checkpoints.END)) == (0, 2)
    assert Text(Path(model)).decode(ids) == "[system]Be brief.[user]é\n<|end|>[bot]"
    greedy = command("generate", "Hi", "--model", model, "--temperature", "0")
    assert command("generate", "Hi", "--model", model, "--generation-config") == greedy


def test_help_needs_no_torch():
    program = "import sys; sys.modules['torch'] = None; from latens.cli import main; main()"
    result = python("-c", program, "bench", "--help")
    assert result.returncode == 0, result.stderr
    words = " ".join(result.stdout.split())
    assert f"({', '.join([*bench.SUITES, bench.SERVE])})" in words
    assert f"cache memory. By default, {bench.serve.CACHE_GB:g}." in words


def test_the_package_s_first_use_may_be_inside_a_compiled_function():
    program = (
        "import sys, latens, torch; x = torch.ones(2, 16); "
        "f = torch.compile(lambda x: latens.linear(x, x), backend='eager', fullgraph=True); "
        "print(f(x).sum().item()); "
        "print(latens.Model.__name__, 'transformers' in sys.modules)"
    )
    result = python("-c", program)
    assert result.stdout == "64.0\nModel False\n", result.stderr


def test_generate_reads_standard_input_and_ends_with_speed_and_memory(model):
    result = python("-m", "latens", "generate", "-", "--model", model, "--device", "cpu", input="Hello\n")
    assert "for a prompt of 18." in result.stderr
    assert result.returncode == 0, result.stderr
    assert all(words in result.stderr for words in ("tokens/s", "context is full", "MB at the peak"))


@pytest.mark.parametrize("gpus", [[], [("T4", 75, None)]], ids=["built without nvcc", "another architecture"])
def test_a_gpu_that_this_build_cannot_use_is_not_the_default(command, model, monkeypatch, gpus):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(latens._core, "gpus", lambda: gpus)
    assert "device='cpu'" in repr(latens.Model.load(model))
    assert command("generate", "Hi", "--model", model, "--max-tokens", "2")[0] == 0


def perplexity(command, model, data, *options):
    Path("text").write_bytes(data)
    status, output = command("perplexity", "text", "--model", model, "--json", *options)
    assert status == 0
    return json.loads(output)


def test_perplexity_and_kl_are_transformers(command, model, device):
    text = "One <s> is text.\n" * 7 + "."
    ids = Text(Path(model)).plain(text).tolist()
    assert len(ids) == 120
    assert command("quantize", model, "nvfp4")[0] == 0
    held = latens.Model.load("nvfp4", device=device)
    windows = [[checkpoints.BOS, *part[:-1]] for part in (ids[:96], ids[96:])]
    p = torch.cat([checkpoints.their_logits(model, window) for window in windows]).log_softmax(1)
    q = torch.cat([checkpoints.logits(held, window) for window in windows]).log_softmax(1)
    expected = {
        "tokens": 120,
        "perplexity": (-q[range(120), ids].mean()).exp().item(),
        "reference_perplexity": (-p[range(120), ids].mean()).exp().item(),
        "kl": (p.exp() * (p - q)).sum(1).mean().item(),
    }
    for name, *options in [(model, "--weights", "nvfp4"), ("nvfp4", "--reference", model)]:
        got = perplexity(command, name, text.encode(), "--device", device, *options)
        assert got == pytest.approx(expected, rel=0.02)
    assert perplexity(command, "nvfp4", b"a")["kl"] is None
    assert perplexity(command, model, b"a")["kl"] == 0
    got = perplexity(command, model, text.encode(), "--cache", "nvfp4")
    assert got["reference_perplexity"] == perplexity(command, model, text.encode())["perplexity"]
    assert got["kl"] > 0
    assert "must be 16-bit" in command("perplexity", "text", "--model", model, "--reference", "nvfp4")[0]


def test_line_endings_and_a_byte_order_mark_change_nothing(command, model):
    clean = "é one\n\ntwo\n".encode()
    expected = perplexity(command, model, clean)
    assert expected["tokens"] == 11
    for data in (clean.replace(b"\n", b"\r\n"), b"\xef\xbb\xbf" + clean, clean[:-1]):
        assert perplexity(command, model, data) == expected


def truncate(folder):
    os.truncate(folder / "model.safetensors", 100_000)


def with_nan(folder):
    checkpoints.change_tensors(
        folder, {"model.layers.1.mlp.down_proj.weight": torch.full((128, 160), torch.nan)}
    )


def without_template(folder):
    checkpoints.change_json(folder / "tokenizer_config.json", "chat_template")


def configured(**changes):
    return lambda folder: checkpoints.change_json(folder / "config.json", **changes)


@pytest.mark.parametrize(
    ("arguments", "change", "words"),
    [
        ("generate a --model MODEL", configured(model_type="bert"), "architecture .*'bert'"),
        ("generate a --model MODEL", truncate, "model.safetensors is truncated"),
        ("generate a --model MODEL", with_nan, "down_proj.weight in .* NaN"),
        ("generate a --model MODEL", lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json"),
        (f"generate {'a' * 90} --model MODEL", None, "context of 96"),
        (
            "generate a --model MODEL --device cpu",
            configured(hidden_size=2**16, vocab_size=2**24),
            "too little memory",
        ),
        ("generate a --model MODEL --weights int4", None, "weights .*'int4'"),
        ("generate a --model MODEL --weights bf16 --cache fp16", None, "bf16 and fp16"),
        ("generate a --model MODEL --top-p 2", None, "top_p"),
        ("generate a --model ./absent", None, "no folder './absent'"),
        ("generate a --model MODELx", None, "no folder '[^']*x'; did you mean"),
        ("generate --model MODEL", None, "one prompt"),
        ("generate a --file b --model MODEL", None, "one prompt"),
        ("generate --file absent --model MODEL", None, "absent"),
        ("generate --file MODEL/model.safetensors --model MODEL", None, "UTF-8"),
        ("generate a --system b --raw --model MODEL", None, "--raw"),
        ("generate a --system b --model MODEL", without_template, "chat template"),
        ("chat --model MODEL", without_template, "chat template"),
        ("chat --model MODEL --resume MODEL/config.json", None, "list of messages"),
        ("chat --model MODEL --max-tokens 0", None, "max_tokens"),
        ("generate a --model .", None, "config.json"),
        ("quantize MODEL out", with_nan, "down_proj.weight in .* NaN"),
        ("quantize MODEL out", truncate, "truncated"),
        ("quantize MODEL out --format int4", None, "'int4'"),
        ("quantize MODEL MODEL", None, "new or empty"),
        ("perplexity absent --model MODEL", None, "absent"),
        ("perplexity /dev/null --model MODEL", None, "a token to predict"),
        ("perplexity MODEL/model.safetensors --model MODEL", None, "UTF-8"),
    ],
)
def test_a_model_s_faults_get_one_line_and_write_nothing(command, model, arguments, change, words):
    if change:
        change(Path(model))
    message, output = command(*(word.replace("MODEL", model) for word in arguments.split()))
    assert re.fullmatch(f"latens: .*{words}.*", message)
    assert not output
    assert not os.listdir()


def test_an_allocator_s_refusal_gets_one_line(device):
    with pytest.raises(SystemExit, match=r"^latens: too little memory: [^\n]*$"), one_line_errors():
        torch.empty(2**50, device=device)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("out", ["out", "."])
def test_an_interrupted_quantize_leaves_nothing(command, model, monkeypatch, request, number, out):
    # A background job may start with these ignored.
    before = signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(number, before))

    def interrupt(_):
        (left,) = Path().glob("*/*/*")  # by a kill
        assert left.match(".*.partial/*/model.safetensors")
        signal.raise_signal(number)

    monkeypatch.setattr(Checkpoint, "finish", interrupt)
    assert command("quantize", model, out)[0] not in (0, None)
    assert not os.listdir()


def test_quantize_fills_the_working_directory(command, model):
    assert command("quantize", model, ".")[0] == 0
    assert sorted(os.listdir()) == sorted(os.listdir(model))
    assert "nvfp4" in repr(latens.Model.load("."))


@pytest.mark.parametrize("out", ["out", "."])
def test_quantize_removes_what_a_killed_run_left_but_not_a_live_one_s(command, model, monkeypatch, out):
    left = Path(f".{Path(out).resolve().name}.k1lled.partial", "draft")
    left.mkdir(parents=True)
    (left / "0").write_text("half a shard")
    drafts = []

    def meanwhile(_):
        _convert.remove_leftovers(Path(out))
        drafts.extend(Path().glob(".*.partial/draft/model.safetensors"))

    monkeypatch.setattr(Checkpoint, "finish", meanwhile)
    assert command("quantize", model, out)[0] == 0
    assert len(drafts) == 1
    assert sorted(os.listdir(out)) == sorted(os.listdir(model))
    assert not list(Path().glob(".*"))


def test_quantize_keeps_every_chat_template(command, model):
    templates = {"chat_template.jinja": "a", "additional_chat_templates/tool_use.jinja": "b"}
    Path(model, "additional_chat_templates").mkdir()
    for name, template in templates.items():
        Path(model, name).write_text(template)
    assert command("quantize", model, "out")[0] == 0
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == {
        "default": "a",
        "tool_use": "b",
    }


def test_quantize_keeps_a_file_that_came_meanwhile(command, model, monkeypatch):
    monkeypatch.setattr(Checkpoint, "finish", lambda _: Path("config.json").write_text("mine"))
    assert re.fullmatch(r"latens: .*new or empty.*config\.json'", command("quantize", model, ".")[0])
    assert os.listdir() == ["config.json"]
    assert Path("config.json").read_text() == "mine"


def test_the_demo_compares_formats(model, monkeypatch, capsys):
    monkeypatch.setattr(demo, "_NEW_TOKENS", 8)
    demo._answer(Path(model), "Hi", CPU)
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.endswith("%")]
    divergence = {(row[0], row[1]): float(row[-2]) for row in rows}
    assert list(divergence) == demo._FORMATS
    assert 0 == divergence["bf16", "bf16"] < divergence["fp8", "bf16"] < divergence["nvfp4", "bf16"]


def test_the_quality_script_prints_both_tables(model, tmp_path, capsys):
    runpy.run_path(str(ACCURACY.with_name("quality.py")))["main"](Path(__file__), model, 100)
    lines = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"\| `bf16` \| [\d.]+, 0.0000 \|.*", lines[2])
    assert int(re.fullmatch(r"\| `nvfp4` \| `nvfp4` \| [\d.]+ \| (\d+)% \|", lines[-1])[1]) > 0


def test_the_selection_script_loses_nothing_when_every_block_is_kept(model, capsys):
    runpy.run_path(str(ACCURACY.with_name("selection_quality.py")))["main"](
        Path(__file__), model, 64, 8, [2, 8]
    )
    few, every, dense = (
        re.findall(r"[\d.]+, (-?[\d.]+)", line) for line in capsys.readouterr().out.splitlines()[2:]
    )
    assert min(map(float, few)) > 1e-3 > max(abs(float(kl)) for kl in every + dense)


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
