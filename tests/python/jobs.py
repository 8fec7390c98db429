"""Jobs that users would write, in files of their own and under `muster run`."""

import contextlib
import os
import re
import sys
import textwrap

import pytest
from replicas import MUSTER, PATIENCE, output_of, started

# Three ranks.
on_each_layout = pytest.mark.parametrize(
    "devices", ["3", "1;2"], ids=["one worker", "two workers"]
)


class Project:
    """A folder of Python files, of which train.py is the program."""

    def __init__(self, folder, **files):
        self.folder = folder
        for name, text in files.items():
            (folder / f"{name}.py").write_text(textwrap.dedent(text).lstrip())

    def site(self, text, file="train.py"):
        """Of the only line that has this text."""
        lines = (self.folder / file).read_text().splitlines()
        (number,) = [n for n, line in enumerate(lines, 1) if text in line]
        return f"{file}:{number}"

    @contextlib.contextmanager
    def start(self, devices, **variables):
        workers = str(devices.count(";") + 1)
        with started(
            *(MUSTER, "run", "--workers", workers, "--devices", devices),
            *("--", sys.executable, "-B", "train.py"),
            cwd=self.folder,
            env={**os.environ, "MUSTER_DUMP_DIR": "logs", **variables},
        ) as process:
            yield process

    def run(self, devices, status=0, **variables):
        """What each rank has printed, by rank, and all of stderr."""
        with self.start(devices, **variables) as process:
            output, errors = process.communicate(timeout=PATIENCE)
        assert process.returncode == status, output + errors
        by_rank = [re.findall(rf"^\[{n}\] (.*\n)", output, re.M) for n in range(3)]
        return ["".join(lines) for lines in by_rank], errors

    def explain(self, *flags):
        return output_of(MUSTER, "explain", "logs", *flags, cwd=self.folder)
