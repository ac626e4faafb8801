"""`latens check`: what each quantized cache costs a transformers model. docs/check.md is the manual.

A format is known here only as `LatensCache(format)`, so whatever that cache does is what gets measured.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch

from latens import _core
from latens._cache_check import measure, report
from latens._cache_check.material import hide_codes
from latens._cache_check.source import Source
from latens._checks import require_sizes
from latens._decoder.quality import compare_readers, windows_of
from latens._formats import FORMAT_OF
from latens._statistics.sample import prose
from latens._terminal import device_name, progress

_FORMATS = ("fp8", "fp8_block", "nvfp4")
_CONTEXT = 4096
_LAYER_TOKENS = 1024
_MOST_CODES = 4096


def run(
    name: str,
    formats: Sequence[str],
    text: str | None,
    tokens: int,
    codes: int,
    context: int | None,
    dtype: str | None,
    device: torch.device,
) -> report.Report:
    for format in formats:
        if format not in _FORMATS:
            raise ValueError(f"--cache must be one of {', '.join(_FORMATS)}; got {format!r}")
    require_sizes("check", 2, tokens=tokens, context=_CONTEXT if context is None else context)
    if not 0 <= codes <= _MOST_CODES:
        raise ValueError(f"--codes must be from 0 to {_MOST_CODES}; got {codes}")

    source = Source(name, dtype, device)
    if context is None:
        context = min(_CONTEXT, source.context or _CONTEXT)
    elif source.context and context > source.context:
        raise ValueError(f"--context must be at most the model's {source.context}; got {context}")
    if "fp8_block" in formats and not source.is_mla:
        raise ValueError(f"--cache fp8_block is for MLA, which {name} does not have")
    start, ids = source.text.start, source.text.plain(prose() if text is None else text)
    windows = windows_of(ids[: tokens + (not start)], start, context)
    if len(ids) < 2:
        raise ValueError(f"--file must hold at least 2 tokens; got {len(ids)}")
    passages = hide_codes(source.text, ids, codes, context)
    source.require_known(*windows, *(passage.ids for passage in passages))

    model = source.load()
    wanted = dict.fromkeys(formats or [each for each in _FORMATS if source.is_mla or each != "fp8_block"])
    refused = {format: why for format in wanted if (why := measure.refusal(model, format))}
    caches = [source.reference, *(format for format in wanted if format not in refused)]
    if len(caches) == 1:
        raise ValueError(f"{name} can take none of these caches: {'; '.join(refused.values())}")

    scored, sample = sum(len(window) - 1 for window in windows), windows[0][:-1][:_LAYER_TOKENS]
    total = len(caches) * (scored + len(sample) + sum(len(passage.ids) - 1 for passage in passages))
    with progress("tokens", total) as advance:
        readers = [partial(measure.logits_of, model, format) for format in caches]
        scores = compare_readers(readers, windows, 1, lambda count: advance(count * len(caches)))
        if not math.isfinite(scores[0].perplexity):
            raise ValueError(f"{name} gives NaN or infinity even with a {source.reference} cache")
        layers, sizes = measure.layer_errors(model, caches, sample, advance)
        recalls = [measure.recall(model, format, passages, advance) for format in caches]

    rows = map(partial(report.row_of, reference=recalls[0]), sizes, scores, recalls, layers)
    results: report.Report = {
        "model": name,
        "device": device_name(device),
        "dtype": FORMAT_OF[source.dtype],
        "commit": _core.commit,
        "text": "built-in" if text is None else "given",
        "tokens": scored,
        "codes": codes,
        "context": context,
        "reference": source.reference,
        "formats": dict(zip(caches, rows, strict=True)),
        "refused": refused,
    }
    results["formats"][source.reference]["verdict"] = "reference"
    return results
