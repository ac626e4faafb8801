"""The `serve` suite: backends and cache types in real vLLM engines, started together and timed in turn."""

import fnmatch
import importlib.util
import json
import math
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from latens._terminal import console, ending_cleanly
from latens.bench.serve.process import Child, DoesNotFitError, EngineError
from latens.bench.serve.workload import USERS, Contender, Model, Workload, contenders_for
from latens.bench.suite import Row, Served

__all__ = ["CACHE_GB", "EngineError", "Settings", "measure", "row_of", "select"]

CACHE_GB = 20.0

ENGINE = "latens.bench.serve.engine"
_DECODE_TURNS = 8
_PREFILL_TURNS = 2
_SPARE_BYTES = 3.5e9  # for an engine's activations, graphs and context
_LONG = 16384
_ROWS = [
    "serve-llama-1x512",
    "serve-llama-32x1024",
    "serve-mla-1x512",
    "serve-mla-32x1024",
    "serve-llama-16x16384",
    "serve-mla-32x32768",
    "serve-llama-capacity-16384",
    "serve-mla-capacity-32768",
]


@dataclass(frozen=True)
class Settings:
    model: Model | None = None
    contenders: list[Contender] = field(default_factory=list)
    cache_gb: float = CACHE_GB
    options: dict[str, Any] = field(default_factory=dict)  # of vllm.LLM
    logs: Path | None = None

    @staticmethod
    def parse(
        model: str | None,
        contenders: list[str] | None,
        cache_gb: float | None,
        vllm: str | None,
        logs: Path | None,
    ) -> "Settings":
        """From the command's options."""
        if cache_gb is not None and not 0 < cache_gb < math.inf:
            raise ValueError(f"--cache-gb must be positive; got {cache_gb}")
        if logs is not None and not logs.is_dir():
            raise ValueError(f"--logs must be an existing folder; got {str(logs)!r}")
        try:
            options = json.loads(vllm or "{}")
        except ValueError:
            options = None
        if not isinstance(options, dict):
            raise ValueError(f"--vllm must be a JSON object; got {vllm!r}")
        chosen = [Contender.parse(text) for text in contenders or []]
        return Settings(
            None if model is None else Model.find(model), chosen, cache_gb or CACHE_GB, options, logs
        )


