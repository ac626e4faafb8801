"""The `latens` command. Each subcommand imports what it needs, so that `--help` need not wait for torch."""

import importlib.util
import json
import os
import resource
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from latens._decoder.defaults import CHAT_MAX_TOKENS, MAX_TOKENS, TEMPERATURE
from latens._terminal import (
    DEFAULT_MODEL,
    choose_device,
    console,
    ending_cleanly,
    one_line_errors,
    progress,
    read_text,
    write_whole,
)

if TYPE_CHECKING:
    from latens._decoder.checkpoint import Checkpoint
    from latens._decoder.network import Network

__all__ = ["main"]

_app = typer.Typer(
    help="LLM inference on compressed weights and caches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_Model = Annotated[str, typer.Option(metavar="DIR_OR_HUB_ID", help="A checkpoint: 16-bit, FP8 or NVFP4.")]
_Weights = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="bf16, fp16, fp8, nvfp4 or mxfp4. By default, as stored.")
]
_Cache = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="bf16, fp16, fp8 or nvfp4. By default, 16 bits.")
]
_Statistics = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="Where to keep a quantized cache's statistics. By default they are measured; none uses none.",
    ),
]
_Device = Annotated[
    str | None, typer.Option(metavar="D", help="cpu, cuda or cuda:N. By default, a GPU if any.")
]
_Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
_JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the results as JSON.")]
_PlotFile = Annotated[
    Path | None, typer.Option("--plot", metavar="FILE", help="Draw them as .svg, .png or .pdf.")
]
_System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")]
_MaxTokens = Annotated[int, typer.Option(metavar="N", help="The most new tokens of an answer.")]
_Temperature = Annotated[
    float | None, typer.Option(metavar="T", help=f"0 is greedy. By default, {TEMPERATURE}.")
]
_TopK = Annotated[
    int | None, typer.Option(metavar="K", help="Keep the K likeliest tokens. By default, 0: all.")
]
_TopP = Annotated[
    float | None, typer.Option(metavar="P", help="Of those, keep this much probability. By default, 1.")
]
_Seed = Annotated[int | None, typer.Option(metavar="S", help="By default, a random one.")]
_GenerationConfig = Annotated[
    bool,
    typer.Option("--generation-config", help="Default to the checkpoint's temperature, top-k and top-p."),
]


@_app.command("generate")
def _generate(
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="- reads standard input.")] = None,
    file: Annotated[Path | None, typer.Option(metavar="TEXT_FILE", help="Read the prompt from here.")] = None,
    system: _System = None,
    model: _Model = DEFAULT_MODEL,
    weights: _Weights = None,
    cache: _Cache = None,
    statistics: _Statistics = None,
    device: _Device = None,
    max_tokens: _MaxTokens = MAX_TOKENS,
    temperature: _Temperature = None,
    top_k: _TopK = None,
    top_p: _TopP = None,
    seed: _Seed = None,
    generation_config: _GenerationConfig = False,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    as_json: _Json = False,
) -> None:
    """Answer or continue a prompt."""
    if (prompt is None) == (file is None):
        raise ValueError("generate takes one prompt: PROMPT, - for standard input, or --file TEXT_FILE")
    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw skips")
    text = read_text(file or Path("-")) if prompt is None or prompt == "-" else prompt

    import torch

    from latens._checks import require_sizes
    from latens._decoder.model import Model
    from latens._decoder.sampling import choose_sampling

    require_sizes("generate", 0, max_tokens=max_tokens)
    choose_sampling(temperature, top_k, top_p, seed)  # refuses before a download
    place = choose_device(device)
    loaded = Model.load(model, weights, cache, place, statistics=statistics)
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": text}]
    run = loaded.generate(
        text if system is None else messages,
        max_tokens,
        temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        raw=raw,
        generation_config=generation_config,
    )
    if as_json:
        result: dict[str, object] = {"text": "".join(run)}
        result |= {name: getattr(run, name) for name in ("prompt_ids", "token_ids", "tokens_per_second")}
        print(json.dumps(result))
        return
    for piece in run:
        print(piece, end="", flush=True)
    print(flush=True)
    if not run.token_ids:
        return
    network, tokens = loaded._network, len(run.prompt_ids) + len(run.token_ids)
    if place.type == "cuda":
        peak = torch.cuda.max_memory_allocated(place)
    else:
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    full = " The context is full." * (tokens == network.config.context)
    print(
        f"{len(run.token_ids)} tokens at {run.tokens_per_second:.1f} tokens/s, after "
        f"{run.seconds_to_first_token:.2f} s for a prompt of {len(run.prompt_ids)}.{full}\n"
        f"Memory on {place}: {network.nbytes / 1e6:,.0f} MB of {network.formats.weights} weights, "
        f"{tokens * network.cache_bytes_per_token / 1e6:,.1f} MB of {network.formats.cache} cache, "
        f"{peak / 1e6:,.0f} MB at the peak.",
        file=sys.stderr,
    )


