"""Reads the examples of a Markdown page.

A block of Python, C++ or CMake is a file, whose first line is a comment with its name.
Each line of an `sh` block is a command, which runs beside the page's files. A `text`
block has lines that the last command prints. That command must succeed, unless the
prose between the two says that it "fails".
"""

import dataclasses
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "docs/install.md"] + [
    f"docs/{page.name}" for page in sorted(ROOT.glob("docs/start-*.md"))
]

# These build or install, or need what such a command makes. That is too slow for CI.
LEFT_OUT = {
    "./dev demo",
    "./dev package",
    "./dev package wheel && pip install build/dist/muster_collectives-*.whl",
    "./dev test",
    "pip install build/dist/muster_collectives-*.whl",
    "sudo apt install ./build/dist/*.deb",
    "cmake -B out && cmake --build out",
    "muster run --workers 2 --devices 2 -- out/sum",
}

_BLOCK = re.compile(r"(.*?)^```(\w*)\n(.*?)^```\n", re.DOTALL | re.MULTILINE)
_OTHER_CODE = re.compile(r"^( {4}|\t| *```| *~~~)", re.MULTILINE)


@dataclasses.dataclass
class Command:
    line: str
    prints: list[str] = dataclasses.field(default_factory=list)
    fails: bool = False


@dataclasses.dataclass
class Examples:
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    commands: list[Command] = dataclasses.field(default_factory=list)


def examples_of(page):
    text = (ROOT / page).read_text()
    if _OTHER_CODE.search(_BLOCK.sub(r"\1", text)):
        raise ValueError(f"{page} has code that is not in a plain fenced block")
    found = Examples()
    for prose, language, block in _BLOCK.findall(text):
        lines = block.splitlines()
        name = re.fullmatch(r"(?:#|//) (\w+\.\w+)", lines[0])
        if language == "sh":
            found.commands += [Command(re.sub(r" +# .*", "", x)) for x in lines]
        elif language == "text" and found.commands and not found.commands[-1].prints:
            found.commands[-1].prints = lines
            found.commands[-1].fails = bool(re.search(r"\bfails\b", prose))
        elif language in ("python", "cpp", "cmake") and name:
            found.files[name[1]] = block
        else:
            raise ValueError(f"{page} has a block that no test would check:\n{block}")
    return found
