"""Every flag, variable and key of the cluster file has its place in the reference."""

import re
import subprocess
import sys
from pathlib import Path

from examples import ROOT

BIN = Path(sys.executable).parent
SOURCES = ["client", "cluster", "collectives", "proto", "server"]
# The PyTorch backend passes it to the daemon that it starts. Users never set it.
INTERNAL_VARIABLES = {"MUSTER_GIVEN_VARIABLES"}


def page(name):
    return (ROOT / "docs" / name).read_text()


def help_of(program, *words):
    command = [BIN / program, *words, "--help"]
    return subprocess.check_output(command, text=True, timeout=60)


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))


def test_the_commands_page_has_every_subcommand_and_flag():
    manual = page("commands.md")
    overview = help_of("muster")
    subcommands = re.findall(r"^  ([a-z-]+) ", overview.split("Subcommands:")[1], re.M)
    assert "run" in subcommands
    headings = " ".join(re.findall(r"^## (.*)", manual, re.M))
    assert set(subcommands) == set(re.findall(r"muster ([a-z-]+)", headings))

    helps = [overview, help_of("musterd"), *(help_of("muster", x) for x in subcommands)]
    options = "\n".join(re.findall(r"^  (-\S+)", "\n".join(helps), re.M))
    # A flag that appears only in an example is not explained.
    prose = re.sub(r"```.*?```", "", manual, flags=re.DOTALL)
    assert flags_in(options) == flags_in(prose)


def test_the_commands_page_has_every_variable():
    used = {
        name
        for folder in SOURCES
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".cc", ".h", ".py")
        for name in re.findall(r'"(MUSTER_[A-Z_]+)"', file.read_text())
    }
    _, section = page("commands.md").split("\n## Environment\n")
    assert used - INTERNAL_VARIABLES == set(re.findall(r"MUSTER_[A-Z_]+", section))


def test_the_cluster_file_page_has_every_key():
    source = "".join(x.read_text() for x in (ROOT / "cluster/file").glob("*.cc"))
    prefixes = {"": "", "Setting": "", "Task": "task."}
    keys = {
        prefixes.get(table, f"{table.lower()}.") + key
        for table, items in re.findall(r"k(\w*)Keys\[\] = \{(.*?)\}", source, re.DOTALL)
        for key in re.findall(r'"(\w+)"', items)
    }
    assert {"cluster", "tuning.fan_out", "task.index"} <= keys

    section = page("cluster-file.md").split("\n## Keys\n")[1].split("\n## ")[0]
    in_table = " ".join(re.findall(r"^\| (`.*?) \|", section, re.M))
    ignored = re.search(r"`TF_CONFIG`'s.*?are\s+ignored", section, re.DOTALL)[0]
    documented = set(re.findall(r"`([a-z_.]+)`", in_table + ignored))
    sections = {key.partition(".")[0] for key in documented}
    assert keys == documented | sections
