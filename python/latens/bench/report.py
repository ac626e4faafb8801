"""Results as JSON holds them, and as tables."""

import json
from collections.abc import Sequence
from dataclasses import fields, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypedDict

from rich.table import Table

from latens._terminal import console, table_of
from latens.bench.suite import Row, Served


class Report(TypedDict):
    device: str
    commit: str | None
    torch: str
    versions: dict[str, str]  # of the peers' packages
    limits: dict[str, float]
    rows: dict[str, dict[str, Any]]  # the fields of a Row
    engines: dict[str, dict[str, Served | str]]  # by row and contender: figures, or why there are none
    failures: dict[str, str]


def rows_of(report: Report) -> dict[str, Row]:
    known = [field.name for field in fields(Row)]  # another release's file may have others
    return {
        name: Row(**{key: row[key] for key in known if key in row}) for name, row in report["rows"].items()
    }


def fastest_peer(row: Row) -> str | None:
    return min(row.peers, key=row.peers.__getitem__, default=None)


def load(paths: Sequence[Path]) -> Report:
    """Several files of one device are one report. Of a row in two, the later counts."""
    first, *others = map(_load, paths)
    for other in others:
        if other["device"] != first["device"]:
            raise ValueError(f"--from-json must name one device's results; got {other['device']} too")
        for name in [*other["rows"], *other["failures"]]:
            for part in first["rows"], first["engines"], first["failures"]:
                part.pop(name, None)
        first["rows"] |= other["rows"]
        first["engines"] |= other["engines"]
        first["failures"] |= other["failures"]
        first["versions"] |= other["versions"]
        first["limits"] = first["limits"] or other["limits"]
    return first


def _load(path: Path) -> Report:
    try:
        saved: Any = {"versions": {}, "engines": {}} | json.loads(path.read_text())
        report: Report = saved
        _lines(report)  # reads every field that is shown
    except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"expected JSON written by `latens bench`; {str(path)!r} has {error!r}") from None
    return report


def only_rows(report: Report, globs: Sequence[str]) -> Report:
    """The rows that match, in the globs' order."""
    names = []
    for glob in globs:
        found = [name for name in [*report["rows"], *report["failures"]] if fnmatch(name, glob)]
        if not found:
            raise ValueError(f"expected a glob that matches a saved row; got {glob!r}")
        names += found

    def kept(part: dict[str, Any]) -> dict[str, Any]:
        return {name: part[name] for name in names if name in part}

    result = report.copy()
    result["rows"], result["engines"] = kept(report["rows"]), kept(report["engines"])
    result["failures"] = kept(report["failures"])
    return result


def only_peers(report: Report, word: str) -> Report:
    """Keeps the peers whose names have the word, in either case."""
    result = report.copy()
    result["rows"] = {
        name: vars(replace(row, peers={p: us for p, us in row.peers.items() if word.lower() in p.lower()}))
        for name, row in rows_of(report).items()
    }
    return result


def show(report: Report) -> None:
    out = console()
    for line in _lines(report):
        out.print(line)


def microseconds(us: float) -> str:
    return f"{us:.1f}" if us < 100 else f"{us:.0f}"


def _kernel_table(rows: dict[str, Row]) -> Table:
    table = table_of(
        "row", ">µs", ">GB/s", ">TFLOP/s", ">limit", ">ratio", "fastest peer, µs", "other peers, µs"
    )
    for name, row in rows.items():
        peers = sorted(row.peers.items(), key=lambda peer: peer[1])
        best, *others = [f"{peer} {microseconds(us)}" for peer, us in peers] or [""]
        rates = [f"{row.gb_s:.0f}", f"{row.tflop_s:.4g}", f"{row.share:.0%}"] if row.gb_s else [""] * 3
        ratio = f"{peers[0][1] / row.us:.2f}" if peers else ""
        table.add_row(name, microseconds(row.us), *rates, ratio, best, ", ".join(others))
    return table


def _engine_table(engines: dict[str, dict[str, Served | str]]) -> Table:
    headings = ">batch", ">step, µs", ">output/s", ">ratio", ">prefill/s", ">tokens that fit"
    table = table_of("row", "contender", *headings)
    for name, contenders in engines.items():
        first = next(iter(contenders.values()), "")
        measured = [(key, served) for key, served in contenders.items() if not isinstance(served, str)]
        for number, (contender, served) in enumerate(measured):
            rate = served["output_tokens_per_s"]
            table.add_row(
                "" if number else name,
                contender,
                str(served["batch"]),
                f"{served['step_us']:.0f} ±{served['step_spread'] / 2:.1%}",
                f"{rate:,.0f}",
                "" if isinstance(first, str) or not number else f"{first['output_tokens_per_s'] / rate:.2f}",
                f"{served['prefill_tokens_per_s']:,.0f}",
                f"{served['cache_tokens']:,}",
            )
    return table


def _lines(report: Report) -> list[Table | str]:
    engines, limits = report["engines"], report["limits"]
    kernels = {name: row for name, row in rows_of(report).items() if name not in engines}
    packages = {"torch": report["torch"]} | report["versions"]
    lines: list[Table | str] = [", ".join([report["device"], *map(" ".join, packages.items())])]
    if kernels:
        fp8 = f" ({limits['fp8_tflop_s']:.0f} in FP8)" if "fp8_tflop_s" in limits else ""
        lines.append(f"Its limits are {limits['gb_s']:.0f} GB/s and {limits['tflop_s']:.3g} TFLOP/s{fp8}.")
        lines.append(_kernel_table(kernels))
    if engines:
        lines.append("Rates are tokens a second. A ratio is the first contender's output over this one's.")
        lines.append(_engine_table(engines))

    refused: dict[tuple[str, str], list[str]] = {}
    for name, row in kernels.items():
        for peer, why in row.refusals.items():
            refused.setdefault((peer, why), []).append(name)
    for name, contenders in engines.items():
        for contender, served in list(contenders.items())[1:]:  # the first one's is the row's failure
            if isinstance(served, str):
                refused.setdefault((contender, served), []).append(name)
    lines += [f"{peer} did not run {', '.join(names)}: {why}" for (peer, why), names in refused.items()]
    return lines + [f"FAILED {name}: {why}" for name, why in report["failures"].items()]
