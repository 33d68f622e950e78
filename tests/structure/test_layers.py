"""The rules of docs/architecture.md, held against the source."""

import ast
import graphlib
import re

import pytest

from alignment import moves
from alignment.specs import METHODS, STAGES
from tests.support import ROOT

PACKAGE = ROOT / "alignment"
TREES = {
    file.relative_to(PACKAGE).with_suffix("").as_posix(): ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")
}
MANUAL = (ROOT / "docs/architecture.md").read_text()


def first_cells(heading):
    """The modules that each row of the first table under this heading names."""
    table = re.search(rf"## {heading}\n.*?\n(\|.*?)\n\n", MANUAL, re.DOTALL)[1]
    return [re.findall(r"`([\w/]+?)/?`", line.split("|")[1]) for line in table.splitlines()[2:]]


def imported(tree):
    """Our own modules, wherever in the file they are imported."""
    for node in ast.walk(tree):
        names = [each.name for each in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        for name in [f"{node.module}.{each}" for each in names] if isinstance(node, ast.ImportFrom) else names:
            assert not name.startswith((*(f"{old}." for old in moves.MODULES), "unittest")), name
            assert name not in moves.MODULES, name
            if name.startswith("alignment."):
                path = name.removeprefix("alignment.").replace(".", "/")
                parent = path.rpartition("/")[0]
                yield next((each for each in (path, f"{path}/__init__", parent) if each in TREES), f"{parent}/__init__")


def test_every_module_has_a_layer_and_imports_from_above():
    level = {name: number for number, names in enumerate(first_cells("Layers")) for name in names}
    assert {name.split("/")[0] for name in TREES} - {"__init__"} == set(level)
    for name, tree in TREES.items():
        for other in set(imported(tree)) - {"/__init__"} if name != "__init__" else ():
            assert level[other.split("/")[0]] <= level[name.split("/")[0]], f"{name} imports {other}"


def test_no_imports_go_round_in_a_circle():
    graph = {name: set(imported(tree)) for name, tree in TREES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(TREES)


# These compare other things, whose values happen to be spelt like a method.
NOT_NAMES = {"step.head", "plan.lengths", "self.section"}


def comparisons(tree):
    """Each test against a stage's or a method's name, and each table that has such names as its keys."""
    names = {*STAGES, *METHODS}
    constants = {
        node.targets[0].id: node.value
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
    }

    def named(node):
        if isinstance(node, ast.Name) and node.id in constants:
            return named(constants[node.id])
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            return any(map(named, node.elts))
        if isinstance(node, ast.Starred):
            return named(node.value)
        return isinstance(node, ast.Constant) and node.value in names

    def asks(node):
        return re.search(r"stage|method", ast.unparse(node), re.IGNORECASE)

    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            is_search = isinstance(node.ops[0], ast.In | ast.NotIn) and not asks(node) and named(node.left)
            found = any(map(named, sides)) and not is_search and ast.unparse(node.left) not in NOT_NAMES
        elif isinstance(node, ast.Dict):
            found = sum(map(named, node.keys)) > 1
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            lookup = node.func.value
            found = isinstance(lookup, ast.Dict) and any(map(named, lookup.keys))
            found |= node.func.attr in ("startswith", "endswith") and bool(asks(lookup)) and any(map(named, node.args))
        else:
            found = isinstance(node, ast.MatchValue) and named(node.value)
        if found:
            yield ast.unparse(node)


@pytest.mark.parametrize(
    "code",
    [
        "recipe.stage == 'dpo'",
        "kind not in ('sft', 'x')",
        "PAIRED = {'dpo', 'x'}\nname in PAIRED",
        "'reward' in earlier_stages",
        "COST = {'lora': 1, 'qlora': 2}",
        "{'kto': 2}.get(name, 1)",
        "recipe.method.endswith('lora')",
        "match name:\n    case 'mezo': pass",
    ],
)
def test_the_check_sees_a_comparison(code):
    assert list(comparisons(ast.parse(code)))


def test_no_name_of_a_stage_or_method_is_compared_outside_its_own_module():
    own = ("stages/", "methods/", "training/stages/", "training/methods/")
    found = [
        f"{name}: {code}" for name, tree in TREES.items() if not name.startswith(own) for code in comparisons(tree)
    ]
    assert not found, "Ask the spec instead."


def test_whatever_reaches_into_a_library_is_listed():
    def reaches(node, own):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("replaced", "getattr", "setattr")):
            name = ast.unparse(node.args[1])
            return "replaced" in ast.unparse(node.func) or bool(re.match(r"'_[a-z]", name))
        if isinstance(node, ast.ImportFrom):
            return bool(re.search(r"\b_[a-z]", ast.unparse(node))) and not node.module.startswith("alignment")
        if not isinstance(node, ast.Attribute):
            return False
        private = re.match("_[a-z]", node.attr) and ast.unparse(node.value) != "os" and node.attr not in own
        return private or (node.attr == "forward" and isinstance(node.ctx, ast.Store))

    reaching = set()
    for name, tree in TREES.items():
        own = {"".join(names) for names in re.findall(r"def (_\w+)|self\.(_\w+)|^    (_\w+):", ast.unparse(tree), re.M)}
        reaching |= {name for node in ast.walk(tree) if reaches(node, own)}
    listed = {name for names in first_cells("What depends on libraries' internals") for name in names}
    assert reaching <= listed <= set(TREES)
