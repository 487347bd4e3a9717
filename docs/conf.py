"""The manual as a site: `make docs`."""

import re

from linbayes import __version__

project, release = "linbayes", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", f"linbayes {release}", False
# So that lines of 100 characters fit.
html_theme_options = {"light_css_variables": {"code-font-size": "72%"}}
default_role = "code"
myst_heading_anchors = 3
autodoc_member_order, autodoc_typehints = "bysource", "none"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"


def skip_inherited(app, what, name, member, skip, options):
    """These are scikit-learn's own, and its manual has them."""
    theirs = r"set_\w+_request|get_metadata_routing|set_output|[gs]et_params|score|fit_transform"
    return True if re.fullmatch(theirs, name) else None


def setup(app):
    app.connect("autodoc-skip-member", skip_inherited)
