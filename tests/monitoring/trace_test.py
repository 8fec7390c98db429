"""`muster trace`."""

import collections
import json
import signal
import threading

from commands import CommandTest, stat_of
from watched import WatchedTest

from client import CallError

Slice = collections.namedtuple("Slice", "process thread name start end args")


class TraceTest(WatchedTest):
    def slices(self, category):
        """Checks, too, that slices nest as Perfetto demands."""
        events = self.trace()
        names = {
            (event["pid"], event.get("tid")): event["args"]["name"]
            for event in events
            if event["ph"] == "M"
        }
        self.processes = [name for (_, tid), name in names.items() if tid is None]
        found = []
        open_ends = collections.defaultdict(list)
        for event in (event for event in events if event["ph"] == "X"):
            thread = event["pid"], event["tid"]
            start, end = event["ts"], event["ts"] + event["dur"]
            self.assertGreaterEqual(start, 0)
            ends = open_ends[thread] = [e for e in open_ends[thread] if e > start]
            self.assertEqual(len(ends), 0 if event["cat"] == "call" else 1, event)
            self.assertLessEqual(end, min(ends, default=end))
            ends.append(end)
            if event["cat"] == category:
                where = names[event["pid"], None], names[thread]
                found.append(
                    Slice(*where, event["name"], start, end, event.get("args"))
                )
        return found

    def test_every_ranks_calls_are_there(self):
        for step in range(300):
            self.reduce(name=f"step {step}")
        for rank in range(3):
            self.begin(rank, length=rank)
        for rank in range(3):
            self.assertRaises(CallError, self.end, rank)

        calls = self.slices("call")
        for rank, address in enumerate(self.addresses):
            *good, bad = [
                one for one in calls if one.thread.startswith(f"world, rank {rank}")
            ]
            self.assertEqual(bad.process, f"worker:{rank} of vision at {address}")
            self.assertEqual(bad.args["status"], "INVALID_ARGUMENT")
            self.assertEqual(
                [one.name for one in good],
                [f'all_reduce #{step + 1} "step {step}"' for step in range(300)],
            )
            facts = {"group": "world", "epoch": 1, "rank": rank, "status": "OK"}
            facts |= {"tensors": 1, "dtypes": ["float32"], "shapes": [[4]]}
            self.assertEqual(good[0].args, facts | {"engine": "cpu", "input_bytes": 16})

    def test_a_straggler_is_named_while_it_is_awaited_and_after(self):
        self.begin(0)
        self.begin(2)
        self.await_wait(0.5)
        pending = [one.args["status"] for one in self.slices("call")]
        self.assertEqual(pending, ["PENDING"] * 2)
        during = self.slices("roll_call")
        self.begin(1)
        for rank in range(3):
            self.end(rank)
        for waits in during, self.slices("roll_call"):
            self.assertEqual(
                sorted((one.thread, one.name) for one in waits),
                [(f"world, rank {rank}", "waiting for rank 1") for rank in (0, 2)],
            )
            self.assertGreaterEqual(max(one.end - one.start for one in waits), 500_000)

    def test_a_worker_that_answers_late_is_on_the_same_clock(self):
        for _ in range(5):
            self.reduce()
        late = self.daemons[1].process
        late.send_signal(signal.SIGSTOP)
        self.until(lambda: stat_of(late.pid)[0] == "T")
        thaw = threading.Timer(1, late.send_signal, [signal.SIGCONT])
        thaw.start()
        self.addCleanup(thaw.join)
        ends = [one.end for one in self.slices("call") if one.name == "all_reduce #3"]
        self.assertEqual(len(ends), 3)
        self.assertLess(max(ends) - min(ends), 200_000)

    def test_calls_that_overlap_get_tracks_of_their_own(self):
        # Keys in crossed order, and used twice.
        for _ in range(2):
            for rank in range(3):
                for key in (1, 2, 3) if rank == 0 else (3, 2, 1):
                    self.begin(rank, call_id=key, key=key)
                if rank == 0:
                    self.until(lambda: len(self.pending()) == 3)
            for rank in 3 * [0, 1, 2]:
                self.end(rank)
        calls = self.slices("call")
        self.assertEqual(len(calls), 18)
        self.assertEqual(
            {one.thread for one in calls if one.args["rank"] == 0},
            {"world, rank 0", "world, rank 0 (2)", "world, rank 0 (3)"},
        )

    def pending(self):
        status = self.muster("status", "--json", "--cluster=cluster.json")
        return json.loads(status.out)["clusters"][0]["groups"][0]["pending"]

    def test_a_dead_worker_is_marked_and_the_rest_are_traced(self):
        self.reduce()
        self.daemons[0].process.kill()
        self.daemons[0].process.wait()
        self.assertCountEqual([one.args["rank"] for one in self.slices("call")], [1, 2])
        self.assertRegex(self.processes[0], "^worker:0 .* not answering$")
        piped = self.muster("trace", f"--address={self.addresses[1]}")
        self.assertIn("worker:0", piped.err)
        self.assertIn("traceEvents", json.loads(piped.out))


class UsageTest(CommandTest):
    def test_no_answer_leaves_the_file_alone(self):
        address = self.reserve_address()
        (self.folder / "trace.json").write_text("older")
        trace = self.muster("trace", "--address", address, "-o", "trace.json", status=1)
        self.assertIn(address, trace.err)
        self.assertEqual((self.folder / "trace.json").read_text(), "older")

    def test_a_bad_path_is_named(self):
        words = ["--address", self.reserve_address(), "-o", "nowhere/trace.json"]
        self.assertIn("nowhere", self.muster("trace", *words, status=1).err)

    def test_it_does_not_flood_a_terminal(self):
        words = ["muster", "trace", "--address", self.reserve_address()]
        command, screen = self.start_on_terminal(*words)
        self.finish(command, 2)
        self.assertIn("-o FILE", screen())
