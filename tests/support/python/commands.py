"""A test case that runs the built programs in a folder of its own.

Every test fails if a process outlives it, however that was started.
"""

import contextlib
import ctypes
import json
import os
import pathlib
import pty
import signal
import socket
import subprocess
import tempfile
import time
import unittest

BIN = pathlib.Path(os.environ["MUSTER_BIN"]).resolve()
# Seconds after which something that should happen counts as a hang.
PATIENCE = 60

_PR_SET_CHILD_SUBREAPER = 36


def _clean_environment():
    prefixes = (
        "MUSTER_",
        "MASTER_",
        "OMPI_",
        "PMI_",
        "PMIX_",
        "MPI_",
        "SLURM_",
        "KUBERNETES_",
        "LOCAL_",
    )
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(prefixes)
        and name not in ("RANK", "WORLD_SIZE", "TF_CONFIG", "PYTHONUNBUFFERED")
    }
    environment["PATH"] = f"{BIN}:{environment['PATH']}"
    return environment


def stat_of(pid):
    """The process's state and parent, or None if it is gone."""
    try:
        fields = pathlib.Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
    except OSError:
        return None
    state, parent = fields.split()[:2]
    return state.decode(), int(parent)


def children_of(parent):
    """Those that have not ended."""
    stats = {int(pid): stat_of(pid) for pid in os.listdir("/proc") if pid.isdigit()}
    return [
        pid
        for pid, stat in stats.items()
        if stat and stat[0] != "Z" and stat[1] == parent
    ]


class Command:
    """A running program. Its output goes to files, so it never blocks."""

    def __init__(self, words, folder, environment, **streams):
        self._files = [folder.with_name(f"{id(self)}.{n}") for n in ("out", "err")]
        with self._files[0].open("ab") as out, self._files[1].open("ab") as err:
            self.process = subprocess.Popen(
                [str(word) for word in words],
                cwd=folder,
                env=_clean_environment() | environment,
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err} | streams,
            )

    @property
    def out(self):
        return self._files[0].read_bytes().decode()

    @property
    def err(self):
        return self._files[1].read_bytes().decode()

    def lines(self):
        """The whole lines on stdout so far."""
        return self.out.split("\n")[:-1]

    def __str__(self):
        return f"{self.process.args}\n{self.out[-4000:]}\n{self.err[-4000:]}"


class CommandTest(unittest.TestCase):
    def setUp(self):
        # Orphans come to this process, where they can be found.
        self.assertEqual(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1), 0)
        root = self.enterContext(tempfile.TemporaryDirectory())
        self.folder = pathlib.Path(root, "work")
        self.folder.mkdir()
        self._commands = []
        self.addCleanup(self._kill_everything)

    def tearDown(self):
        for command in self._commands:
            command.process.terminate()
            command.process.send_signal(signal.SIGCONT)
        self.await_no_processes()

    def start(self, *words, env=None, **streams):
        self._commands.append(Command(words, self.folder, env or {}, **streams))
        return self._commands[-1]

    def finish(self, command, status=0):
        """A `status` of None takes any."""
        self.until(lambda: command.process.poll() is not None)
        self.assertIn(status, (None, command.process.returncode), command)
        return command

    def muster(self, *words, status=0, **options):
        return self.finish(self.start("muster", *words, **options), status)

    def start_on_terminal(self, *words):
        """Returns the command, and a function that gives what it has shown."""
        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        os.set_blocking(ours, False)
        command = self.start(*words, stdout=theirs, stderr=theirs)
        os.close(theirs)
        shown = bytearray()

        def screen():
            with contextlib.suppress(OSError):
                while more := os.read(ours, 65536):
                    shown.extend(more)
            return shown.decode(errors="replace")

        return command, screen

    def until(self, condition):
        """Returns the first true result of the condition."""
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            if time.monotonic() > deadline:
                self.fail("\n".join(["Waited in vain.", *map(str, self._commands)]))
            time.sleep(0.005)
        return result

    def await_no_processes(self):
        self.until(lambda: not children_of(os.getpid()))

    def reserve_address(self):
        # A daemon can listen on it, but the system gives it to nobody else.
        holder = self.enterContext(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    def write_cluster_file(self, workers, **settings):
        """Writes cluster.json, and returns the workers' addresses."""
        addresses = [self.reserve_address() for _ in range(workers)]
        spec = {"cluster": {"worker": addresses}, **settings}
        (self.folder / "cluster.json").write_text(json.dumps(spec))
        return addresses

    def _kill_everything(self):
        while children := children_of(os.getpid()):
            for pid in children:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        for command in self._commands:
            command.process.wait()