@_app.command("chat")
def _chat(
    system: _System = None,
    resume: Annotated[Path | None, typer.Option(metavar="FILE", help="Go on from what /save wrote.")] = None,
    model: _Model = DEFAULT_MODEL,
    weights: _Weights = None,
    cache: _Cache = None,
    statistics: _Statistics = None,
    device: _Device = None,
    max_tokens: _MaxTokens = CHAT_MAX_TOKENS,
    temperature: _Temperature = None,
    top_k: _TopK = None,
    top_p: _TopP = None,
    seed: _Seed = None,
    generation_config: _GenerationConfig = False,
) -> None:
    """Hold a conversation, a line for each message."""
    from latens._checks import require_sizes
    from latens._decoder.chat import converse, first_messages
    from latens._decoder.conversation import Conversation
    from latens._decoder.model import Model
    from latens._decoder.sampling import choose_sampling

    require_sizes("chat", 1, max_tokens=max_tokens)
    choose_sampling(temperature, top_k, top_p, seed)  # refuses before a download
    messages = first_messages(system, resume)
    loaded = Model.load(model, weights, cache, choose_device(device), statistics=statistics)
    own = loaded._text.generation_config if generation_config else None
    sampling = choose_sampling(temperature, top_k, top_p, seed, own)
    converse(Conversation(loaded._speaker, loaded._text, messages, max_tokens, sampling))


@_app.command("quantize")
def _quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A 16-bit checkpoint's folder or hub id.")],
    folder: Annotated[Path, typer.Argument(metavar="OUT_DIR", help="A new or empty folder.")],
    format: Annotated[str, typer.Option(metavar="nvfp4", help="The weights' format.")] = "nvfp4",
) -> None:
    """Write an NVFP4 checkpoint, which transformers also loads."""
    from latens._decoder.checkpoint import Checkpoint, locate
    from latens._decoder.convert import remove_leftovers, require_vacant, write_nvfp4

    if format != "nvfp4":
        raise ValueError(f"--format must be nvfp4; got {format!r}")
    remove_leftovers(folder)
    require_vacant(folder)
    checkpoint = Checkpoint(locate(model))
    with ending_cleanly(), progress("layers", len(checkpoint.config.windows)) as advance:
        size = write_nvfp4(checkpoint, folder, advance)
    print(f"Wrote {size / 1e6:,.0f} MB of weights to {folder}")


