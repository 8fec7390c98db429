"""Runs tests of PyTorch's own distributed suite, which it ships, on three ranks.

    torch_suite.py BACKEND [NAME...]

It prints a line of JSON for each test: its name, "passed", "failed" or "skipped", and
the reason. Every backend gets the tests that the suite has for Gloo on a CPU.
"""

import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

SIZE = 3
PATIENCE = 120

# The suite reads these as it is imported, and chooses its tests by them.
os.environ.update(
    BACKEND="gloo",
    WORLD_SIZE=str(SIZE),
    INIT_METHOD="file://",
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",
    PYTORCH_PRINT_REPRO_ON_FAILURE="0",
)
common = importlib.import_module("torch.testing._internal.common_distributed")
common.skip_if_small_worldsize = lambda test: test  # They ask for 8, and use 3.
suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
for module in ("torch._dynamo", "muster.torch"):  # Ranks then start in no time.
    importlib.import_module(module)

SKIP_REASONS = {skip.exit_code: skip.message for skip in common.TEST_SKIPS.values()}

# These compare a text with Gloo's. They are run with muster's in its place.
GLOOS_WORDING = {
    "test_barrier_timeout_full_group": "Timeout in barrier",
    "test_barrier_timeout_global": "Timeout in barrier",
    "test_barrier_timeout_group": "Timeout in barrier",
    "test_monitored_barrier_failure_order": r"(?s)Timeout in barrier.*rank 2 \(",
    "test_monitored_barrier_gloo": r"(?s)Timeout in barrier.*rank 1 \(",
    "test_monitored_barrier_gloo_rank_0_timeout": "Timeout in barrier",
    "test_monitored_barrier_gloo_subgroup": r"(?s)Timeout in barrier.*rank 1 \(",
    "test_monitored_barrier_wait_all_ranks": r"(?s)Timeout in barrier.*ranks 1-2 \(",
    # DDP's log has this name for every backend that PyTorch does not ship.
    "test_ddp_logging_data_cpu": "custom",
}


class GlooLike(str):
    """A backend's name, for which tests also take the branches that Gloo takes."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other == "gloo" or other == str(self)

    def __ne__(self, other):
        return not self == other


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def run_test(self, *args):
        backend = suite.dist.group.WORLD.name()
        assert backend == str(suite.BACKEND)
        wording = GLOOS_WORDING.get(args[0]) if backend == "muster" else None
        if wording == "custom":
            suite.dist.get_backend = lambda *_: wording
        elif wording is not None:
            raises = self.assertRaisesRegex
            self.assertRaisesRegex = lambda kind, _: raises(kind, wording)
        super().run_test(*args)


def run_rank(backend, name, rank, log):
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    suite.BACKEND, suite.INIT_METHOD = GlooLike(backend), os.environ["INIT_METHOD"]
    suite.PROFILING_SUPPORTED_BACKENDS.append(backend)
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)
    # The suite logs a failure as well as sending it, so nothing reads the pipe.
    _unread, pipe = multiprocessing.Pipe()
    Tests._run(rank, name, os.path.join(os.environ["TEMP_DIR"], "store"), pipe)


def exit_codes(ranks):
    """Waits until all have ended, or one has failed."""
    deadline = time.monotonic() + PATIENCE
    while True:
        codes = [rank.exitcode for rank in ranks]
        running = [rank.sentinel for rank in ranks if rank.exitcode is None]
        has_failed = any(code and code not in SKIP_REASONS for code in codes)
        if None not in codes or has_failed or time.monotonic() > deadline:
            return codes
        wait(running, 0.5 if running else 0)


def outcome_of(backend, name):
    test = getattr(Tests, name)
    if getattr(test, "__unittest_skip__", False):
        return "skipped", test.__unittest_skip_why__
    common.initialize_temp_directories()
    fork = multiprocessing.get_context("fork")
    with tempfile.NamedTemporaryFile() as log:
        ranks = [
            fork.Process(target=run_rank, args=(backend, name, rank, log.name))
            for rank in range(SIZE)
        ]
        try:
            for rank in ranks:
                rank.start()
            codes = exit_codes(ranks)
        finally:
            for rank in ranks:
                if rank.pid is not None:
                    rank.kill()
                    rank.join()
            common.cleanup_temp_dir()
        if any(code != 0 and code not in SKIP_REASONS for code in codes):
            text = Path(log.name).read_text(errors="replace")
            return "failed", f"exit codes {codes}\n{text[-4000:]}"
    return ("skipped", SKIP_REASONS[max(codes)]) if any(codes) else ("passed", "")


if __name__ == "__main__":
    for name in sys.argv[2:] or [name for name in dir(Tests) if name[:5] == "test_"]:
        print(json.dumps([name, *outcome_of(sys.argv[1], name)]), flush=True)
