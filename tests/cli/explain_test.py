"""`muster explain` on a stored dump of version 1, and the daemon's folder for dumps."""

import json
import pathlib

from commands import CommandTest

DUMP = (pathlib.Path(__file__).parent / "data/muster-dump-v1.json").read_text()
LEAD = (
    "rank 1 is in data.py:11 (`__getitem__`); "
    "ranks 0, 2 wait in all_reduce at train.py:13"
)


class ExplainTest(CommandTest):
    def write(self, name, text):
        path = self.folder / "logs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())

    def test_a_dump_opens_wherever_it_was_copied_and_however_it_was_saved(self):
        grown = json.dumps({"from_a_later_release": 1, **json.loads(DUMP)}, indent=2)
        self.write("node-a/muster-0.json", "\ufeff" + grown.replace("\n", "\r\n"))
        for path in ("logs", "logs/node-a/muster-0.json"):
            self.assertEqual(self.muster("explain", path).lines()[0], LEAD)

    def test_files_that_are_no_dumps_are_named_and_left_out(self):
        self.write("muster-sound.json", DUMP)
        self.write("metrics.json", "[]")
        faults = {
            "cut short": DUMP[:900],
            "has no version": "[1]",
            "has the version 2": '{"version": 2}',
            "not those of a dump": '{"version": 1, "status": 7}',
            "fields are not": '{"version": 1, "x": %s}' % ("[" * 10**5 + "]" * 10**5),
        }
        for number, text in enumerate(faults.values()):
            self.write(f"muster-{number}.json", text)
        explained = self.muster("explain", "logs")
        self.assertEqual(explained.lines()[0], LEAD)
        for line, fault in zip(explained.err.splitlines(), faults, strict=True):
            self.assertIn(fault, line)

    def test_the_dumps_of_an_earlier_run_stay_apart(self):
        earlier = json.loads(DUMP.replace("data.py", "old.py"))
        earlier["time"] = "2020-01-02T03:04:05Z"
        earlier["status"]["groups"][0]["key"] = "1"
        self.write("muster-1.json", DUMP)
        self.write("muster-2.json", json.dumps(earlier))
        lines = self.muster("explain", "logs").lines()
        self.assertEqual(lines[0], LEAD)
        self.assertEqual(
            [line for line in lines if "old.py" in line],
            ["  2020-01-02 03:04:05 UTC: " + LEAD.replace("data.py", "old.py")],
        )

    def test_text_in_a_dump_stays_text(self):
        self.write("muster-0.json", DUMP.replace(".py", r"\u001b[2J\u202e"))
        for flags in ([], ["--json"]):
            out = self.muster("explain", "logs", *flags).out
            self.assertIn("x1b[2J", out)
            self.assertTrue(out.replace("\n", "").isprintable())

    def test_no_dump_is_an_error_that_says_how_to_get_one(self):
        self.assertIn("No such file", self.muster("explain", "logs", status=1).err)
        self.assertIn("MUSTER_DUMP_DIR", self.muster("explain", ".", status=1).err)

    def test_a_daemon_refuses_a_folder_that_it_cannot_write(self):
        self.write("file", "")
        listen = f"--listen={self.reserve_address()}"
        daemon = self.start("musterd", listen, "--dump-dir=logs/file")
        self.assertRegex(self.finish(daemon, 1).err, "dumps to .*logs/file: Not a dir")
