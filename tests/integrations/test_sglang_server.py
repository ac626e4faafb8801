"""SGLang's server on a GPU, started as a user starts it. `-n` runs the tests' servers side by side."""

import contextlib
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

import latens
from support import sglang_models

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("sglang") is None, reason="needs sglang"),
    pytest.mark.timeout(900),
]

REQUESTS, PREFIX, TOKENS = 32, 83, 100_000
# Small, so that a server starts quickly, prompts come in chunks, and the larger batches run outside graphs.
SIZES = f"--max-total-tokens {TOKENS} --context-length 1024 --chunked-prefill-size 256"
SIZES += " --cuda-graph-bs-decode 3 16 --cuda-graph-bs-prefill 16 128"
# The pool is TOKENS long at any fraction. SGLang wants the rest free, and others may be using the GPU.
SIZES += " --mem-fraction-static 0.99"
CHAIN = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
TREE = "--speculative-num-steps 3 --speculative-eagle-topk 3 --speculative-num-draft-tokens 10"
STORY = (
    "The keeper of the lighthouse climbed the stairs each night, lit the lamp, and wrote the weather in his"
    " book. On Monday it rained, on Tuesday the wind blew from the north, on Wednesday a ship came by, and on"
    " Thursday the fog lay on the water until noon. "
)


@dataclass(frozen=True)
class Case:
    model: str
    cache: str = "auto"
    draft: str | None = None  # "self" is the model as its own draft
    flags: str = ""
    scale: float = 1.0
    accepted: float = 0  # the least mean of the tokens that a step gives


CASES = {
    "real": Case("real"),
    "real-fp8-scales": Case("real", "fp8_e4m3", scale=1 / 64),  # which clips values at 7, and so shows
    "real-nvfp4": Case("real", "nvfp4"),
    "mla": Case("mla"),
    "mla-fp8": Case("mla", "fp8_e4m3"),
    "mla-nvfp4": Case("mla", "nvfp4"),
    "windows-tree": Case("windows", draft="self", flags=TREE, accepted=2),
    "real-chain": Case("real", draft="self", flags=CHAIN, accepted=3.3),
    "real-nvfp4-tree": Case("real", "nvfp4", "self", TREE, accepted=2),
    "mla-nvfp4-mtp-tree-page1": Case("mla", "nvfp4", "mtp", f"{TREE} --page-size 1"),
    "real-ngram": Case("real", draft="ngram", accepted=1.5),
    "real-fp8-eagle-tree": Case("real", "fp8_e4m3", "eagle", TREE),
    "mla-mtp-chain": Case("mla", draft="mtp", flags=CHAIN),
}


def arguments(case, model, folder):
    import transformers

    words = ["--model-path", model, "--attention-backend", "latens", "--kv-cache-dtype", case.cache]
    words += ["--dtype", "bfloat16", *SIZES.split(), *case.flags.split()]
    if case.model != "real":
        words += ["--skip-tokenizer-init"]
    if case.scale != 1:
        config = transformers.AutoConfig.from_pretrained(model)
        words += [
            "--quantization-param-path",
            sglang_models.write_scales(folder / "s.json", config, case.scale),
        ]
    algorithm = {None: None, "self": "STANDALONE", "ngram": "NGRAM"}.get(case.draft, "EAGLE")
    if algorithm:
        words += ["--speculative-algorithm", algorithm]
    if case.draft in (heads := {"eagle": sglang_models.eagle_head, "mtp": sglang_models.mtp_layer}):
        words += ["--speculative-draft-model-path", heads[case.draft](model, folder / "draft")]
    elif case.draft == "self":
        words += ["--speculative-draft-model-path", model]
    return words


