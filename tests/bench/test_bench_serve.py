"""`latens bench serve`: its rows, how it shares a card among engines, and that it leaves nothing behind."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from latens import bench
from latens.bench import serve
from latens.bench.serve.process import Child
from latens.bench.serve.workload import Contender, Model, Workload, contenders_for

needs_vllm = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vllm")


@pytest.fixture(autouse=True)
def _children_see_the_tests(monkeypatch):
    paths = [*Path(__file__).parents[:2], *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(Path(path).absolute()) for path in paths))


@pytest.fixture
def events(monkeypatch, tmp_path):
    """Scripted engines run, and this gives what they did."""
    monkeypatch.setattr(serve, "ENGINE", "support.scripted_engine")
    monkeypatch.setattr(serve, "_has_vllm", lambda: True)
    monkeypatch.setattr(serve, "_free_bytes", lambda _: 1e12)
    (tmp_path / "events").touch()
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("EVENTS", str(tmp_path / "events"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return lambda: [line.split() for line in (tmp_path / "events").read_text().splitlines()]


def assert_all_end(events):
    def alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
        except OSError:
            return False

    pids = [pid for _, event, *rest in events if event == "pids" for pid in rest]
    assert pids
    end = time.monotonic() + 10
    while any(map(alive, pids)):
        assert time.monotonic() < end
        time.sleep(0.02)


def test_names_describe_workloads():
    assert Workload.parse("serve-mla-7x5000") == Workload("mla", "mla", 32, 7, 5000)
    assert Workload.parse("serve-llama-l2-capacity-900") == Workload("llama-l2", "llama", 2, None, 900)
    assert Workload.parse("serve-model-1x9").shape is None
    assert Workload.parse("serve-model-l2-1x9") is None


@pytest.mark.parametrize("shape", ["llama", "mla"])
def test_a_shape_knows_the_size_of_its_weights(shape, tmp_path):
    transformers = pytest.importorskip("transformers")
    model = Model.of_shape(shape, 3, 100_000, tmp_path / shape)
    config = transformers.AutoConfig.from_pretrained(model.folder)
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert 2 * parameters <= model.weight_bytes < 2.02 * parameters
    assert config.max_position_embeddings > 100_000


def test_contenders_follow_the_kind_of_model(tmp_path):
    llama, mla = (Model.of_shape(shape, 1, 1, tmp_path / shape) for shape in ("llama", "mla"))
    own = ["fp8", "int4_per_token_head", "turboquant_4bit_nc", "FLASHINFER:nvfp4"]
    assert list(map(str, contenders_for(llama, []))) == ["LATENS:nvfp4", *own]
    assert list(map(str, contenders_for(mla, []))) == ["LATENS_MLA:nvfp4_ds_mla", "fp8"]
    chosen = list(map(Contender.parse, ["latens:fp8", "auto", "auto"]))
    assert contenders_for(mla, chosen) == [Contender("LATENS_MLA", "fp8"), Contender(None, "auto")]


@pytest.mark.usefixtures("events")
def test_engines_start_only_for_rows_that_are_named(monkeypatch):
    assert len(serve.select(["serve"], None)) == 8
    assert serve.select(["serve-*-1x512", "serve-mla-1x512"], None) == [
        "serve-llama-1x512",
        "serve-mla-1x512",
    ]
    kernels = []
    monkeypatch.setattr(bench, "_run_kernels", lambda selected, *_: kernels.extend(selected))
    for arguments in [], ["*"]:
        assert bench.run(arguments, torch.device("cpu"))["engines"] == {}
    assert kernels
    assert not [name for name in kernels if name.startswith("serve")]


@pytest.mark.parametrize(
    ("free_gb", "expected"),
    [
        (1000, ["abxyc"]),
        (95, ["abc", "xy"]),
        (85, ["ab", "xyc"]),
        (50, ["xy", "a", "b", "c"]),
        (1, ["a", "b", "c", "x", "y"]),
    ],
)
def test_waves_fit_in_memory_and_keep_the_first_two_together(free_gb, expected):
    big, small = (Model(Path(str(gb)), {}, gb * 1e9 - serve._SPARE_BYTES, True) for gb in (20, 10))
    engines = [SimpleNamespace(name=n, model=big if n < "x" else small, failure=None) for n in "abcxy"]
    engines.insert(1, SimpleNamespace(name="dead", model=big, failure="why"))
    waves = serve._waves(engines, free_gb * 1e9, 10e9)
    assert ["".join(engine.name for engine in wave) for wave in waves] == expected


def test_contenders_take_turns_and_those_that_fail_say_why(command, events):
    names = ["serve-llama-2x100", "serve-llama-capacity-100", "serve-llama-8x100", "serve-llama-99x100"]
    contenders = [f"--contender={text}" for text in ("LATENS:nvfp4", "refused", "fp8", "crashes")]
    files = "--json", "a.json", "--plot", "a.svg"
    status, table = command("bench", *names, *contenders, "--cache-gb", "0.001", "--device", "cpu", *files)
    assert [cache for cache, event, *_ in events() if event == "decode"][:8] == [
        "nvfp4",
        "fp8",
        "fp8",
        "nvfp4",
    ] * 2
    assert_all_end(events())

    report = json.loads(Path("a.json").read_text())
    times = {name: (row["us"], row["peers"]) for name, row in report["rows"].items()}
    assert times == {names[0]: (100, {"OWN:fp8": 120}), names[1]: (10, {"OWN:fp8": 24}), names[2]: (100, {})}
    assert report["rows"][names[2]]["refusals"] == {
        "refused": "ValueError: no backend takes this cache",
        "OWN:fp8": "too few pages",
        "OWN:crashes": "ended with status 3: an illegal instruction",
    }
    served = report["engines"][names[1]]["LATENS:nvfp4"]
    assert (served["batch"], served["cache_tokens"], served["output_tokens_per_s"]) == (10, 1000, 1e5)
    assert status == 1
    assert f"FAILED {names[3]}: LATENS:nvfp4: too few pages" in table
    assert "2.40" in table
    assert "no backend takes this cache" in table
    assert "2.40x" in Path("a.svg").read_text()
    assert command("bench", "--from-json", "a.json") == (1, table)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_an_interrupted_run_leaves_nothing(events, tmp_path, number):
    code = (
        "import signal; from latens import cli; from latens.bench import serve;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "serve.ENGINE, serve._has_vllm = 'support.scripted_engine', lambda: True; cli.main()"
    )
    arguments = "bench", "serve-mla-1x9", "--contender", "hangs", "--device", "cpu"
    with subprocess.Popen([sys.executable, "-c", code, *arguments]) as parent:
        while not events():
            assert parent.poll() is None
            time.sleep(0.05)
        parent.send_signal(number)
    assert_all_end(events())
    assert number == signal.SIGKILL or not os.listdir(tmp_path / "tmp")


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["serve-gpt-1x9"], "serve-gpt-1x9"),
        (["serve-model-1x9"], "--model"),
        (["serve", "--model", "./missing"], "./missing"),
        (["serve", "--model", "."], "config.json"),
        (["serve", "--contender", "a:b:c"], "a:b:c"),
        (["serve", "--cache-gb", "0"], "positive"),
        (["serve", "--cache-gb", "nan"], "positive"),
        (["serve", "--vllm", "[]"], "object"),
        (["serve", "--logs", "missing"], "missing"),
        (["decode", "--contender", "fp8"], "for serve"),
    ],
)
def test_bad_arguments_get_one_line_and_start_nothing(command, events, arguments, word):
    message, output = command("bench", *arguments, "--device", "cpu", "--json", "a.json")
    assert word in message
    assert (output, events(), Path("a.json").exists()) == ("", [], False)


@pytest.fixture
def small_engine(device, tmp_path, monkeypatch):
    """The folder of a seeded model, and vLLM's arguments for it."""
    import transformers

    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.1)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    options = {"enforce_eager": True, "kernel_config": {"enable_jit_warmup": False}, "dtype": "float16"}
    if device == "cpu":  # what the wheel's lack of CPU kernels needs
        monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        options |= {
            "worker_cls": "support.vllm_cpu_worker.Worker",
            "compilation_config": {"custom_ops": ["none"]},
        }
        options |= {"dtype": "float32", "block_size": 16, "max_num_batched_tokens": 256, "max_num_seqs": 4}
    return tmp_path / "model", options


