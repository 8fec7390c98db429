"""Help, and what is said of a bad command line."""

import pathlib
import re

from commands import CommandTest

SUBCOMMANDS = [
    "run",
    "all-gather",
    "all-reduce",
    "bench",
    "status",
    "resolve",
    "doctor",
    "certs",
]
MANUAL = pathlib.Path(__file__).parents[2] / "docs" / "commands.md"


class UsageTest(CommandTest):
    def test_help_lists_the_subcommands(self):
        for text in (self.muster("--help").out, self.muster(status=2).err):
            for name in SUBCOMMANDS:
                self.assertRegex(text, rf"\n +{name} +\w")
        self.assertRegex(self.muster("--version").out, r"^muster \d+\.\d+\.\d+\n$")

    def test_help_has_an_example_and_the_manual_has_its_flags(self):
        documented = set(re.findall("--[a-z-]+", MANUAL.read_text()))
        for words in [["musterd"]] + [["muster", name] for name in SUBCOMMANDS]:
            with self.subTest(words):
                text = self.finish(self.start(*words, "--help")).out
                self.assertIn("\nExample", text)
                self.assertLessEqual(set(re.findall("--[a-z-]+", text)), documented)

    def test_a_mistake_is_named(self):
        self.write_cluster_file(2)
        mistakes = {
            "allreduce a.npy -o b.npy": "all-reduce",
            "--bogus": "--bogus",
            "run": "COMMAND",
            "run --workers 2 --": "COMMAND",
            "run --workers": "--workers",
            "run --workers 0 true": "--workers",
            "run --workers two true": "--workers",
            "run --worker 2 true": "--worker\\b",
            "run --devices 0 true": "--devices",
            "run --max-restarts -1 true": "--max-restarts",
            "run --task worker:0 true": "--cluster",
            "run --cluster cluster.json --workers 2 true": "--workers",
            "run --cluster cluster.json true": "--task",
            "run --cluster cluster.json --task worker:2 true": "worker:2",
            "all-gather a.npy": "--output",
            "all-gather --axis x a.npy -o b.npy": "--axis",
            "all-gather --hint fast a.npy -o b.npy": "ring",
            "all-reduce --op avg a.npy -o b.npy": "mean",
            "all-reduce --timeout soon a.npy -o b.npy": "--timeout",
            "all-reduce --address nowhere a.npy -o b.npy": "no port",
            "bench --sizes 8,lots": "lots",
            "bench --sizes 99999999GiB": "limit",
            "bench --dtype float": "float32",
            "bench --dtype float8_e5m2": "--dtype: float8_e5m2 can only be moved",
            "bench --op xor": "xor",
            "bench --collective scatter": "all-gather",
            "status --address nowhere": "--address",
            "certs": "DIR",
            "certs made --days 0": "--days",
            "certs made ca": "cannot name",
            "certs made ../up": "cannot name",
            "certs made node-a:7070": "without a port",
        }
        for words, phrase in mistakes.items():
            with self.subTest(words):
                command = self.muster(*words.split(), status=2)
                self.assertRegex(command.err, f"^muster: .*{phrase}")
                self.assertEqual(command.out, "")

    def test_a_missing_cluster_file_is_named(self):
        for words in ("status --cluster absent.yaml", "run --cluster absent.yaml true"):
            self.assertIn("absent.yaml", self.muster(*words.split(), status=1).err)
