"""The figures as JSON holds them, the verdict on each format, and both in words."""

import math
from typing import TypedDict

from latens._cache_check.measure import Recall
from latens._decoder.quality import Quality
from latens._terminal import console, table_of

SAFE_KL = 0.01
RUINOUS_KL = 0.2
_SAFE_RECALL = 0.8  # as a share of the reference's probability
_LEAST_RECALL = 0.05  # a model that recalls less than this has nothing to lose
_WORST = 3


class Row(TypedDict):
    """A figure is None if it is not finite, or was not measured."""

    verdict: str
    bytes_per_token: int
    kl: float | None
    perplexity: float | None
    same_top: float
    codes_recalled: int | None
    code_probability: float | None
    recall_share: float | None
    worst_layers: list[int]
    layer_errors: dict[int, float | None]


class Report(TypedDict):
    model: str
    device: str
    dtype: str
    commit: str
    text: str
    tokens: int
    codes: int
    context: int
    reference: str
    formats: dict[str, Row]
    refused: dict[str, str]  # formats that the model cannot take, and why


def _finite(figure: float) -> float | None:
    return figure if math.isfinite(figure) else None


def row_of(
    size: int, score: Quality, recall: Recall | None, layers: dict[int, float], *, reference: Recall | None
) -> Row:
    share = None
    if recall and reference and reference.probability >= _LEAST_RECALL:
        share = recall.probability / reference.probability
    if not score.kl < RUINOUS_KL or (recall and math.isnan(recall.probability)):
        verdict = "ruined"
    else:
        verdict = "safe" if score.kl < SAFE_KL and (share is None or share >= _SAFE_RECALL) else "lossy"
    ranked = sorted(layers, key=lambda n: -math.inf if math.isnan(layers[n]) else -layers[n])
    return {
        "verdict": verdict,
        "bytes_per_token": size,
        "kl": _finite(score.kl),
        "perplexity": _finite(score.perplexity),
        "same_top": score.same_top,
        "codes_recalled": recall.recalled if recall else None,
        "code_probability": _finite(recall.probability) if recall else None,
        "recall_share": None if share is None else _finite(share),
        "worst_layers": ranked[:_WORST],
        "layer_errors": {layer: _finite(error) for layer, error in layers.items()},
    }


def quantized(report: Report) -> dict[str, Row]:
    return {name: row for name, row in report["formats"].items() if name != report["reference"]}


def shown(figure: float | None, style: str) -> str:
    return "NaN" if figure is None else format(figure, style)


def show(report: Report) -> None:
    out, codes, reference = console(), report["codes"], report["formats"][report["reference"]]
    hidden = f", and {codes} codes hidden in passages of {report['context']:,}" if codes else ""
    out.print(f"{report['model']} in {report['dtype']} on {report['device']}")
    out.print(f"{report['tokens']:,} tokens of {report['text']} text{hidden}\n")
    recall = [">recalled", ">p(code)"] if codes else []
    table = table_of("cache", ">bytes/token", ">KL", ">perplexity", *recall, "worst layers")
    for name, row in report["formats"].items():
        cells = [f"{row['bytes_per_token']:,}", shown(row["kl"], ".4f"), shown(row["perplexity"], ".2f")]
        if codes:
            cells += [f"{row['codes_recalled']}/{codes}", shown(row["code_probability"], ".2f")]
        worst = (f"{layer} ({shown(row['layer_errors'][layer], '.0%')})" for layer in row["worst_layers"])
        table.add_row(name, *cells, ", ".join(worst))
    out.print(table, "")
    for name, row in quantized(report).items():
        out.print(_in_words(name, row, reference), style="bold red" if row["verdict"] == "ruined" else None)
    for name, why in report["refused"].items():
        out.print(f"{name} cannot hold this model's cache: {why}")
    if codes and reference["recall_share"] is None:
        out.print(f"The model recalls too little with {report['reference']} for recall to count.")


def _in_words(name: str, row: Row, reference: Row) -> str:
    costs = [
        f"perplexity goes from {shown(reference['perplexity'], '.2f')} to {shown(row['perplexity'], '.2f')}",
        f"the likeliest token changes {1 - row['same_top']:.0%} of the time",
    ]
    if row["recall_share"] is not None:
        costs.append(f"a hidden code keeps {row['recall_share']:.0%} of its probability")
    opening = {
        "safe": "is safe for this model",
        "lossy": "costs this model accuracy",
        "ruined": "RUINS this model, so do not use it",
    }
    return f"{name} {opening[row['verdict']]}: {'; '.join(costs)}."