@_app.command("perplexity")
def _perplexity(
    file: Annotated[Path, typer.Argument(metavar="TEXT_FILE", help="UTF-8 text; - reads standard input.")],
    model: _Model = DEFAULT_MODEL,
    weights: _Weights = None,
    cache: _Cache = None,
    statistics: _Statistics = None,
    device: _Device = None,
    reference: Annotated[
        str | None,
        typer.Option(metavar="DIR_OR_HUB_ID", help="The 16-bit model, where --model is quantized."),
    ] = None,
    as_json: _Json = False,
) -> None:
    """Measure perplexity on a text, and KL divergence from the 16-bit model."""
    text = read_text(file)

    from latens._decoder.checkpoint import Checkpoint, locate
    from latens._decoder.model import Model
    from latens._decoder.quality import compare, windows_of

    place = choose_device(device)
    loaded = Model.load(model, weights, cache, place, statistics=statistics)
    network = loaded._network
    windows = windows_of(loaded._text.plain(text), loaded._text.start, network.config.context)
    if not windows:
        raise ValueError(f"{file} must have a token to predict; got {len(text)} characters")
    checkpoint = Checkpoint(locate(reference or model))
    original = _original(network, checkpoint, own=reference is None)
    if original is None and reference is not None:
        raise ValueError(f"--reference must be 16-bit, with the model's vocabulary; got {reference!r}")

    networks = [network] if original is None or original is network else [original, network]
    tokens = sum(len(window) - 1 for window in windows)
    with progress("tokens", tokens) as advance:
        scores = compare(networks, windows, advance=advance)
    perplexity, kl, theirs = scores[-1].perplexity, scores[-1].kl, scores[0].perplexity
    if as_json:
        compared = {"reference_perplexity": theirs, "kl": kl}
        result = {"tokens": tokens, "perplexity": perplexity}
        print(json.dumps(result | (compared if original else dict.fromkeys(compared))))
        return
    print(f"Perplexity {perplexity:.3f} over {tokens:,} tokens")
    if original:
        print(f"KL divergence {kl:.5f} nats a token from the 16-bit model, whose perplexity is {theirs:.3f}")
    else:
        print("For KL divergence, name the 16-bit model with --reference")


def _original(network: "Network", checkpoint: "Checkpoint", *, own: bool) -> "Network | None":
    """The 16-bit model, if the checkpoint holds it. Weights that `network` already has are shared."""
    from latens._decoder.model import load_network

    plain = checkpoint.plain_format
    if checkpoint.quantized or checkpoint.config.vocabulary != network.config.vocabulary:
        return None
    if not own or network.formats.weights != plain:
        return load_network(checkpoint, None, None, network.device)
    return network if network.formats.cache == plain else network.with_cache(plain)


@_app.command("check")
def _check(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="The folder or hub id of a causal transformers model.")
    ],
    caches: Annotated[
        list[str] | None,
        typer.Option(
            "--cache",
            metavar="FORMAT",
            help="fp8, fp8_block (MLA) or nvfp4. Repeatable. By default, all that apply.",
        ),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(metavar="TEXT_FILE", help="Your own UTF-8 text; - reads standard input."),
    ] = None,
    tokens: Annotated[int, typer.Option(metavar="N", help="The most tokens of text to score.")] = 4096,
    codes: Annotated[int, typer.Option(metavar="N", help="How many codes to hide. 0 skips recall.")] = 32,
    context: Annotated[
        int | None,
        typer.Option(metavar="N", help="The longest sequence. By default, 4096 or the model's if less."),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="bf16, fp16 or fp32. By default, fp32 on a CPU, 16 bits on a GPU."),
    ] = None,
    device: _Device = None,
    json_file: _JsonFile = None,
    plot_file: _PlotFile = None,
) -> None:
    """Measure what each quantized cache costs a model.

    The exit status is 3 if a format ruins the model.
    """
    _check_outputs(json_file, plot_file)
    text = None if file is None else read_text(file)

    from latens._cache_check import report, run

    results = run(model, caches or [], text, tokens, codes, context, dtype, choose_device(device))
    report.show(results)
    if json_file is not None:
        write_whole(json_file, f"{json.dumps(results, indent=2)}\n".encode())
    if plot_file is not None:
        importlib.import_module("latens._cache_check.plot").draw(results, plot_file)
    if any(row["verdict"] == "ruined" for row in results["formats"].values()):
        raise typer.Exit(3)


@_app.command("info")
def _show_info() -> None:
    """Show this build and the devices that it can use."""
    import torch

    from latens import _core

    table = Table.grid(padding=(0, 2))
    table.add_row("version", f"{_core.version}, commit {_core.commit}")
    table.add_row("GPU kernels", ", ".join(f"sm_{n}" for n in _core.architectures) or "none in this build")
    table.add_row("cpu", f"{_core.instruction_set()}, {torch.get_num_threads()} threads")
    for index, (name, capability, backend) in enumerate(_core.gpus()):
        support = f"backend {backend}" if backend else "not supported by this build"
        table.add_row(f"cuda:{index}", f"{name}, sm_{capability}, {support}")
    console().print(table)


