import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_quoted_message_is_still_in_the_source():
    texts = [
        node.value
        for file in (ROOT / "alignment").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    fragments = [fragment for cell in first_cells for fragment in re.findall("`(.*?)`", cell)]
    assert len(fragments) > 30
    assert [fragment for fragment in fragments if not any(fragment in text for text in texts)] == []
