"""Each kind of package, installed into a fresh container by the manual's commands."""

import functools
import os
import pathlib
import re
import shlex
import signal
import tempfile
import unittest

import engine
from engine import SOURCE, docker, run
from examples import examples_of

DIST = engine.BUILD / "dist"
CACHE = pathlib.Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
PATIENCE = 1800
README = examples_of("README.md")
APT = "apt-get update -qq && apt-get install -qqy --no-install-recommends"


def setUpModule():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    unittest.addModuleCleanup(engine.remove_everything)


def wheel():
    (path,) = DIST.glob("muster_collectives-*.whl")
    return path


class Container:
    """It has the examples in /work, build/dist in /dist, and pip's settings."""

    def __init__(self, image, *flags):
        settings = ["--env=PIP_INDEX_URL"]
        if authorities := os.environ.get("PIP_CERT"):
            settings += f"--volume={authorities}:/pip.pem:ro", "--env=PIP_CERT=/pip.pem"
        mounts = f"--volume={DIST}:/dist:ro", "--workdir=/work"
        self.id = docker(
            "run", "-d", "--init", *settings, *mounts, *flags, image, "sleep", "1h"
        )

    def shell(self, line, status=0, stdin=""):
        command = "exec", "-i", self.id, "sh", "-c", line
        return docker(*command, status=status, stdin=stdin, timeout=PATIENCE)

    def save(self, files):
        for name, text in files.items():
            self.shell(f"cat > {name}", stdin=text)


@functools.cache
def pytorch_image():
    """Debian with PyTorch in an active virtual environment, and no compiler."""
    container = Container(engine.base_image())
    container.shell(f"{APT} ca-certificates python3-venv && python3 -m venv /venv")
    container.shell("/venv/bin/pip install -q --no-cache-dir torch")
    image = f"{engine.RUN}:pytorch"
    path = "--change=ENV PATH=/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    docker("commit", path, container.id, image, timeout=PATIENCE)
    return image


class InstallTest(unittest.TestCase):
    def setUp(self):
        self.addCleanup(engine.remove, "container")

    def check_readme(self, container):
        container.save(README.files)
        commands = [command for command in README.commands if command.prints]
        self.assertIn("train.py", commands[0].line)
        for command in commands:
            said = container.shell(command.line, status=int(command.fails))
            for line in command.prints:
                # The host and the process differ.
                pattern = re.sub(r"\\\(.*\\\)", ".*", re.escape(line))
                self.assertRegex(said, pattern)

    def check_source(self, requirement, *flags):
        # The compiler cache saves time, and changes nothing that is built.
        ccache = run("ccache", "--get-config", "cache_dir")
        settings = "DIR=/ccache", "READONLY=1", "TEMPDIR=/tmp", "BASEDIR=/tmp"
        container = Container(
            pytorch_image(),
            f"--volume={ccache}:/ccache:ro",
            "--env=LANG",
            *(f"--env=CCACHE_{setting}" for setting in (*settings, "NOHASHDIR=1")),
            *flags,
        )
        container.shell(f"{APT} ccache git")
        container.shell("git config --global --add safe.directory '*'")
        install = f"pip install -q {requirement}"
        advice = "muster needs {}, which on Debian comes with: sudo apt install (.*)"
        said = container.shell(install, status=1)
        self.assertRegex(said, advice.format(r"a C\+\+ compiler"))
        container.shell(f"{APT} g++")
        said = container.shell(install, status=1)
        packages = re.search(advice.format("absl"), said)
        self.assertTrue(packages, said)
        container.shell(f"{APT} {packages[1]}")
        strictness = "-DMUSTER_WERROR=ON" if os.environ.get("CI") == "true" else ""
        container.shell(f"CXX=c++ CMAKE_ARGS={strictness} {install}")
        self.check_readme(container)

    def test_the_wheel(self):
        container = Container(pytorch_image())
        container.shell("pip install -q /dist/muster_collectives-*.whl")
        self.check_readme(container)

    def test_the_sdist(self):
        self.check_source("/dist/muster_collectives-*.tar.gz")

    def test_a_git_url(self):
        """Of the last commit."""
        self.check_source("git+file:///clone", f"--volume={SOURCE}/.git:/clone/.git:ro")

    def test_the_debian_packages(self):
        guide = examples_of("docs/start-cpp.md")
        self.assertEqual(guide.files["sum.cc"], README.files["sum.cc"])
        container = Container(engine.base_image())
        container.shell(f"{APT} cmake g++ make /dist/*.deb")
        container.save(guide.files)
        said = [container.shell(command.line) for command in guide.commands][-1]
        expected = [f"[{rank}] 10 times 2" for rank in range(4)]
        self.assertEqual(sorted(said.splitlines()), expected)

    def test_auditwheel_accepts_the_wheel(self):
        self.assertIn("-manylinux_2_28_", wheel().name)
        said = run(engine.BUILD / "wheel-tools/bin/auditwheel", "show", wheel())
        (minor,) = re.findall(r'platform\s+tag:\s+"manylinux_2_(\d+)_', said)
        self.assertLessEqual(int(minor), 28)

    def test_the_wheel_on_glibc_2_28(self):
        """The container has only conda-forge's sysroot, GCC's runtimes and Python."""
        toolchain, python = CACHE / "muster/manylinux", CACHE / "muster/python-3.11"
        (sysroot,) = toolchain.glob("*/sysroot")
        image = f"{engine.RUN}:glibc"
        pack = shlex.join(["tar", "-C", str(sysroot), "-c", "."])
        load = shlex.join(["docker", "import", f"-c=LABEL {engine.LABEL}", "-", image])
        run("sh", "-c", f"{pack} | {load}", timeout=PATIENCE)
        runtimes = "libgcc_s.so.1", "libstdc++.so.6"  # The second is for NumPy.
        with tempfile.TemporaryDirectory() as folder:
            pip = python / "bin/python", "-m", "pip", "install", "-q"
            run(*pip, f"--target={folder}", wheel(), timeout=PATIENCE)
            program = (
                README.files["sum.py"]
                + "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
            )
            said = docker(
                *("run", "--network=none", "--env=PYTHONPATH=/site", "--tmpfs=/tmp"),
                f"--volume={folder}:/site:ro",
                f"--volume={python}:/python:ro",
                *(f"--volume={toolchain}/lib/{x}:/lib64/{x}:ro" for x in runtimes),
                *(image, "/site/muster/muster", "run", "--workers=2", "--devices=2"),
                *("--", "/python/bin/python", "-c", program),
            )
        lines = "10 times 2.0", "glibc 2.28"
        expected = [f"[{rank}] {line}" for rank in range(4) for line in lines]
        self.assertEqual(sorted(said.splitlines()), expected)
