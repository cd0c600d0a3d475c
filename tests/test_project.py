"""The documentation's examples run, and the package keeps its layers."""

import ast
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import manifold_caution as mc

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]
LAYERS = [
    "_arguments",
    "_imports",
    "_private",
    "_settings",
    "plots",
    "manifolds",
    "caution",
    "atlas",
    "kernels",
    "problems",
    "weights",
    "batches",
    "optim",
    "reports",
    "solvers",
    "checks",
    "_checkpoints",
]
SOLVING, TRAINING = {"problems", "solvers"}, {"weights", "batches", "optim", "reports"}


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_without_a_warning(page):
    exec(compile(examples(page), page, "exec"), {})
    plt.close("all")


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"auto(?:class|function):: (\w+)", (ROOT / "docs/api.md").read_text())
    assert sorted(listed) == sorted(mc.__all__)


def test_imports_point_one_way():
    for path in (ROOT / "manifold_caution").rglob("*.py"):
        parts = path.relative_to(ROOT / "manifold_caution").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if (
                isinstance(node, ast.ImportFrom)
                and node.level == len(parts)
                and parts != ("__init__",)
            ):
                target = (node.module or node.names[0].name).split(".")[0]
                assert LAYERS.index(target) < LAYERS.index(parts[0]), path
                assert not ({parts[0], target} & SOLVING and {parts[0], target} & TRAINING), path


def test_private_names_of_torch_and_numba_are_in_one_module():
    private = re.compile(
        r"(torch|numba)[\w.]*\._[a-zA-Z]|numba\.core|_nrt|_optimizer_\w+_hooks|_global_\w+_hooks"
        r"|\._(version|parameters|modules|buffers|orig_mod|local_tensor|cache)\b"
    )
    files = (ROOT / "manifold_caution").rglob("*.py")
    assert [path.name for path in files if private.search(path.read_text())] == ["_private.py"]
