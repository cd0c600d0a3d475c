"""The site has the manual, the tutorials and the gallery, at their places in the clone."""

import re
import shutil
from pathlib import Path
from typing import Any

import jupytext
from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx import addnodes

import manifold_caution

project = "manifold_caution"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
root_doc = "docs/index"
include_patterns = ["docs/*.md", "tutorials/*.py", "examples/gallery/*.py"]
exclude_patterns = [".*", "build"]

html_theme = "furo"
html_title = project
html_show_copyright = False
html_static_path, html_css_files = ["static"], ["site.css"]
html_math_renderer = "mathml"  # which a browser typesets by itself, with no script to fetch

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_custom_formats = {".py": ["jupytext.reads", {"fmt": "py:percent"}]}
nb_execution_mode = "force"
nb_execution_timeout = 600
nb_execution_in_temp = nb_execution_raise_on_error = nb_execution_show_tb = nb_merge_streams = True

default_role = "literal"  # docstrings put code in single backticks
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
napoleon_attr_annotations = False


def _typeset(translator: Any, node: nodes.Element) -> None:
    is_block = isinstance(node, nodes.math_block)
    mathml = tex2mathml(node.astext(), as_block=is_block)
    mathml = mathml.replace("<mo>‖", '<mo stretchy="false">‖')  # or a pair comes out uneven
    translator.body.append(f'<div class="math">{mathml}</div>' if is_block else mathml)
    raise nodes.SkipNode


def _offer_downloads(app: Any, page: str, template: str, context: dict, doctree: Any) -> None:
    """Put the script and a notebook of it beside their page."""
    if doctree is None or page.startswith("docs/"):
        return
    script, target = Path(app.srcdir, f"{page}.py"), Path(app.outdir, page)
    target.parent.mkdir(parents=True, exist_ok=True)
    notebook = jupytext.read(script)
    notebook.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    jupytext.write(notebook, f"{target}.ipynb")
    shutil.copy(script, target.parent)
    context["body"] += (
        f'<p>Download this page as <a download href="{target.name}.ipynb">a notebook</a> or '
        f'<a download href="{script.name}">a script</a>.</p>'
    )


def _link_to_api(app: Any, doctree: nodes.document) -> None:
    """Make each piece of code that starts with a public name a link to that name."""
    for code in list(doctree.findall(nodes.literal)):
        found = re.fullmatch(r"(?:mc\.)?(\w+)(?:\(.*\))?", code.astext())
        is_free = isinstance(code.parent, nodes.paragraph | nodes.strong)
        if is_free and found and found[1] in manifold_caution.__all__:
            target = {"refdomain": "py", "reftype": "obj", "reftarget": f"{project}.{found[1]}"}
            code.replace_self(addnodes.pending_xref("", code.deepcopy(), **target))


def _write_front_door(app: Any, error: Exception | None) -> None:
    Path(app.outdir, "index.html").write_text(
        f'<meta http-equiv="refresh" content="0; {root_doc}.html">'
    )


def setup(app: Any) -> None:
    app.add_html_math_renderer("mathml", (_typeset, None), (_typeset, None))
    app.connect("html-page-context", _offer_downloads)
    app.connect("doctree-read", _link_to_api)
    app.connect("build-finished", _write_front_door)
