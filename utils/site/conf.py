"""Sphinx's settings for the site. utils/build_site.py stages the sources beside this file."""

project = html_title = "audionnx"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]
exclude_patterns = ["data/*/**"]
default_role = "code"  # docstrings mark code with single backticks
autodoc_member_order = "bysource"
autodoc_typehints = "none"

myst_heading_anchors = 3
myst_enable_extensions = ["dollarmath"]
nb_execution_mode = "off"
nb_render_markdown_format = "gfm"  # results print as Markdown tables

html_theme = "furo"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_js_files = ["known_errors.js", "explain.js", "enlarge.js"]
html_show_copyright = html_copy_source = False
copybutton_selector = "div:not(.output) > div.highlight pre"
# Examples in docstrings are copied without their prompts and their output.
copybutton_prompt_text, copybutton_prompt_is_regexp = r">>> ?|\.\.\. ", True

linkcheck_anchors = False  # GitHub makes its anchors with a script
linkcheck_retries = 3
