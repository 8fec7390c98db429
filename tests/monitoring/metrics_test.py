"""What the metrics say, and where they are served."""

import pathlib
import re
import socket
import urllib.error

import numpy as np
from commands import CommandTest
from watched import WatchedTest, fetch, promtool, samples

from client import CallError, describe, together

SOURCE = pathlib.Path(__file__).resolve().parents[2]
WAITS = "muster_roll_call_wait_seconds_total"


def listening_ports(pid):
    """The TCP ports on which the process listens."""
    sockets = {str(fd.readlink()) for fd in pathlib.Path(f"/proc/{pid}/fd").iterdir()}
    tables = pathlib.Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()]
    return {
        int(row[1].split(":")[1], 16)
        for row in rows
        if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    }


def port_of(address):
    return int(address.split(":")[1])


class CountingTest(WatchedTest):
    def test_calls_bytes_and_latency(self):
        for _ in range(5):
            self.reduce()
        parts = [np.full(100_000 * (rank + 1), rank, np.int64) for rank in range(3)]
        together(self.sessions, lambda one, rank: one.call("ALL_GATHER", parts[rank]))

        for worker, part in enumerate(parts):
            for collective, calls, size in (
                ("all_reduce", 5, 5 * 16),
                ("all_gather", 1, part.nbytes),
            ):
                labels = {"group": "world", "collective": collective, "engine": "cpu"}
                for name, expected in (
                    ("muster_calls_total", calls),
                    ("muster_call_duration_seconds_count", calls),
                    ("muster_call_input_bytes_total", size),
                ):
                    self.assertEqual(self.total(worker, name, **labels), expected, name)
            self.assertEqual(self.total(worker, "muster_call_errors_total"), 0)
        # Its part has gone to both others.
        sent = "muster_sent_tensor_bytes_total"
        self.until(lambda: self.total(2, sent) >= 2 * parts[2].nbytes)
        self.assertLess(self.total(2, sent), 2 * parts[2].nbytes + 1000)

    def test_a_check_counts_for_the_delegate(self):
        check = describe("ALL_REDUCE", np.zeros(1000, np.float32), check_only=True)
        for session in self.sessions:
            session.send(call={"id": 1, "call": check})
            session.send(progress={"call": 1, "finished": True})
        for rank in range(3):
            self.end(rank)
        labels = {"collective": "all_reduce", "engine": "delegate"}
        self.assertEqual(self.total(0, "muster_calls_total", **labels), 1)
        self.assertEqual(self.total(0, "muster_call_input_bytes_total", **labels), 4000)
        self.assertEqual(self.total(0, "muster_sent_tensor_bytes_total"), 0)
        calls = [event for event in self.trace() if event.get("cat") == "call"]
        self.assertEqual([call["args"]["engine"] for call in calls], ["delegate"] * 3)

    def test_the_wait_exposes_a_straggler(self):
        self.begin(0)
        self.begin(2)
        self.await_wait(1)
        self.begin(1)
        for rank in range(3):
            self.end(rank)
        self.until(lambda: self.total(0, "muster_oldest_call_age_seconds") == 0)
        self.assertGreaterEqual(self.total(0, WAITS, rank="1"), 1)
        self.assertLess(self.total(0, WAITS, rank="2"), 0.5)
        self.until(lambda: self.total(2, WAITS, rank="1") >= 0.5)
        self.assertLess(self.total(2, WAITS, rank="0"), 0.5)
        self.assertEqual(self.total(1, WAITS), 0)

        buckets = "muster_call_duration_seconds_bucket"
        self.assertEqual(self.total(0, buckets, le="1"), 0)
        self.assertEqual(self.total(0, buckets, le="100"), 1)

    def test_errors_and_epochs(self):
        def state():
            names = "epoch", "world_size", "broken_groups", "unlinked_workers"
            return [self.total(0, f"muster_{name}") for name in names]

        self.until(lambda: state() == [1, 3, 0, 0])
        for rank in range(3):
            self.begin(rank, length=rank)
        for rank in range(3):
            self.assertRaises(CallError, self.end, rank)
        self.until(lambda: self.total(0, "muster_oldest_call_age_seconds") == 0)
        self.begin(0)
        self.await_wait(0.001)
        self.daemons[2].process.kill()
        self.assertRaises(CallError, self.end, 0)
        errors = samples(fetch(self.metrics[0]), "muster_call_errors_total")
        self.assertEqual(
            {labels["code"]: count for labels, count in errors if count},
            {"INVALID_ARGUMENT": 1, "UNAVAILABLE": 1},
        )
        self.assertEqual(self.total(0, "muster_call_input_bytes_total"), 0)
        self.until(lambda: state() == [1, 3, 1, 1])

        for session in self.sessions[:2]:
            session.send(reform={"min_size": 2})
        self.until(lambda: state() == [2, 2, 0, 1])

    def test_many_groups_make_few_series(self):
        for step in range(100):
            self.reduce_alone_in_subgroup(f"step {step}")
        self.reduce()
        calls = samples(fetch(self.metrics[0]), "muster_calls_total")
        groups = {labels["group"] for labels, _ in calls}
        self.assertEqual(len(groups), 33)
        self.assertLessEqual({"world", "step 0", "(other)"}, groups)
        self.assertEqual(
            self.total(0, "muster_calls_total", collective="all_reduce"), 101
        )

    def test_promtool_accepts_them_and_the_docs_list_them(self):
        self.reduce()
        self.until(lambda: WAITS in fetch(self.metrics[0]))
        text = fetch(self.metrics[0])
        self.promtool_accepts(text)
        page = (SOURCE / "docs/monitoring.md").read_text()
        self.assertEqual(
            set(re.findall(r"^\| `(muster_\w+)`", page, re.MULTILINE)),
            set(re.findall(r"^# TYPE (muster_\w+)", text, re.MULTILINE)),
        )
        (rules,) = re.findall(r"```yaml\n(groups:.*?)```", page, re.DOTALL)
        (self.folder / "rules.yaml").write_text(rules)
        self.finish(self.start(promtool(), "check", "rules", "rules.yaml"))
        for name in re.findall(r"muster_\w+", rules):
            self.assertIn(f"# TYPE {name} ", text)

    def test_a_silent_or_lost_visitor_holds_nothing_up(self):
        silent = socket.create_connection(("127.0.0.1", port_of(self.metrics[0])))
        self.enterContext(silent)
        self.reduce()
        self.assertEqual(self.total(0, "muster_calls_total"), 1)
        with self.assertRaisesRegex(urllib.error.HTTPError, "404"):
            fetch(self.metrics[0], "/cluster.json")
        self.daemons[0].process.terminate()
        self.finish(self.daemons[0])


