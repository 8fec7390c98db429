"""An MkDocs hook that brings the files which pages link to into the site.

Pages link to sources by relative paths, which work in a checkout. Each such file
outside docs/ becomes a page under repository/, so that the site needs no other host.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
IN_NAVIGATION = ["CHANGELOG.md", "CONTRIBUTING.md"]
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
LANGUAGES = {".h": "cpp", ".cc": "cpp", ".sbatch": "sh"}
UNSEARCHED = "---\nsearch: {exclude: true}\n---\n"

# Each page's path in the repository, by its path in the site.
_origins: dict[str, str] = {}


def _target_of(link: str, origin: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(origin), link))


def _uri_of(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    # MkDocs would rename a README to index.
    return f"repository/{path.replace('README', 'readme').removesuffix('.md')}.md"


def _markdown_of(path: str) -> str:
    file = ROOT / path
    if file.suffix == ".md":
        return file.read_text()
    language = LANGUAGES.get(file.suffix, file.suffix.removeprefix("."))
    return f"{UNSEARCHED}# {path}\n\n~~~~{language}\n{file.read_text()}~~~~\n"


def _linked_from(origin: str) -> list[str]:
    """A link to a missing file is left for MkDocs to report."""
    if not origin.endswith(".md"):
        return []
    links = LINK.findall((ROOT / origin).read_text())
    targets = (_target_of(link, origin) for link in links)
    return [x for x in targets if not x.startswith("docs/") and (ROOT / x).is_file()]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    _origins.clear()
    pending = list(IN_NAVIGATION)
    for page in files.documentation_pages():
        _origins[page.src_uri] = f"docs/{page.src_uri}"
        pending += _linked_from(_origins[page.src_uri])
    while pending:
        path = pending.pop()
        if (uri := _uri_of(path)) in _origins:
            continue
        _origins[uri] = path
        pending += _linked_from(path)
        file = File.generated(config, uri, content=_markdown_of(path))
        if path not in IN_NAVIGATION:
            file.inclusion = InclusionLevel.NOT_IN_NAV
        files.append(file)
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    origin = _origins[page.file.src_uri]
    if not origin.endswith(".md"):
        return markdown

    def in_site(link: re.Match[str]) -> str:
        uri = _uri_of(_target_of(link[0], origin))
        return posixpath.relpath(uri, posixpath.dirname(page.file.src_uri) or ".")

    return LINK.sub(in_site, markdown)
