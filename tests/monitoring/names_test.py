"""Names that users chose stay plain text, wherever they are shown."""

import json
import unicodedata

from commands import CommandTest
from watched import WatchedTest, fetch, samples

from client import CallError

# Syntax of metrics, JSON and printf; a line break; escapes that clear a terminal, in
# 7 and 8 bits; a right-to-left override; a line separator; and honest Unicode.
NAME = 'a"b\\c} 1 %s%n\nforged\r\x1b[2J\x9b2J\u202e\u2028é名'
SHOWN = r'a"b\c} 1 %s%n\x0aforged\x0d\x1b[2J\xc2\x9b2J\xe2\x80\xae\xe2\x80\xa8é名'


def strings_in(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def assert_plain(test, text):
    odd = {c for c in text if unicodedata.category(c) in ("Cc", "Cf", "Zl", "Zp")}
    test.assertLessEqual(odd, {"\n"}, text)
    test.assertNotRegex(text, "(?m)^forged")


class NamesTest(WatchedTest):
    # As much as a cluster file allows.
    cluster_name = 'a"b\\c\x9b2J\u202e'
    cluster_shown = r'a"b\c\xc2\x9b2J\xe2\x80\xae'

    def setUp(self):
        super().setUp()
        self.reduce_alone_in_subgroup(NAME)
        self.reduce(name=NAME)
        self.begin(0, name=NAME)
        self.await_wait(0.001)

    def test_metrics(self):
        text = fetch(self.metrics[0])
        assert_plain(self, text)
        self.promtool_accepts(text)
        groups = {labels["group"] for labels, _ in samples(text, "muster_calls_total")}
        self.assertEqual(groups, {"world", SHOWN})
        ((labels, _),) = samples(text, "muster_worker_info")
        self.assertEqual(labels["cluster"], self.cluster_shown)

    def test_json(self):
        status = self.muster("status", "--json", "--cluster=cluster.json")
        for document in json.loads(status.out), self.trace():
            text = "\n".join(strings_in(document))
            assert_plain(self, text)
            self.assertIn(f'all_reduce #2 "{SHOWN}"', text)
            self.assertIn(f"\n{SHOWN}\n", text)
            self.assertIn(self.cluster_shown, text)

    def test_errors_logs_and_the_terminal(self):
        self.sessions[1].send(abort={"reason": NAME})
        with self.assertRaises(CallError) as failure:
            self.end(0)
        self.until(lambda: "aborted" in self.daemons[0].err)
        status = self.muster("status", "--cluster=cluster.json").out
        for text in failure.exception.args[0].message, self.daemons[0].err, status:
            assert_plain(self, text)
            self.assertIn(f"aborted: {SHOWN}", text)
        self.assertIn(self.cluster_shown, status)


class ArgumentsTest(CommandTest):
    def test_words_of_a_command_line_in_errors(self):
        self.write_cluster_file(1)
        for words in (
            ["muster", NAME],
            ["muster", "status", f"--{NAME}"],
            ["muster", "status", "--cluster", NAME],
            ["muster", "status", "--address", f"unix:{NAME}"],
            ["muster", "trace", "--address", f"unix:{NAME}", "-o", "trace.json"],
            ["muster", "trace", "--cluster=cluster.json", "-o", f"{NAME}/trace.json"],
            ["muster", "run", "--", NAME],
            ["muster", "run", "--", "muster", "all-reduce", NAME, "-o", "out.npy"],
            ["musterd", f"--{NAME}"],
            ["musterd", "--cluster", NAME],
            ["musterd", "--cluster=cluster.json", "--task", NAME],
            ["musterd", "--cluster=cluster.json", "--metrics", NAME],
            ["musterd", "--cluster=cluster.json", "--socket", f"{NAME}/socket"],
        ):
            with self.subTest(words=words):
                command = self.start(*words)
                self.until(lambda command=command: command.process.poll())
                self.assertIn("forged", command.out + command.err)
                assert_plain(self, command.out + command.err)

    def test_names_in_the_reports_of_commands(self):
        self.write_cluster_file(1, name=NamesTest.cluster_name)
        (self.folder / "cluster.json").rename(self.folder / NAME)
        for words in (
            ["resolve", "--cluster", NAME],
            ["resolve", "--cluster", NAME, "--json"],
            ["doctor", "--cluster", NAME],
            ["certs", f"certs {NAME}"],
        ):
            with self.subTest(words=words):
                said = self.muster(*words).out
                self.assertIn("forged", said)
                assert_plain(self, said)

    def test_a_path_in_the_log(self):
        self.write_cluster_file(1)
        daemon = self.start("musterd", "--cluster=cluster.json", "--socket", NAME)
        self.until(lambda: "forged" in daemon.err)
        assert_plain(self, daemon.err)