class ManyRanksTest(WatchedTest):
    devices = 8

    def test_few_ranks_are_named_and_a_straggler_is_among_them(self):
        def waits():
            found = samples(fetch(self.metrics[0]), WAITS)
            return {int(labels["rank"]): value for labels, value in found}

        for call, late in enumerate((19, 12), start=1):
            for rank in set(range(24)) - {late}:
                self.begin(rank, call)
            self.await_wait(1)
            self.begin(late, call)
            for rank in range(24):
                self.end(rank)
            self.until(lambda: waits().get(late, 0) >= 1)  # noqa: B023
            self.until(lambda: self.total(0, "muster_oldest_call_age_seconds") == 0)
            self.assertEqual(len(waits()), 8)
        self.assertIn(19, waits())


class AddressTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.addresses = self.write_cluster_file(2, resolver=self.reserve_address())

    def musterd(self, *flags, task="worker:1", env=None):
        words = ["musterd", "--cluster=cluster.json", f"--task={task}", *flags]
        return self.start(*words, env=env)

    def refusal(self, *flags, **options):
        return self.finish(self.musterd(*flags, **options), 1).err

    def test_they_are_off_unless_asked_for(self):
        daemon = self.musterd()
        self.until(lambda: "Listening" in daemon.err)
        ports = listening_ports(daemon.process.pid)
        self.assertEqual(ports, {port_of(self.addresses[1])})

    def test_a_bare_port_means_loopback(self):
        port = port_of(self.reserve_address())
        daemon = self.musterd(f"--metrics={port}")
        self.until(lambda: "Serving metrics" in daemon.err)
        self.assertIn('task="worker:1"', fetch(f"127.0.0.1:{port}"))
        # This would reach a server on every interface.
        with self.assertRaises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", port))

    def test_each_worker_of_a_local_cluster_takes_the_next_port(self):
        port = port_of(self.reserve_address())
        daemon = self.musterd(env={"MUSTER_METRICS": str(port - 1)})
        self.until(lambda: "Serving metrics" in daemon.err)
        self.assertIn('task="worker:1"', fetch(f"127.0.0.1:{port}"))

    def test_beyond_loopback_takes_its_own_consent(self):
        for host in "0.0.0.0", "[::]", "node-a":
            said = self.refusal(f"--metrics={host}:9464", "--insecure")
            self.assertIn("--insecure-metrics", said)
        said = self.refusal(env={"MUSTER_METRICS": "0.0.0.0:9464"})
        self.assertRegex(said, "MUSTER_METRICS: .* beyond loopback")

    def test_bad_addresses_are_explained(self):
        for text in "on", "0", "65536", ":9464", "http://localhost:9464", "1,2":
            self.assertRegex(self.refusal(f"--metrics={text}"), "--metrics: .* a port")
        self.assertIn("65536", self.refusal(env={"MUSTER_METRICS": "65535"}))
        self.assertIn("only workers", self.refusal("--metrics=9464", task="resolver"))

    def test_a_port_in_use_is_named(self):
        taken = self.enterContext(socket.create_server(("127.0.0.1", 0)))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        self.assertRegex(self.refusal(f"--metrics={address}"), f"{address}.* in use")
