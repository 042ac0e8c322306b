import ast
from collections import Counter

from tests.support.paths import ROOT


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name.lstrip("_")
        for package in ("attention_core", "attacks", "victim_server", "extractor")
        for file in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []
