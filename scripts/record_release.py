"""Writes what a release offers, for tests/structure/test_compatibility.py.

Run it in a checkout of that release, with PYTHONPATH=., and keep its output as tests/releases/COMMIT.json.
"""

import ast
import importlib
import inspect
import json
from pathlib import Path

from alignment.errors import UserError
from alignment.recipe.compose import Request
from alignment.recipe.groups import Groups
from alignment.recipe.identity import experiment_id
from alignment.recipe.overlays import load_overlay
from alignment.recipe.typed import all_keys


def parameters(function: object) -> list[str] | None:
    """Each as name:kind, with `=` where it has a default. None for what has no signature to hold."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [f"{each.name}:{each.kind.value}{'=' * (each.default is not each.empty)}" for each in found]


def offered(file: Path) -> dict[str, list[str] | None]:
    module = importlib.import_module(".".join(file.with_suffix("").parts).removesuffix(".__init__"))
    names = {}
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names[node.name] = parameters(own := getattr(module, node.name))
            for method in (each.name for each in node.body if isinstance(each, ast.FunctionDef)):
                if isinstance(node, ast.ClassDef):
                    names[f"{node.name}.{method}"] = parameters(getattr(own, method))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = ast.walk(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            names |= {each.id: None for each in targets if isinstance(each, ast.Name) and each.id.isupper()}
    return {f"{module.__name__}:{name}": each for name, each in names.items() if "._" not in f".{name}"}


def experiment_ids() -> dict[str, str]:
    groups, ids = Groups(), {}
    commands = [f"{load_overlay(groups, name).stage} published={name}" for name in groups.choices("published")]
    for stage in groups.choices("stage"):
        commands += [f"{stage} method={name}" for name in groups.choices("method")]
        commands += [f"{stage} model={name} method=lora" for name in groups.choices("model")]
        commands += [f"{stage} model={name} method=full" for name in groups.choices("model")]
    commands += [f"dpo model=zephyr data={name}" for name in groups.choices("data")]
    for command in commands:
        stage, *overrides = command.split()
        try:
            ids[command] = experiment_id(Request(stage, [*overrides, "hw=cpu"]).unchecked())
        except UserError:
            continue
    return ids


if __name__ == "__main__":
    files = [file for file in sorted(Path("alignment").rglob("*.py")) if file.name != "__main__.py"]
    sections = {"names": {name: each for file in files for name, each in offered(file).items()}}
    sections |= {"keys": dict.fromkeys(all_keys()), "experiment_ids": experiment_ids()}
    lines = {
        key: ",\n".join(json.dumps({name: value})[1:-1] for name, value in part.items())
        for key, part in sections.items()
    }
    print("{" + ",\n".join(f'"{key}": {{\n{text}\n}}' for key, text in lines.items()) + "}")
