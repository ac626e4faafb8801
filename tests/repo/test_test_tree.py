"""What tests share is in tests/support, so that each file can be run, moved or deleted alone."""

import re
from pathlib import Path


def test_nothing_imports_a_test():
    files = list(Path(__file__).parents[1].rglob("*.py"))
    assert Path(__file__) in files
    importing = re.compile(r"^\s*(from|import) .*\btest_\w", re.MULTILINE)
    assert [file.name for file in files if importing.search(file.read_text())] == []
