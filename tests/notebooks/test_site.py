"""The manual as a site, in Chromium."""

import functools
import http.server
import re
import shutil
import sys
import threading

import pytest
from playwright.sync_api import expect

from tests import manual, tiny

BUILD = [sys.executable, "-m", "mkdocs", "build"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    built = tiny.run([*BUILD, f"--site-dir={(folder := tmp_path_factory.mktemp('site'))}"])
    assert built.returncode == 0, built.stderr
    return folder


@pytest.fixture
def home(browser, site):
    """The test fails if the page throws, or asks for a file that the site lacks or that is on another host."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, problems = f"http://127.0.0.1:{server.server_port}/", []
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
        page.on("response", lambda response: response.status < 400 or problems.append(response.url))
        page.goto(url)
        yield page
        page.close()
        server.shutdown()
    assert not problems


def test_the_readme_is_the_home_page_and_the_navigation_has_every_other(home):
    expect(home.locator("h1")).to_contain_text("jaxrl_llm")
    links = home.locator(".md-nav--primary a.md-nav__link").evaluate_all("links => links.map((x) => x.pathname)")
    assert set(links) == {"/", "/CHANGELOG/", *(f"/docs/{page.stem}/" for page in manual.PAGES[1:])}


def test_a_search_finds_a_page(home):
    home.get_by_role("textbox", name="Search").press_sequentially("qlora")
    home.locator(".md-search-result a[href*='/docs/lora/']").first.click()
    expect(home).to_have_url(re.compile("/docs/lora/"))
    expect(home.locator("h1")).to_contain_text("LoRA")


def test_no_page_loads_anything_from_another_host(site):
    pages = list(site.rglob("*.html"))
    assert len(pages) > len(manual.PAGES)
    for page in pages:
        assert not re.findall(r"<(?:script|link|img|iframe)\b[^>]*=\"(?:https?:)?//", page.read_text()), page


def test_a_broken_link_or_anchor_fails_the_build(tmp_path):
    (tmp_path / "docs").mkdir()
    for name in ("mkdocs.yml", "docs/mkdocs_hooks.py"):
        shutil.copy(tiny.ROOT / name, tmp_path / name)
    (tmp_path / "CHANGELOG.md").write_text("# The --new flag\n")
    listed = "# Home\n\n## Manual\n\n### Pages\n\n| [Changes](CHANGELOG.md) |\n\n"
    for target, status in {"CHANGELOG.md#the---new-flag": 0, "CHANGELOG.md#old": 1, "examples/gone.py": 1}.items():
        (tmp_path / "README.md").write_text(f"{listed}[A link]({target})\n")
        built = tiny.run(BUILD, cwd=tmp_path)
        assert built.returncode == status and (target in built.stderr) == bool(status), built.stderr