def _rows(settings: Settings) -> list[str]:
    if settings.model is None:
        return _ROWS
    long = min(_LONG, settings.model.config.get("max_position_embeddings", 2 * _LONG) // 2)
    return [f"serve-{USERS}-{size}" for size in ("1x512", "32x1024", f"capacity-{long}")]


def select(arguments: list[str], settings: Settings | None) -> list[str]:
    """The rows that `serve`, globs and row names stand for. `settings` is None if no option set any."""
    names = []
    for argument in arguments:
        standard = fnmatch.filter(_rows(settings or Settings()), "*" if argument == "serve" else argument)
        if not (found := [argument] if Workload.parse(argument) else standard):
            raise ValueError(
                "expected serve, a glob that matches its rows, or a row name such as serve-llama-8x4096 "
                f"or serve-mla-capacity-8192; got {argument!r}"
            )
        names += found
    if names:
        _check(names, settings or Settings())
    elif settings is not None:
        raise ValueError(
            "--model, --contender, --cache-gb, --vllm and --logs are for serve, and no row of it is named"
        )
    return list(dict.fromkeys(names))


def _check(names: list[str], settings: Settings) -> None:
    """Refuses now what would otherwise fail after other rows have been measured."""
    own = [name for name in names if name.startswith(f"serve-{USERS}-")]
    if own and settings.model is None:
        raise ValueError(f"{own[0]} needs --model")
    if settings.model is not None and not own:
        raise ValueError(f"--model is for rows such as serve-{USERS}-32x1024, and none is named")
    if not _has_vllm():
        raise ValueError("the serve rows need vLLM: pip install vllm")


def _has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


class _Engine:
    """A contender on a model. Once it has failed, `failure` says why and calls do nothing."""

    def __init__(self, child: Child, contender: Contender, model: Model, workloads: dict[str, Workload]):
        self.child, self.contender, self.model, self.workloads = child, contender, model, workloads
        self.name = str(contender)
        self.failure: str | None = None
        self.cache_tokens = 0
        self.served: dict[str, Served] = {}
        self.refusals: dict[str, str] = {}

    def receive(self) -> Any:
        try:
            return None if self.failure else self.child.receive()
        except EngineError as error:
            self.failure = str(error)

    def call(self, row: str, method: str, *arguments: object) -> Any:
        if self.failure or row in self.refusals:
            return None
        self.child.send(method, *arguments)
        try:
            return self.receive()
        except DoesNotFitError as refusal:
            self.call(row, "release")
            self.refusals[row] = str(refusal)


def measure(
    names: list[str], device: torch.device, settings: Settings, *, peers: bool
) -> dict[str, dict[str, Served | str]]:
    """For each row, each contender's figures or the reason that it has none, in the contenders' order."""
    log = console(stderr=True).print
    with ending_cleanly(), ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="latens-")))
        # All import vLLM now, so that a later wave's start is short and no import disturbs a timing.
        engines = []
        for model, workloads in _models(names, settings, scratch):
            stem = next(iter(workloads.values())).model
            for contender in contenders_for(model, settings.contenders)[: None if peers else 1]:
                file = (settings.logs or scratch) / f"{stem}-{str(contender).replace(':', '-')}.log"
                child = Child(ENGINE, environment(device, scratch), file)
                stack.callback(child.close)
                engines.append(_Engine(child, contender, model, workloads))
        for engine in engines:
            engine.receive()
        for wave in _waves(engines, _free_bytes(device), settings.cache_gb * 1e9):
            log(f"starting {', '.join(engine.name for engine in wave)}")
            _start(wave, settings, log)
            _time(wave, log)
            for engine in wave:
                engine.child.close()

    results: dict[str, dict[str, Served | str]] = {name: {} for name in names}
    for engine in engines:
        for name in engine.workloads:
            outcome = engine.served.get(name) or engine.refusals.get(name) or str(engine.failure)
            # vLLM's own choice can be a backend that was also named.
            results[name].setdefault(engine.name, outcome)
    return results


def row_of(name: str, contenders: dict[str, Served | str]) -> Row:
    """The first contender beside the others. A capacity row's batches differ, so its time is a token's."""
    refusals = {key: why for key, why in contenders.items() if isinstance(why, str)}
    times = {
        key: served["step_us"] / (served["batch"] if "-capacity-" in name else 1)
        for key, served in contenders.items()
        if not isinstance(served, str)
    }
    first = next(iter(contenders))
    if first in refusals:
        raise EngineError(f"{first}: {refusals[first]}")
    return Row(times.pop(first), 0.0, 0.0, None, [first], peers=times, refusals=refusals)


def _models(
    names: list[str], settings: Settings, scratch: Path
) -> Iterator[tuple[Model, dict[str, Workload]]]:
    groups: dict[str, dict[str, Workload]] = {}
    for name in names:
        if (workload := Workload.parse(name)) is None:
            raise ValueError(f"expected the name of a row of this suite; got {name!r}")
        groups.setdefault(workload.model, {})[name] = workload
    for stem, workloads in groups.items():
        longest = max(workloads.values(), key=lambda workload: workload.length)
        if longest.shape is not None:
            yield Model.of_shape(longest.shape, longest.layers, longest.length, scratch / stem), workloads
        else:
            assert settings.model is not None
            yield settings.model, workloads


