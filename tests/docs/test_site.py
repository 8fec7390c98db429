"""The manual builds without a warning, stands alone, and covers the Python API."""

import importlib
import inspect
import re
import subprocess

import pytest
from examples import ROOT


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [ROOT / "docs/tools/build", "--strict", "--site-dir", folder]
    subprocess.run(command, check=True, timeout=600)
    return folder


def public_names():
    for module in map(
        importlib.import_module, ["muster", "muster.gradients", "muster.torch"]
    ):
        for name in module.__all__:
            yield f"{module.__name__}.{name}"
            value = getattr(module, name)
            for base in value.__mro__ if inspect.isclass(value) else []:
                for member, each in vars(base).items():
                    is_code = inspect.isfunction(each) or isinstance(each, property)
                    is_ours = base.__module__.startswith("muster")
                    if is_code and is_ours and not member.startswith("_"):
                        yield f"{module.__name__}.{name}.{member}"


def test_the_reference_has_every_public_name_and_no_other(site):
    # It leaves out a name without a docstring.
    html = (site / "python-reference.html").read_text()
    assert set(re.findall(r'<h\d id="(muster\.[\w.]+)"', html)) == {
        "muster.torch",
        *public_names(),
    }


def test_no_page_loads_anything_from_another_host(site):
    remote = re.compile(
        r"""(<(?!a\b)\w+ [^>]*\b(src|href)=|url\(|@import )["']?(https?:)?//"""
    )
    files = [*site.rglob("*.html"), *site.rglob("*.css")]
    assert site / "index.html" in files
    assert [file for file in files if remote.search(file.read_text())] == []


def test_the_readmes_links_lead_to_every_page():
    readme = (ROOT / "README.md").read_text()
    linked = {ROOT / x for x in re.findall(r"\]\(([\w./-]+)[#)]", readme)}
    assert [path for path in linked if not path.exists()] == []
    # That one is empty until it is built.
    assert set(ROOT.glob("docs/*.md")) - linked == {ROOT / "docs/python-reference.md"}
