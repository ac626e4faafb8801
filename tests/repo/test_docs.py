"""The manual's code runs, its signatures and public names are the real ones, and its links lead somewhere."""

import ast
import importlib
import inspect
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import latens
from latens._decoder import checkpoint as _checkpoint
from support import checkpoints
from support.cases import Backend, Case, fill, gqa, mla

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMPILE = ROOT / "docs" / "compile.md"


def code_of(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def decode(shape):
    return names_of(Case(Backend("auto", "cpu"), shape, [100]))


def names_of(case):
    batch = {"page_table": case.table, "kv_lens": case.lens}
    return {"q": case.q, "cache": case.cache, "scale": case.scale} | batch


def given(page):
    """The names that a page's excerpts leave to the reader."""
    if page == "selection.md":
        cache = latens.KVCache(16, 64, 2, 128)
        cache.append(torch.randn(1000, 2, 128), torch.randn(1000, 2, 128), torch.arange(1000))
        return {"q": torch.randn(1, 8, 128).bfloat16(), "cache": cache, "k": 4, "kv_heads": 2, "scale": 0.1}
    if page == "distributed.md":
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        token = {"latent": torch.ones(1, 512), "rope": torch.ones(1, 64), "query_starts": None}
        return decode(mla()) | token | {"requests": torch.tensor([0]), "positions": torch.tensor([99])}
    if page == "drop-ins.md":
        pages = {"block_table": torch.tensor([[1, 0]]).int(), "cache_seqlens": torch.tensor([100]).int()}
        return pages | {"q": torch.ones(1, 1, 16, 576).half(), "k_cache": torch.ones(2, 64, 1, 576).half()}
    if page == "weights.md":
        weight, x = torch.randn(2, 64, 128).bfloat16()
        return {"weight": weight, "x": x, "bias": x[0, :64], "gate_and_up": latens.quantize(weight, "fp8")}
    return {}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page) and page != COMPILE], ids=lambda page: page.name
)
def test_code_runs(page, request, monkeypatch):
    if "HuggingFaceTB" in "".join(code_of(page)):
        request.getfixturevalue("real_model")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    names = {"latens": latens, "torch": torch} | given(page.name)
    try:
        for code in code_of(page):
            exec(code, names)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    assert all(names[name].isfinite().all() for name in ("out", "y", "h") if name in names)


def test_the_compiled_layer_appends_and_attends():
    case = Case(Backend("auto", "cpu"), gqa(), [100])
    expected = case.expected()
    fill(case.cache)
    names = {"latens": latens, "torch": torch, "k": case.k, "v": case.v, "slots": case.slots} | names_of(case)
    for code in code_of(COMPILE):
        exec(code, names)
    expected.check(names["out"], names["lse"])


def test_the_commands_of_generation_run(command, tmp_path_factory, monkeypatch):
    small = checkpoints.write(tmp_path_factory.mktemp("model"))
    monkeypatch.setattr(_checkpoint, "_download", lambda *_: small)
    Path("book.txt").write_text("Once upon a time.")
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello"))
    (commands,) = code_of(ROOT / "docs" / "generation.md", "sh")
    for line in commands.splitlines():
        assert command(*shlex.split(line)[1:])[0] == 0, line


def test_the_cpp_excerpts_compile():
    """examples/cpp runs such calls."""
    excerpts = [code for page in PAGES for code in code_of(page, "cpp")]
    assert excerpts
    source = """
        #include <latens/latens.h>
        #include <stdexcept>
        extern latens::Tensor q, q_latent, q_rope, k, v, out, page_table, kv_lens, query_starts, kv_starts;
        extern latens::Tensor index_q;
        extern latens::KVCache cache, index_cache;
        extern latens::Batch batch;
        extern latens::Stream stream;
        extern float scale;
        extern void *memory, *allocate(std::size_t);
    """ + "".join(f"void excerpt{number}() {{\n{code}}}\n" for number, code in enumerate(excerpts))
    compiler = [
        os.environ.get("CXX", "c++"),
        "-std=c++20",
        "-fsyntax-only",
        f"-I{ROOT}/include",
        "-xc++",
        "-",
    ]
    result = subprocess.run(compiler, input=source, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def signatures():
    """The name and parameters of each call that a text block declares. sparse.md's are uses."""
    for page in "api.md", "selection.md", "serving.md", "deepseek-v4.md":
        text = re.sub(r"#.*", "", "".join(code_of(ROOT / "docs" / page, "text")))
        yield from re.findall(r"^(?:plan = latens\.)?([\w.]+)\(((?:\(\)|[^)])*)\)", text, re.MULTILINE)
    yield from re.findall(
        r"^`(\w+)\(([^)]*\*[^)]*)\)`", (ROOT / "docs" / "weights.md").read_text(), re.MULTILINE
    )


@pytest.mark.parametrize(("name", "parameters"), [*signatures()], ids=[name for name, _ in signatures()])
def test_signatures_are_the_real_ones(name, parameters):
    plan = latens.plan(**{key: value for key, value in decode(gqa()).items() if key != "scale"})
    names = vars(latens) | ({} if name == "plan" and "page_table" in parameters else {"plan": plan})
    real = inspect.signature(eval(name, names))
    bare = [parameter.replace(annotation=parameter.empty) for parameter in real.parameters.values()]
    written = ast.parse(f"lambda {' '.join(parameters.split())}: None", mode="eval").body.args
    assert f"({ast.unparse(written)})" == str(inspect.Signature(bare))


@pytest.mark.parametrize("module", ["latens", "latens.distributed", "latens.integrations.transformers"])
def test_every_public_name_is_in_the_manual(module):
    """With its module or its signature. A bare "merge" or "Plan" may be prose, or C++."""
    text, prefix = "".join(page.read_text() for page in PAGES), re.escape(module)
    shown = set(re.findall(rf"\b{prefix}\.(\w+)", text))
    shown.update(*(names.split(", ") for names in re.findall(rf"from {prefix} import (\w+(?:, \w+)*)", text)))
    if module == "latens":
        shown.update(name for name, _ in signatures())
    assert set(importlib.import_module(module).__all__) - shown == set()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_files_that_the_manual_names_exist():
    text = "".join(page.read_text() for page in PAGES)
    paths = re.findall(r"`((?:src|include|python|tests|examples|\.ci)/[\w./]*)", text)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
