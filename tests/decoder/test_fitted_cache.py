"""The decoder's quantized caches are fitted to the model, and keep the first and the last tokens exact."""

import math

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import latens
from latens._statistics import sample
from latens.integrations.transformers import convert
from support import checkpoints, fitted
from support.checkpoints import distance, logits, some_ids, their_logits

formats = pytest.mark.parametrize("format", ["fp8", "nvfp4"])
IDS = some_ids(600)
STEPS = [1, 1, 13, 1, 1, 1, 1, 3, 1, 1, 1, 17, 1, 520, 1, 32, 1, 1, 1, 1]


def in_steps(model, steps):
    decoder = model._network.decoder(len(IDS))
    out = torch.full((len(IDS), checkpoints.VOCABULARY), torch.nan, device=model._network.device)
    for part, rows in zip(torch.tensor(IDS).split(steps), out.split(steps), strict=True):
        decoder.feed(part.tolist(), rows)
    return out.cpu().double()


def theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@formats
@pytest.mark.parametrize("name", ["llama3", "mistral", "qwen3", "biases"])
def test_against_a_simulation(tmp_path, backend, name, format):
    """Hopper runs a lone token as one kernel at these sizes. In 16 bits, some keys round to another code."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 768}
    folder, file = (
        checkpoints.write(tmp_path / "model", name, torch.float16, **sizes),
        tmp_path / "statistics",
    )
    weights, share, rounding = ("fp32", 0.05, 0) if backend.device == "cpu" else ("fp16", 0.5, 3e-3)
    model = latens.Model.load(folder, weights, format, backend.device, statistics=file)
    expected = fitted.simulated(theirs(folder), IDS, format, file, score_aware=False)
    exact = their_logits(folder, IDS)
    got, lone = in_steps(model, STEPS), torch.tensor(STEPS).repeat_interleave(torch.tensor(STEPS)) == 1
    for rows in lone, ~lone:
        assert distance(got[rows], expected[rows]) < share * distance(expected[rows], exact[rows]) + rounding


@formats
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_in_16_bits_it_is_closer_than_a_plain_cache(tmp_path, device, format, dtype):
    folder = checkpoints.write(tmp_path, "qwen2", dtype)
    errors = [
        distance(
            in_steps(latens.Model.load(folder, cache=format, device=device, statistics=s), STEPS),
            their_logits(folder, IDS),
        )
        for s in (None, "none")
    ]
    assert errors[0] < 0.9 * errors[1]  # Gaussian keys gain only by their exact tokens


def test_generation_follows_the_fed_logits(tmp_path, device):
    model = latens.Model.load(checkpoints.write(tmp_path, "qwen3"), cache="nvfp4", device=device)
    run = model.generate([5], 60, 0)
    list(run)
    expected = logits(model, [5, *run.token_ids[:-1]])[:, : checkpoints.SPOKEN]
    assert (expected.amax(1) - expected[range(60), run.token_ids]).max() < 0.1 * expected.std()


@formats
@pytest.mark.parametrize("name", fitted.DISGUISES)
def test_a_disguise_changes_nothing(tmp_path, device, format, name):
    folder = checkpoints.write(tmp_path, "smollm2")
    expected = logits(latens.Model.load(folder, cache=format, device=device), IDS[:100])
    fitted.disguise(theirs(folder), name).bfloat16().save_pretrained(folder)
    assert (
        distance(logits(latens.Model.load(folder, cache=format, device=device), IDS[:100]), expected) < 1e-3
    )


@pytest.fixture
def saved(tmp_path):
    """A checkpoint, and a file of its statistics."""
    folder, file = checkpoints.write(tmp_path / "model", "smollm2"), tmp_path / "statistics"
    latens.Model.load(folder, cache="nvfp4", device="cpu", statistics=file)
    return folder, file


def test_statistics_are_the_same_at_each_start_and_from_a_file(saved, command):
    folder, file = saved
    assert (
        command(
            "generate",
            "Hi",
            "--model",
            str(folder),
            "--cache",
            "fp8",
            "--device",
            "cpu",
            "--max-tokens",
            "1",
            "--statistics",
            "again",
        )[0]
        == 0
    )
    assert (file.parent / "again").read_bytes() == file.read_bytes()
    models = [latens.Model.load(folder, cache="nvfp4", device="cpu", statistics=s) for s in (None, file)]
    assert torch.equal(*(logits(model, IDS[:100]) for model in models))


def test_they_are_those_that_transformers_measures(saved):
    """In the first layer, which no gap between positions can change."""
    folder, file = saved
    with torch.no_grad():
        convert(theirs(folder), cache_format="nvfp4", statistics=folder / "theirs")(torch.tensor([IDS[:3]]))
    ours, expected = load_file(file), load_file(folder / "theirs")
    assert all(distance(ours[name], expected[name]) < 0.02 for name in expected if name.startswith("0."))


def change(name, to):
    def changed(folder, file):
        tensors = load_file(file)
        tensors = {key: to(x) if key == name else x.clone() for key, x in tensors.items()}
        save_file(
            {key: x for key, x in tensors.items() if x is not None}, file, {"latens_cache_statistics": "1"}
        )

    return changed


def disguised(name):
    return lambda folder, file: fitted.disguise(theirs(folder), name).bfloat16().save_pretrained(folder)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (change("1.key_mean", lambda x: x * math.nan), "must be finite sizes, but are not in layer 1"),
        (change("0.key_variance", lambda x: -x), "must be finite sizes, but are not in layer 0"),
        (change("0.value_max", lambda x: None), "does not hold cache statistics"),
        (change("0.query_power", lambda x: x[0].clone()), "another model's"),
        (lambda folder, file: file.write_text("text"), "does not hold cache statistics"),
        (lambda folder, file: file.write_bytes((folder / "model.safetensors").read_bytes()), "does not hold"),
        (
            lambda folder, file: checkpoints.write(folder, "qwen3"),
            r"another model's .* keys of \[1, 64\], not",
        ),
        (lambda folder, file: checkpoints.write(folder, num_hidden_layers=3), "another model's .* layer 2"),
        (disguised("loud key channels"), "another model's .* the keys of layer 0"),
        (disguised("quiet values"), "another model's .* the values of layer 0"),
    ],
)
def test_a_wrong_file_gets_one_line_and_is_left_alone(saved, command, spoil, message):
    folder, file = saved
    spoil(folder, file)
    before = file.read_bytes()
    with pytest.raises(ValueError, match=message) as caught:
        latens.Model.load(folder, cache="nvfp4", device="cpu", statistics=file)
    assert "\n" not in str(caught.value)
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": "nvfp4", "statistics": "no/such/folder"}, "existing folder"),
        ({"cache": "nvfp4", "statistics": False}, "a path or"),
        ({"statistics": "file"}, "needs an fp8 or nvfp4 cache"),
    ],
)
def test_a_wrong_setting_is_refused_before_the_model_is_looked_for(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        latens.Model.load("no/such/model", **options)


@pytest.mark.parametrize("context", [40, 512, 1024, 8192, 2**20])
def test_the_sample_spans_the_context(context):
    positions = sample.positions(min(512, context), context)
    assert positions == sorted(set(positions))
    assert positions[0] == 0
    assert context / 2 < positions[-1] < context
