"""How bad input must be refused: in one line that names it, with nothing written."""

import contextlib
import re

import pytest

import latens


@contextlib.contextmanager
def refused(*words):
    with pytest.raises((ValueError, TypeError)) as caught:
        yield
    message = str(caught.value)
    assert "\n" not in message
    for word in words:
        assert re.search(rf"(?<![a-z_]){word}(?![a-z_])", message), f"{word!r} is not in {message!r}"


def arguments_of(case):
    names = ["page_table", "kv_lens", "query_starts"]
    arguments = {"q": case.q, "cache": case.cache, **dict(zip(names, case.batch, strict=True))}
    return arguments | {"scale": 0.1, "out": case.outputs()["out"], "backend": case.backend.name}


def assert_attention_refuses(case, name, change, *words):
    arguments = arguments_of(case)
    out = arguments["out"]
    arguments[name] = change(arguments.get(name))
    with refused(name, *words):
        latens.attention(**arguments)
    assert out.isnan().all()
    case.check()