@contextlib.contextmanager
def server(words, folder):
    """Gives a function that sends it a request."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data)
        request.add_header("Content-Type", "application/json")
        with opener.open(request) as reply:
            return json.load(reply)

    loopback = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    loopback["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
    command = [sys.executable, "-m", "sglang.launch_server", "--host", "127.0.0.1", "--port", str(port)]
    log = folder / "server.log"
    with log.open("w") as output:
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        process = subprocess.Popen([*command, *words], env=os.environ | loopback, **options)
    (folder / "server.pid").write_text(str(process.pid))  # for whoever has to clean up after a killed test
    try:
        while "ready to roll" not in log.read_text():
            assert process.poll() is None, "the server ended as it started"
            time.sleep(0.2)
        yield ask
    except BaseException:
        print(log.read_text()[-6000:])
        raise
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        (folder / "server.pid").unlink()


def prompts(case, model):
    """All but every fourth begin as the first does, with a prefix that ends inside a page."""
    import transformers

    if case.model == "real":
        ids = transformers.AutoTokenizer.from_pretrained(model)(STORY * 8).input_ids
    else:
        ids = torch.randint(100, 500, (400,), generator=torch.Generator().manual_seed(0)).tolist()
    return [(ids[:PREFIX] if i % 4 < 3 else []) + ids[3 * i + 1 : 8 * i + 6] for i in range(REQUESTS)]


def generate(ask, index, prompt):
    sampling = {"temperature": 0, "max_new_tokens": 24 + index, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 4}
    return ask("generate", body)["meta_info"]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_server_matches_transformers(gpu, request, tmp_path, case):
    real = case.model == "real"
    model = str(request.getfixturevalue("real_model") if real else sglang_models.seeded(tmp_path, case.model))
    texts = prompts(case, model)
    with server(arguments(case, model, tmp_path), tmp_path) as ask, ThreadPoolExecutor(REQUESTS) as pool:
        results = [generate(ask, 0, texts[0])]
        results += pool.map(generate, [ask] * (REQUESTS - 1), range(1, REQUESTS), texts[1:])
        memory = ask("server_info")["internal_states"][0]["memory_usage"]

    tokens = [[entry[1] for entry in result["output_token_logprobs"]] for result in results]
    tops = [torch.tensor([[x[:2] for x in step] for step in r["output_top_logprobs"]]) for r in results]
    answers = list(zip(texts, tokens, [top[..., 1].long().tolist() for top in tops], strict=True))
    exact, rounded = (sglang_models.load(model, dtype, gpu) for dtype in (torch.float32, torch.bfloat16))
    expected = sglang_models.logprobs(exact, answers, case.cache, case.scale)

    def distance(logprobs):
        return (logprobs - expected).abs().mean().item()

    # The reference's cache is plain, so a fitted one is measured from the unquantized model.
    is_fitted = case.cache != "auto" and case.scale == 1
    unquantized = sglang_models.logprobs(exact, answers)
    error = (torch.cat(tops)[..., 0] - (unquantized if is_fitted else expected)).abs().mean().item()
    rounding = distance(sglang_models.logprobs(rounded, answers, case.cache, case.scale))
    quantizing = distance(unquantized)
    accepted = sum(map(len, tokens)) / sum(
        r.get("spec_verify_ct") or len(t) for r, t in zip(results, tokens, strict=True)
    )
    print(f"{error=:.4f} {rounding=:.4f} {quantizing=:.4f} {accepted=:.2f} {memory=}")

    assert [len(own) for own in tokens] == [24 + i for i in range(REQUESTS)]
    assert all(result["cached_tokens"] >= PREFIX // 32 * 32 for result in results[1::4])
    if not is_fitted:
        assert error <= 2 * rounding
    elif real and case.cache == "nvfp4":  # where fitting gains far more than BF16 and FP8 products cost
        assert error < quantizing
    else:
        assert error <= rounding + quantizing
    if case.scale != 1:
        assert 4 * error < distance(sglang_models.logprobs(exact, answers, case.cache))
    assert accepted >= case.accepted
    config, format = exact.config, sglang_models.FORMATS.get(case.cache, "bf16")
    if case.model == "mla":
        layer = latens.MLACache(1, 1, format=format)
    else:
        layer = latens.KVCache(1, 1, config.num_key_value_heads, config.head_dim, format=format)
    gigabytes = TOKENS * config.num_hidden_layers * layer.bytes_per_token / 2**30
    assert memory["kvcache"] == pytest.approx(gigabytes, abs=0.001)  # to which SGLang rounds
