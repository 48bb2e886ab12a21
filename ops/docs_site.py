"""MkDocs hooks. Links are written for the repository, where the README and the changelog lie above docs."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
TOP_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
API_MODULES = ["tasks_app", *(f"tasks_app.{name}" for name in ("jobs", "schedules", "workflows", "testing"))]


def on_files(files, config):
    for source, page in TOP_PAGES.items():
        text = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    # mkdocstrings draws this page from the code, so it exists only on the site.
    docstrings = "\n\n".join(["# Types and docstrings", *(f"::: {module}" for module in API_MODULES)])
    files.append(File.generated(config, "docstrings.md", content=docstrings))
    return files


def on_page_markdown(markdown, **_):
    for source, page in TOP_PAGES.items():
        markdown = re.sub(rf"\]\((\.\./)?{re.escape(source)}", f"]({page}", markdown)
    # The repository's other files are not on the site, so a link to one becomes its path.
    return re.sub(r"\[([^]]+)\]\(\.\./([^)]+)\)", r"\1 (`\2`)", markdown)
