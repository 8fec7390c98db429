"""The packages, and a separate CMake project that uses muster in each way."""

import os
import pathlib
import re
import shutil
import subprocess

from commands import BIN, CommandTest

HERE = pathlib.Path(__file__).resolve().parent
SOURCE = HERE.parents[1]
BUILD = BIN.parent
# Without ccache's help, the fetched copy takes minutes to compile.
BUILD_PATIENCE = 1200


def package(name):
    (path,) = (BUILD / "dist").glob(f"{name}_{os.environ['MUSTER_VERSION']}_*.deb")
    return path


class ConsumerTest(CommandTest):
    def do(self, *words, **options):
        done = subprocess.run(
            [str(word) for word in words],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=BUILD_PATIENCE,
            **{"cwd": self.folder} | options,
        )
        self.assertEqual(done.returncode, 0, done.stdout)
        return done.stdout

    def unpack(self, *names):
        for name in names:
            self.do("dpkg-deb", "--extract", package(name), "root")
        return self.folder / "root/usr"

    def build_consumer(self, *options, project=HERE / "consumer"):
        self.do("cmake", "-GNinja", "-S", project, "-B", "out", *options)
        self.do("cmake", "--build", "out")
        return self.folder / "out/consumer"

    def check_job(self, programs, consumer):
        job = self.start(programs / "muster", "run", "--workers=2", "--", consumer)
        self.assertCountEqual(self.finish(job).lines(), ["[0] 7;8;8;", "[1] 7;8;8;"])

    def test_find_package(self):
        prefix = self.unpack("muster", "libmuster-dev")
        consumer = self.build_consumer(f"-DCMAKE_PREFIX_PATH={prefix}")
        self.check_job(prefix / "bin", consumer)

        # On its own it starts the installed daemon, and knows of no other.
        alone = self.start(consumer, env={"PATH": str(prefix / "bin")})
        self.assertEqual(self.finish(alone).out, "7;\n")
        lost = self.start(consumer, env={"PATH": str(self.folder)})
        self.assertIn("MUSTER_DAEMON", self.finish(lost, 1).err)

    def test_the_readmes_program_runs(self):
        readme = (SOURCE / "README.md").read_text()
        (program,) = re.findall(r"```cpp\n(.*?)```", readme, re.DOTALL)
        project = shutil.copytree(HERE / "consumer", self.folder / "project")
        (project / "main.cc").write_text(program)
        prefix = self.unpack("muster", "libmuster-dev")
        built = self.build_consumer(f"-DCMAKE_PREFIX_PATH={prefix}", project=project)
        run = prefix / "bin/muster", "run", "--workers=2", "--devices=2"
        self.assertCountEqual(
            self.finish(self.start(*run, "--", built)).lines(),
            [f"[{rank}] 10 times 2" for rank in range(4)],
        )

    def test_fetch_content_from_a_git_url(self):
        # The working tree as it stands, committed or not.
        repository = self.folder / "muster.git"
        git = ["git", f"--git-dir={repository}", f"--work-tree={SOURCE}"]
        author = ["-c", "user.name=test", "-c", "user.email=test"]
        self.do("git", "init", "--bare", "--initial-branch=main", repository)
        self.do(*git, "add", ".", cwd=SOURCE)
        self.do(*git, *author, "commit", "--no-gpg-sign", "-mSnapshot")

        options = [f"-DMUSTER_URL=file://{repository}"]
        if shutil.which("ccache"):
            options += [f"-DCMAKE_CXX_COMPILER_LAUNCHER={HERE / 'cached-compile'}"]
        options += os.environ["MUSTER_BUILD_OPTIONS"].split("|")
        consumer = self.build_consumer(*options)
        self.check_job(self.folder / "out/_deps/muster-build/bin", consumer)
        alone = self.start(consumer, env={"PATH": str(self.folder)})
        self.assertEqual(self.finish(alone).out, "7;\n")

        # It brings neither its tests nor its files to install.
        self.assertFalse((self.folder / "out/_deps/muster-build/tests").exists())
        self.do("cmake", "--install", "out", "--prefix", "installed")
        self.assertFalse((self.folder / "installed").exists())

    def test_the_unit_is_valid_and_its_command_serves(self):
        prefix = self.unpack("muster")
        unit = (prefix / "lib/systemd/system/musterd.service").read_text()
        unit = unit.replace("ExecStart=", f"ExecStart={prefix}/bin/")
        (self.folder / "musterd.service").write_text(unit)
        # It warns of a misspelt key, and still succeeds.
        self.assertEqual(self.do("systemd-analyze", "verify", "./musterd.service"), "")
        settings = [line.partition("=") for line in unit.splitlines()]
        self.assertIn(("StartLimitIntervalSec", "=", "0"), settings)
        self.assertNotIn("PrivateTmp", [name for name, _, _ in settings])
        self.assertRegex(unit, r"ExecStartPre=-\+\S*nvidia-modprobe --unified-memory")

        (address,) = self.write_cluster_file(1)
        command = unit.partition("ExecStart=")[2].splitlines()[0]
        flags = {"MUSTERD_FLAGS": "--cluster cluster.json --devices 1"}
        daemon = self.start("sh", "-c", f"exec {command}", env=flags)
        demo = self.start(prefix / "bin/muster-demo", env={"MUSTER_ADDRESS": address})
        self.assertIn("Every element is right.", self.finish(demo).out)
        daemon.process.terminate()
        self.finish(daemon)