def environment(device: torch.device, scratch: Path) -> dict[str, str]:
    local = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    # The engine's core must be in the process that steps it.
    variables = local | dict(os.environ) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TMPDIR": str(scratch)}
    if device.type != "cuda":
        return variables | {"CUDA_VISIBLE_DEVICES": ""}
    index, visible = torch.cuda.current_device(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return variables | {"CUDA_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index)}


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _waves(engines: list[_Engine], free_bytes: float, cache_bytes: float) -> list[list[_Engine]]:
    """Sets of engines that fit in memory together. A model's first two share one, if they can at all."""

    def need(some: list[_Engine]) -> float:
        return sum(engine.model.weight_bytes + cache_bytes + _SPARE_BYTES for engine in some)

    pairs, others = [], []
    for model in {engine.model.folder: engine.model for engine in engines}.values():
        alive = [engine for engine in engines if engine.model is model and not engine.failure]
        paired = 2 if need(alive[:2]) <= free_bytes else 0
        pairs.append(alive[:paired])
        others += [[engine] for engine in alive[paired:]]
    waves: list[list[_Engine]] = []
    for group in filter(None, pairs + others):
        if roomy := next((wave for wave in waves if need(wave + group) <= free_bytes), None):
            roomy += group
        else:
            waves.append(group)
    return waves


def engine_options(folder: Path, random: bool) -> dict[str, Any]:
    """Of `vllm.LLM`. The caller adds the cache's size."""
    return {
        "model": str(folder),
        "gpu_memory_utilization": 0.01,  # with the size given, vLLM only checks that this much is free
        "max_model_len": -1,  # the model's own, or what the cache holds
        "max_num_batched_tokens": 8192,  # as in `vllm serve`
        "load_format": "gaussian" if random else "auto",
        "skip_tokenizer_init": True,
    }


def _start(wave: list[_Engine], settings: Settings, log: Callable[[str], object]) -> None:
    for engine in wave:
        options = engine_options(engine.model.folder, engine.model.random) | {
            "attention_backend": engine.contender.backend,
            "kv_cache_dtype": engine.contender.cache,
            "kv_cache_memory_bytes": round(settings.cache_gb * 1e9),
        }
        batches = [workload.batch for workload in engine.workloads.values()]
        if all(batches):  # larger batches' graphs would only lengthen the start
            options["max_num_seqs"] = max(filter(None, batches))
        engine.child.send("start", options | settings.options)
    for engine in wave:
        if started := engine.receive():
            backend, engine.cache_tokens = started
            engine.name = str(Contender(backend, engine.contender.cache))
        else:
            log(f"{engine.name} did not start: {engine.failure}")


def _time(wave: list[_Engine], log: Callable[[str], object]) -> None:
    for row, workload in {row: w for engine in wave for row, w in engine.workloads.items()}.items():
        engines = [engine for engine in wave if row in engine.workloads]
        batches = {engine: engine.call(row, "admit", workload.batch, workload.length) for engine in engines}
        steps: dict[_Engine, list[float]] = {engine: [] for engine in engines}
        rates: dict[_Engine, list[float]] = {engine: [] for engine in engines}
        for engine in _turns(engines, _DECODE_TURNS):
            steps[engine].append(engine.call(row, "decode"))
        for engine in engines:
            engine.call(row, "release")
        for engine in _turns(engines, _PREFILL_TURNS):
            rates[engine].append(engine.call(row, "prefill", batches[engine], workload.length))
        for engine in engines:
            if engine.failure or row in engine.refusals:
                continue
            low, step_us, high = statistics.quantiles(steps[engine])
            engine.served[row] = Served(
                step_us=step_us,
                step_spread=(high - low) / step_us,
                batch=batches[engine],
                output_tokens_per_s=batches[engine] / step_us * 1e6,
                prefill_tokens_per_s=max(rates[engine]),
                cache_tokens=engine.cache_tokens,
            )
            log(f"{row} {engine.name}: {step_us:.0f} µs a step of {batches[engine]}")


def _turns(engines: list[_Engine], rounds: int) -> Iterator[_Engine]:
    """There and back again, so that a steady drift of the clocks weighs alike on all."""
    for number in range(rounds):
        yield from reversed(engines) if number % 2 else engines
