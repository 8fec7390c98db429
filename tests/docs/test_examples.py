"""Runs the examples of the README and of the getting-started pages."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from examples import LEFT_OUT, PAGES, examples_of

RUNS = [
    pytest.param(page, command, id=f"{page}: {command.line}")
    for page in PAGES
    for command in examples_of(page).commands
    if command.line not in LEFT_OUT
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run(line, folder):
    # The environment takes PyTorch from another one, and so lacks its commands.
    torchrun = 'torchrun() { python -m torch.distributed.run "$@"; }'
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": free_port(),
        "MUSTER_PORT": free_port(),
        "MUSTER_TIMEOUT": "60",
    }
    with subprocess.Popen(
        ["bash", "-ec", f"{torchrun}\n{line}"],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=120)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
    return process.returncode, output


def on_any_host(text):
    return re.sub(r"[\w.-]+, pid \d+", "HOST, pid PID", text)


@pytest.mark.parametrize(("page", "command"), RUNS)
def test_a_command_does_what_its_page_says(page, command, tmp_path):
    for name, text in examples_of(page).files.items():
        (tmp_path / name).write_text(text)
    status, output = run(command.line, tmp_path)
    assert status == (1 if command.fails else 0), output
    # torchrun puts the rank before a line of an error, and Python the exception's name.
    lines = on_any_host(output).splitlines()
    for shown in map(on_any_host, command.prints):
        assert any(line.endswith(shown) for line in lines), f"{shown}\n\n{output}"


def test_only_commands_that_build_or_install_are_left_out():
    shown = {command.line for page in PAGES for command in examples_of(page).commands}
    assert shown >= LEFT_OUT
    for line in LEFT_OUT:
        assert re.match(r"\./dev |pip install |sudo apt install |cmake |.* out/", line)


@pytest.mark.parametrize("page", PAGES)
def test_every_python_program_is_run(page):
    examples = examples_of(page)
    lines = [x.line for x in examples.commands if x.line not in LEFT_OUT]
    programs = {name for name in examples.files if name.endswith(".py")}
    assert programs <= set(" ".join(lines).split())


def test_the_cpp_guide_has_the_program_that_the_package_suite_builds():
    readme, guide = examples_of("README.md"), examples_of("docs/start-cpp.md")
    assert guide.files["sum.cc"] == readme.files["sum.cc"]
