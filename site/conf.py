"""Sphinx reads the repository as it is: the README, the notebooks, docs/ and the docstrings."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

project = "fusedlab"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "pages"]
root_doc = "README"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "docs/*.md",
    "notebooks/*.ipynb",
    "assignment/source/puzzles/puzzles.ipynb",
    "site/reference.md",
]
exclude_patterns = [".*", "build"]  # or Sphinx walks through the environments

nb_execution_mode = "off"
nb_merge_streams = True
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "code"  # as `name` is in Markdown
napoleon_use_ivar = True
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # Args and Returns say it in words

html_theme = "furo"
pygments_dark_style = "github-dark"
html_title = "fusedlab"
html_static_path = ["static"]
html_css_files = ["lessons.css"]
html_show_copyright = False
html_copy_source = False
