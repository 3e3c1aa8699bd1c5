import ast
from collections import Counter

from tests.helpers import ROOT


def test_a_class_name_has_one_meaning():
    files = [file for package in ("optim", "zerostream") for file in (ROOT / package).rglob("*.py")]
    nodes = (node for file in files for node in ast.parse(file.read_text("utf-8")).body)
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert len(counts) > 100
    assert [name for name, count in counts.items() if count > 1] == []
