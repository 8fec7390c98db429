"""Collects the licences of all that a wheel bundles or has compiled in."""

import functools
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

# The build requirements whose headers are compiled in. nanobind brings robin-map.
FROM_PYPI = (
    "nanobind",
    "numpy",
    "nvidia-cuda-cccl",
    "nvidia-cuda-crt",
    "nvidia-cuda-runtime",
    "nvidia-nccl-cu13",
)
# robin-map's licence is at the top of its header.
LICENCE = re.compile(r"licen[cs]e|copying|notice|robin_map\.h", re.IGNORECASE)
# conda-forge's packages of GCC's libraries have only the exception to this.
GPL = Path("/usr/share/common-licenses/GPL-3")


class Package(NamedTuple):
    name: str
    # The licence files, by the names that their copies get.
    files: dict[str, Path]


def conda_prefix_of(file: Path) -> Path | None:
    parents = file.resolve().parents
    return next((x for x in parents if (x / "conda-meta").is_dir()), None)


def _files_below(folder: Path) -> dict[str, Path]:
    return {str(x.relative_to(folder)): x for x in folder.rglob("*") if x.is_file()}


@functools.cache
def _conda_packages(prefix: Path) -> dict[Path, Package]:
    """By each of their files."""
    owners: dict[Path, Package] = {}
    for record in prefix.glob("conda-meta/*.json"):
        facts = json.loads(record.read_text())
        files = _files_below(Path(facts["extracted_package_dir"], "info/licenses"))
        installed = [name for name in facts["files"] if "share/licenses/" in name]
        files |= {Path(name).name: prefix / name for name in installed}
        if "RUNTIME.LIBRARY.EXCEPTION" in files:
            files[GPL.name] = GPL
        package = Package(facts["name"], files)
        owners |= {prefix / name: package for name in facts["files"]}
    return owners


def _debian_package(file: Path) -> Package | None:
    if shutil.which("dpkg-query") is None:
        return None
    # dpkg may know a file under /usr by its path without that.
    query = ["dpkg-query", "--search", "*" + str(file).removeprefix("/usr")]
    name = subprocess.run(query, capture_output=True, text=True).stdout.split(":")[0]
    notice = Path("/usr/share/doc", name, "copyright")
    if not name or not notice.is_file():
        return None
    shared = re.findall(rb"/usr/share/common-licenses/[\w.-]*\w", notice.read_bytes())
    texts = [notice, *(Path(path.decode()) for path in shared)]
    return Package(name, {text.name: text for text in texts if text.is_file()})


def _owner_of(file: Path) -> Package:
    prefix = conda_prefix_of(file)
    path = file.resolve()
    owner = _conda_packages(prefix).get(path) if prefix else _debian_package(path)
    return owner or Package(str(file), {})


def _from_pypi(name: str) -> Package:
    files = importlib.metadata.files(name) or []
    texts = [x for x in files if LICENCE.match(x.name) and x.suffix != ".py"]
    # Of NumPy only the headers are used, and not what its own wheel bundles.
    texts = [x for x in texts if name != "numpy" or x.parent.name == "licenses"]
    return Package(name, {"-".join(x.parts[-2:]): Path(x.locate()) for x in texts})


def collect(files: list[Path], folder: Path) -> None:
    """Copies the licences of the files' packages, and of FROM_PYPI, or exits."""
    packages = [*map(_owner_of, files), *map(_from_pypi, FROM_PYPI)]
    missing = {
        package.name
        for package in packages
        if not package.files or not all(map(Path.is_file, package.files.values()))
    }
    if missing:
        sys.exit(
            f"The wheel must carry the licence of {', '.join(sorted(missing))}, but "
            "neither dpkg nor conda has it. Build on Debian, or a system like it."
        )
    for package in packages:
        for name, text in package.files.items():
            copy = folder / package.name / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(text, copy)
