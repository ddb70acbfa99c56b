"""MkDocs hooks. The site has the repository's layout, so the same relative links work there and on GitHub."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]


def on_config(config: MkDocsConfig) -> None:
    """Each table under the README's "Manual" is a section of the navigation."""
    manual = (ROOT / "README.md").read_text().partition("\n## Manual\n")[2]
    config.nav = [{"Home": "README.md"}]
    for section in manual.split("\n### ")[1:]:
        rows = re.findall(r"^\| \[(.+?)\]\((.+?)\)", section, re.MULTILINE)
        config.nav.append({section.partition("\n")[0]: [{title: path} for title, path in rows]})
    # GitHub's anchors: Python-Markdown's would join the hyphens of "The --config flag".
    config.mdx_configs["toc"]["slugify"] = lambda text, _: re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """The theme's files, the pages, and what the pages link to, such as images and examples."""
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]
    linked = [page.parent / path for page in pages for path in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    linked += [ROOT / path for path in config.extra_css]
    paths = sorted({os.path.relpath(path, ROOT) for path in pages + linked if path.is_file()})
    own = [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    return Files([*(file for file in files if file.src_dir != config.docs_dir), *own])