@needs_vllm
@pytest.mark.timeout(900)
def test_a_real_engine_serves_a_users_model(command, small_engine, device):
    folder, options = small_engine
    arguments = (
        "--model",
        str(folder),
        "--vllm",
        json.dumps(options),
        "--cache-gb",
        "0.0005",
        "--json",
        "a.json",
    )
    names = "serve-model-capacity-40", "serve-model-1x5000"
    status, table = command("bench", *names, *arguments, "--no-peers", "--device", device)
    served = json.loads(Path("a.json").read_text())["engines"][names[0]]["LATENS:nvfp4"]
    assert isinstance(served, dict), served
    token_bytes = 2 * 2 * 2 * (64 + 8) * 17 / 16  # layers, K and V, heads, codes and scales, residuals
    assert 0.95 < served["cache_tokens"] * token_bytes / 5e5 <= 1
    assert served["batch"] == 3
    assert min(served["step_us"], served["prefill_tokens_per_s"]) > 0
    assert status == 1
    assert f"FAILED {names[1]}: LATENS:nvfp4: a request needs" in table


def Engine():
    """What the child of the next test holds."""
    from latens.bench.serve import engine

    class Repeating(engine.Engine):
        def _prompt(self, length):
            return list(range(7, 7 + length))

        def answers(self, batch, length):
            engine._PREFILLED_TOKENS = length
            self.admit(batch, length)
            for _ in range(6):
                self._decode_step()
            pages = [self._scheduler.kv_cache_manager.get_block_ids(name)[0] for name in self._running]
            return [list(self._scheduler.requests[name].output_token_ids) for name in self._running], pages

    return Repeating()


@needs_vllm
@pytest.mark.timeout(900)
def test_a_copied_request_answers_as_a_prefilled_one_from_pages_of_its_own(small_engine, device, tmp_path):
    folder, options = small_engine
    options |= {"model": str(folder), "attention_backend": "LATENS", "skip_tokenizer_init": True}
    options |= {"kv_cache_memory_bytes": 2**24, "gpu_memory_utilization": 0.01}
    child = Child(Path(__file__).stem, serve.environment(torch.device(device), tmp_path), tmp_path / "log")
    try:
        child.receive()
        child.call("start", options)
        answers, pages = child.call("answers", 3, 50)
    finally:
        child.close()
    assert len(set(answers[0])) > 3
    assert answers[0][:6] == answers[1][:6] == answers[2][:6]
    assert len(set().union(*pages)) == sum(map(len, pages))