@_app.command("bench")
def _bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SUITE]...",
            help="A suite (decode, prefill, append, sparse, entries, selection, gemm, generate, serve), "
            "a glob over its rows "
            "('mla-nvfp4-*'), or any row name, such as mla-nvfp4-h24-q2-7x5000 or serve-llama-8x4096. "
            "By default, every suite but serve, which starts vLLM engines.",
        ),
    ] = None,
    json_file: _JsonFile = None,
    plot_file: _PlotFile = None,
    device: _Device = None,
    no_peers: Annotated[bool, typer.Option("--no-peers", help="Time Latens alone.")] = False,
    against: Annotated[
        str | None,
        typer.Option(metavar="WORD", help="Show only the peers with WORD in their name, such as FP8."),
    ] = None,
    saved: Annotated[
        list[Path] | None,
        typer.Option("--from-json", metavar="FILE", help="Show saved results; measure nothing. Repeatable."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="DIR_OR_HUB_ID", help="serve: a model, in place of random weights.")
    ] = None,
    contenders: Annotated[
        list[str] | None,
        typer.Option(
            "--contender",
            metavar="[BACKEND:]CACHE",
            help="serve: an engine to time, such as LATENS:nvfp4 or fp8. Repeatable; the first is compared "
            "with the others.",
        ),
    ] = None,
    cache_gb: Annotated[
        float | None,
        typer.Option(metavar="GB", help="serve: each engine's cache memory. By default, 20."),
    ] = None,
    vllm: Annotated[
        str | None, typer.Option(metavar="JSON", help="serve: more arguments of vllm.LLM, as an object.")
    ] = None,
    logs: Annotated[
        Path | None, typer.Option(metavar="DIR", help="serve: keep the engines' logs here.")
    ] = None,
) -> None:
    """Time Latens beside the other libraries that are installed, or in vLLM beside its own backends."""
    from latens import bench
    from latens.bench import report, serve

    _check_outputs(json_file, plot_file)
    engine_options = model, contenders or None, cache_gb, vllm, logs
    for_engines = any(option is not None for option in engine_options)
    if not saved:
        settings = serve.Settings.parse(*engine_options) if for_engines else None
        results = bench.run(suites or [], choose_device(device), peers=not no_peers, settings=settings)
    elif device or no_peers or for_engines:
        raise ValueError("--from-json measures nothing, so it takes only globs, --against, --json and --plot")
    else:
        results = report.only_rows(report.load(saved), suites) if suites else report.load(saved)
    shown = report.only_peers(results, against) if against else results
    report.show(shown)
    if json_file is not None:
        write_whole(json_file, f"{json.dumps(results, indent=2)}\n".encode())
    if plot_file is not None:
        importlib.import_module("latens.bench.plot").draw(shown, plot_file, against)
    if results["failures"]:
        raise typer.Exit(1)


def _check_outputs(json_file: Path | None, plot_file: Path | None) -> None:
    """Refuses now what would otherwise fail after the measurements."""
    for option, path in (("--json", json_file), ("--plot", plot_file)):
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{option} must name a file in an existing folder; got {str(path)!r}")
        replaced = path is not None and (path.is_file() or not path.exists())
        if path is not None and replaced and not os.access(path.resolve().parent, os.W_OK):
            raise ValueError(f"{option} must name a file in a writable folder; got {str(path)!r}")
    if plot_file is None:
        return
    if json_file is not None and json_file.resolve() == plot_file.resolve():
        raise ValueError(f"--json and --plot must name different files; got {str(plot_file)!r} for both")
    if plot_file.suffix not in {".svg", ".png", ".pdf"}:
        raise ValueError(f"--plot must end in .svg, .png or .pdf; got {str(plot_file)!r}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"latens: {message}\n"
    with one_line_errors():
        _app(prog_name="latens")
