"""`latens check`, as a user runs it, on small seeded models."""

import json
import math
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from latens._cache_check import material, measure, report
from latens._decoder import checkpoint
from latens._decoder.quality import Quality
from latens._decoder.text import Text
from latens._terminal import write_whole
from latens.integrations.transformers import LatensCache, convert
from support import checkpoints
from support.transformers_models import SMALL, build

pytestmark = pytest.mark.usefixtures("no_gradients")
SHORT = "--tokens", "150", "--context", "200", "--codes", "2", "--device", "cpu"
SIZES = SMALL | {"vocab_size": checkpoints.VOCABULARY}


def save(folder, config):
    build(config, "eager").save_pretrained(folder)
    checkpoints.write_tokenizer(folder)
    return str(folder)


def check(command, model, *options):
    status, output = command("check", str(model), *SHORT, "--json", "out.json", *options)
    assert isinstance(status, int), status
    return status, output, json.loads(Path("out.json").read_text(), parse_constant=pytest.fail)


def load(folder):
    return convert(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("plain"), num_hidden_layers=3)


@pytest.fixture
def model(plain, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(plain, tmp_path / "model")


def test_a_layer_that_ruins_nvfp4_is_named(command, model):
    """Each block of its values has a loud channel. Its output undoes that, so it computes the same."""

    def scale(gains):
        weights = checkpoints.tensors(model)
        checkpoints.change_tensors(model, {name: weights[name] * gain for name, gain in gains.items()})

    v, q, out = (f"model.layers.1.self_attn.{name}_proj.weight" for name in "vqo")
    scale({"lm_head.weight": 3, q: 2, out: 4})  # seeded weights alone hardly depend on attention
    status, output, before = check(command, model)
    assert status == 0
    assert "RUINS" not in output

    gain = torch.ones(2, 64, dtype=torch.bfloat16)
    gain[:, ::16] = 64
    scale({v: gain.view(-1, 1), out: 1 / gain.view(1, -1)})
    status, output, after = check(command, model)
    row, errors = after["formats"]["nvfp4"], before["formats"]["nvfp4"]["layer_errors"]
    assert after["formats"]["bf16"]["perplexity"] == pytest.approx(before["formats"]["bf16"]["perplexity"])
    assert row["worst_layers"][0] == 1
    assert row["layer_errors"]["1"] > 3 * errors["1"]
    assert row["layer_errors"]["2"] == pytest.approx(errors["2"])  # the layer after it takes no blame
    assert (status, row["verdict"]) == (3, "ruined")
    assert "nvfp4 RUINS this model" in output
    assert check(command, model, "--cache", "fp8")[0] == 0


def test_a_process_writes_the_table_json_and_plot(plain, tmp_path):
    pytest.importorskip("matplotlib")
    files = "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"
    arguments = sys.executable, "-m", "latens", "check", plain, *SHORT, *files
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert [line for line in result.stderr.splitlines() if not line.endswith(" tokens")] == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.json", "out.svg"]
    rows = json.loads((tmp_path / "out.json").read_text())["formats"]
    values = 3 * 2 * 2 * 64  # layers, K and V, heads, channels
    sizes = {"bf16": 2 * values, "fp8": values, "nvfp4": values * 9 // 16}
    assert {name: row["bytes_per_token"] for name, row in rows.items()} == sizes
    assert 0 == rows["bf16"]["kl"] < rows["fp8"]["kl"] < rows["nvfp4"]["kl"]
    for shown in result.stdout, (tmp_path / "out.svg").read_text():
        assert f"{rows['nvfp4']['kl']:.4f}" in shown


def test_the_figures_are_those_of_decoding_the_users_text(command, model):
    Path("text").write_text("Decoding reads every key from the cache. " * 4)
    ids = torch.tensor([[checkpoints.BOS, *Text(model).plain(Path("text").read_text())[:150]]])
    network, log_p = load(model), {}
    for format in "bf16", "nvfp4":
        cache = LatensCache(format)
        steps = [network(token, past_key_values=cache).logits[0] for token in ids[:, :-1].split(1, 1)]
        log_p[format] = torch.cat(steps).double().log_softmax(-1)
    kl = (log_p["bf16"].exp() * (log_p["bf16"] - log_p["nvfp4"])).sum(1).mean()
    loss = -log_p["nvfp4"].gather(1, ids.T[1:]).mean()

    _, _, results = check(command, model, "--file", "text", "--cache", "nvfp4", "--codes", "0")
    row = results["formats"]["nvfp4"]
    assert (results["tokens"], list(results["formats"]), row["codes_recalled"]) == (150, list(log_p), None)
    # A last bit that differs can move a value to the next 4-bit code.
    assert row["kl"] == pytest.approx(float(kl), rel=0.02)
    assert row["perplexity"] == pytest.approx(float(loss.exp()), rel=0.005)


def test_mla_is_measured_on_its_latents(command, tmp_path):
    sizes = {key: size for key, size in SIZES.items() if key != "head_dim"} | {"num_key_value_heads": 6}
    config = transformers.DeepseekV3Config(**sizes, q_lora_rank=48, first_k_dense_replace=2)
    rows = check(command, save(tmp_path / "mla", config))[2]["formats"]
    records = {"bf16": 1152, "fp8": 576, "fp8_block": 656, "nvfp4": 352}
    assert {name: row["bytes_per_token"] / 2 for name, row in rows.items()} == records
    assert 0 < max(rows["fp8"]["kl"], rows["fp8_block"]["kl"]) < rows["nvfp4"]["kl"]
    assert sorted(rows["nvfp4"]["worst_layers"]) == [0, 1]


def test_a_hybrid_with_infinity_in_its_config_runs_the_formats_that_fit(command, tmp_path):
    mamba = {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 8, "mamba_chunk_size": 16}
    folder = save(tmp_path / "hybrid", transformers.FalconH1Config(**SIZES | mamba | {"head_dim": 40}))
    status, output, results = check(command, folder)
    assert (status, list(results["formats"]), list(results["refused"])) == (0, ["bf16", "fp8"], ["nvfp4"])
    assert "multiple of 16" in output
    assert "can take none" in command("check", folder, *SHORT, "--cache", "nvfp4")[0]


def test_each_code_is_told_once_and_then_asked_for(plain):
    text = Text(plain)
    passages = material.hide_codes(text, text.plain("Filler. "), 11, 1500)
    assert [(len(ids), len(answers)) for ids, answers in passages] == [(1500, 8), (1500, 3)]
    for ids, answers in passages:
        codes = [text.decode(ids[answer.start : answer.stop]) for answer in answers]
        story = text.decode(ids[: answers[0].start])
        assert all(100_000 <= int(code) <= 999_999 and story.count(code) == 1 for code in codes)


def test_recall_counts_what_greedy_decoding_gives(plain):
    network, ids = load(plain), checkpoints.some_ids(280)

    def log_p():
        return network(torch.tensor([ids]), past_key_values=LatensCache("fp32")).logits[0].log_softmax(-1)

    for _ in range(2):
        ids.append(int(log_p()[-1].argmax()))
    answers, rows = [range(140, 142), range(280, 282)], log_p()
    expected = sum(math.exp(sum(rows[place - 1, ids[place]] for place in answer)) for answer in answers) / 2
    recall = measure.recall(network, "fp32", [material.Passage(ids, answers)], lambda _: None)
    assert recall == (1, pytest.approx(expected, rel=1e-3))


@pytest.mark.parametrize(
    ("kl", "ours", "theirs", "verdict"),
    [
        (0.007, 0.5, 0.52, "safe"),
        (0.007, 0.21, 0.52, "lossy"),
        (0.007, 0.001, 0.01, "safe"),
        (0.044, 0.52, 0.52, "lossy"),
        (0.26, 0.52, 0.52, "ruined"),
        (math.nan, math.nan, 0.52, "ruined"),
    ],
)
def test_verdicts(kl, ours, theirs, verdict):
    recall, reference = measure.Recall(0, ours), measure.Recall(0, theirs)
    row = report.row_of(1, Quality(13, kl, 0.9), recall, {0: 0.001, 1: kl}, reference=reference)
    assert (row["verdict"], row["worst_layers"]) == (verdict, [1, 0])
    assert "NaN" not in json.dumps(row)


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ("--cache int4", {}, "--cache must be one of"),
        ("--cache fp8_block", {}, "is for MLA"),
        ("--dtype fp8", {}, "--dtype must be one of"),
        ("--tokens 0", {}, "tokens must be at least 2"),
        ("--codes -1", {}, "--codes must be from 0"),
        ("--context 1025", {}, "at most the model's 1024"),
        ("--context 20", {}, "--codes 0 hides none"),
        ("--file empty", {}, "at least 2 tokens"),
        ("--file absent", {}, "No such file"),
        ("--json absent/out.json", {}, "an existing folder"),
        ("--json out.svg --plot out.svg", {}, "different files"),
        ("", {"model_type": "novel"}, "does not know"),
        ("", {"model_type": "t5"}, "must be a causal language model"),
        ("", {"model_type": "bert"}, "not causal"),
        ("", {"model_type": "mamba"}, "no attention layer"),
        ("", {"model_type": "bloom"}, "AttentionInterface"),
        ("", {"model_type": "llama4_text", "pad_token_id": 0}, "chunked attention"),
        ("", {"vocab_size": 100}, "has 100 embeddings"),
        ("", {"intermediate_size": 2**36}, "too little memory"),
    ],
)
def test_one_line_comes_before_any_weights(command, model, monkeypatch, options, changes, message):
    def download(name, files):
        assert "config.json" in files, "the weights were asked for"
        return model

    monkeypatch.setattr(checkpoint, "_download", download)
    checkpoints.change_json(model / "config.json", **changes)
    Path("empty").touch()
    status, output = command("check", "some/model", "--device", "cpu", *options.split())
    assert message in status
    assert (output, status.count("\n")) == ("", 0)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (None, "lacks model.norm.weight"),
        (torch.ones(5), "another shape"),
        (torch.full((128,), math.nan), "NaN or infinity even with a bf16 cache"),
    ],
)
def test_bad_weights_get_one_line_and_no_file(command, model, weight, message):
    checkpoints.change_tensors(model, {"model.norm.weight": weight})
    assert message in command("check", str(model), *SHORT, "--json", "out.json")[0]
    assert not Path("out.json").exists()


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    file, limits = tmp_path / "out.json", resource.getrlimit(resource.RLIMIT_FSIZE)
    file.write_text("old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write"):
            write_whole(file, bytes(200))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "old")
