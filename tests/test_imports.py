"""Imports point one way, and what they need is declared."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]
# Each part may import itself and the rows above its own.
LAYERS = [
    {"cuda_ops"},
    {"errors", "prefetch", "seeding"},
    {"structures"},
    {"io"},
    {"geometry"},
    {"metrics"},
    {"models"},
    {"data"},
    {"capture"},
    {"interop"},
    {"visualization"},
    {"tasks"},
    {"inference"},
    {"callbacks"},
    {"runs"},
    {"entry_points"},
    {"cli"},
    {"api"},
    {"__init__", "__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in sorted(parts)}
ALLOWED_IMPORTERS = {
    "hydra": {"runs"},
    "omegaconf": {"runs", "entry_points", "api"},
    "lightning": {"data", "tasks", "callbacks", "runs"},
}
LIGHTNING_INTERNALS = ["pointlight", "callbacks", "lightning_internals"]


def find_imports(part):
    """Yields each file of a part with each module that it imports, inside functions too."""
    root = REPOSITORY / part if part == "cuda_ops" else REPOSITORY / "src/pointlight" / part
    for file in root.rglob("*.py") if root.is_dir() else [root.with_suffix(".py")]:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                yield from ((file, [*node.module.split("."), alias.name]) for alias in node.names)


def test_every_part_has_its_layer():
    parts = {path.stem for path in (REPOSITORY / "src/pointlight").iterdir()} - {"conf", "__pycache__", "py"}
    assert parts | {"cuda_ops"} == LEVEL.keys()


@pytest.mark.parametrize("part", LEVEL)
def test_imports_point_one_way(part):
    for file, (package, *rest) in find_imports(part):
        assert part in ALLOWED_IMPORTERS.get(package, {part}), f"{file} imports {package}"
        if [package, *rest[:2]] == LIGHTNING_INTERNALS:
            continue  # It imports nothing from pointlight.
        if (file.name, package, rest) == ("task.py", "pointlight", []):
            continue  # `load_from_checkpoint` instantiates a config, through `pointlight.load_task`.
        if package == "pointlight":
            other = rest[0] if rest and rest[0] in LEVEL else "__init__"
            assert other == part or LEVEL[other] < LEVEL[part], f"{file} imports {other}"


def test_every_imported_package_is_declared():
    def normalize_name(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = [item for group in project["optional-dependencies"].values() for item in group]
    declared = set(map(normalize_name, project["dependencies"] + extras))
    providers = metadata.packages_distributions()
    imported = {module[0] for part in LEVEL for _, module in find_imports(part)}
    imported -= {*sys.stdlib_module_names, "pointlight", "cuda_ops"}
    assert not {
        name for name in imported if declared.isdisjoint(map(normalize_name, providers.get(name, [name])))
    }


def test_only_one_module_uses_lightning_internals():
    pattern = re.compile(r"(trainer|logger|strategy)\._[a-z]|\.(fit|test)_loop|\.procs\b|unittest")
    files = [
        file for file in (REPOSITORY / "src/pointlight").rglob("*.py") if pattern.search(file.read_text())
    ]
    assert [file.name for file in files] == ["lightning_internals.py"]
    assert not any(module[0] == "pointlight" for file, module in find_imports("callbacks") if file in files)


def test_no_command_imports_lightning_before_parsing_its_arguments():
    commands = [file.stem for file in (REPOSITORY / "src/pointlight/cli").glob("[a-z]*.py")]
    lines = [
        "import sys, pointlight.cli.compare, pointlight.entry_points.train",
        "assert 'torch' not in sys.modules",
    ]
    lines += [
        *(f"import pointlight.cli.{name}" for name in commands),
        "assert 'lightning' not in sys.modules",
    ]
    assert subprocess.run([sys.executable, "-c", "\n".join(lines)]).returncode == 0
