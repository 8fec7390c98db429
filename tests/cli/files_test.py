"""`muster all-gather` and `muster all-reduce`, against NumPy."""

import io
import os
import subprocess
import unittest

import numpy as np
from commands import CommandTest

DTYPES = ["?", "f2", "f4", "f8", "c8", "c16"] + [k + n for k in "iu" for n in "1248"]


def values(rank, shape, dtype="f4"):
    """Whole numbers that differ by rank and element."""
    random = np.random.default_rng(rank)
    array = random.integers(0, 2 if dtype == "?" else 40, shape)
    if np.dtype(dtype).kind == "c":
        array = array + 1j * random.integers(0, 40, shape)
    return np.asarray(array).astype(dtype)


def encode(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


class FilesTest(CommandTest):
    def save(self, parts):
        for rank, part in enumerate(parts):
            content = part if isinstance(part, bytes) else encode(part)
            (self.folder / f"in{rank}.npy").write_bytes(content)

    def call(self, words, ranks, status=0, output="out{rank}.npy"):
        words = ["muster", *words.split(), "in{rank}.npy", "-o", output]
        # However slow the machine, no replica is stopped before it has spoken.
        flags = ["--workers", ranks] + (["--keep-going"] if status else [])
        return self.muster("run", *flags, "--", *words, status=status)

    def assert_holds(self, name, expected):
        np.testing.assert_array_equal(
            np.load(self.folder / name), expected, strict=True
        )

    def check(self, words, parts, expected, notice=""):
        self.save(parts)
        job = self.call(words, len(parts))
        self.assertEqual((job.out, job.err), ("", notice))
        for rank in range(len(parts)):
            self.assert_holds(f"out{rank}.npy", expected)


class ResultTest(FilesTest):
    def test_a_ragged_gather_by_every_plan(self):
        parts = [values(r, (3, n, 50)) for r, n in enumerate((2000, 0, 7))]
        whole = np.concatenate(parts, 1)
        for flags in ["--axis 1", "--axis -2 --padded", "--axis=1 --hint ring"]:
            with self.subTest(flags):
                self.check(f"all-gather {flags}", parts, whole)
        notice = (
            '[0] muster: all_gather #1 (axis 1) of group "world" has the hint "nccl", '
            "but takes the CPU engine: rank 0 is on a CPU.\n"
        )
        self.check("all-gather --axis 1 --hint nccl", parts, whole, notice)

    def test_every_reduction(self):
        parts = [values(rank, (5, 7), "i4") for rank in range(3)]
        functions = {
            "sum": np.add,
            "prod": np.multiply,
            "min": np.minimum,
            "max": np.maximum,
            "and": np.bitwise_and,
            "or": np.bitwise_or,
            "xor": np.bitwise_xor,
        }
        results = {op: f.reduce(parts, dtype="i4") for op, f in functions.items()}
        results["mean"] = np.mean(parts, axis=0)
        self.save(parts)
        # One job, which also shows that commands can follow each other in it.
        script = "muster all-reduce --op $op in{rank}.npy -o $op-{rank}.npy"
        loop = f"for op in {' '.join(results)}; do {script} || exit; done"
        self.muster("run", "--workers", 3, "--", "sh", "-c", loop)
        for op, expected in results.items():
            for rank in range(3):
                self.assert_holds(f"{op}-{rank}.npy", expected)

    def test_every_dtype_in_both_byte_orders(self):
        for dtype in DTYPES:
            with self.subTest(dtype):
                a, b = (values(rank, (2 + rank, 3), dtype) for rank in range(2))
                swapped = b.astype(b.dtype.newbyteorder())
                self.check("all-gather", [a, swapped], np.concatenate([a, b]))

    def test_every_format_and_fortran_order(self):
        a, b, c = (values(rank, (40, 50, 60), "f8") for rank in range(3))
        files = [
            encode(a, (1, 0)),
            encode(np.asfortranarray(b), (2, 0)),
            encode(np.asfortranarray(c.astype(">f8")), (3, 0)),
        ]
        self.check("all-reduce --hint ring --name x --key 7", files, a + b + c)
        self.check("all-gather --axis 2 --strict", files, np.dstack([a, b, c]))

    def test_scalars_and_empty_arrays(self):
        self.check("all-reduce", [np.array(1.5), np.array(2.0)], np.array(3.5))
        empty = np.zeros((0, 3), "i2")
        self.check("all-reduce", [empty, empty], empty)
        self.check("all-gather --axis 1", [empty, empty], np.zeros((0, 6), "i2"))

    def test_replicas_may_share_an_output_or_replace_their_input(self):
        parts = [values(rank, 100_000) for rank in range(3)]
        self.save(parts)
        self.call("all-reduce", 3, output="sum.npy")
        self.call("all-reduce", 3, output="in{rank}.npy")
        for name in ("sum.npy", "in0.npy", "in1.npy", "in2.npy"):
            self.assert_holds(name, sum(parts))
        self.assertEqual(len(list(self.folder.iterdir())), 4)

    def test_without_a_launcher_the_group_is_of_one(self):
        self.save([values(0, 5)])
        self.muster("all-reduce", "in{rank}.npy", "-o", "out{rank}.npy")
        self.assert_holds("out0.npy", values(0, 5))


class RefusalTest(FilesTest):
    def assert_all_are_told(self, job, *phrases):
        for rank in range(2):
            said = [line for line in job.err.split("\n") if line[:3] == f"[{rank}]"]
            for phrase in phrases:
                self.assertIn(phrase, "\n".join(said), job)
        self.assertEqual([n for n in os.listdir(self.folder) if n[:2] != "in"], [])

    def test_a_bad_file_is_named_to_every_replica(self):
        good = encode(values(1, 100))
        archive = io.BytesIO()
        np.savez(archive, values(1, 100))
        contents = {
            "truncated": good[:-1],
            "header": good[:20],
            "pickle": encode(np.array([{}, None])),
            "npz": archive.getvalue(),
            "string": encode(np.array(["a", "b"])),
            "empty": b"",
        }
        for reason, content in contents.items():
            with self.subTest(reason):
                self.save([good, content])
                job = self.call("all-reduce", 2, status=1)
                self.assert_all_are_told(job, "in1.npy", reason)

    def test_a_missing_file_is_named_to_every_replica(self):
        self.save([values(0, 3)])
        job = self.call("all-gather", 2, status=1)
        self.assert_all_are_told(job, "in1.npy", "No such file")

    def test_a_missing_output_folder_is_named_to_every_replica(self):
        self.save([values(0, 3), values(1, 3)])
        (self.folder / "in0").mkdir()
        job = self.call("all-gather", 2, status=1, output="in{rank}/out.npy")
        self.assert_all_are_told(job, "in1/out.npy")
        self.assertEqual(os.listdir(self.folder / "in0"), [])

    def test_disagreements_name_the_rank(self):
        a = values(0, (2, 3))
        cases = [
            ("all-reduce", values(1, (3, 2)), "float32[3,2]"),
            ("all-reduce", values(1, (2, 3), "i8"), "int64"),
            ("all-gather --strict", values(1, (1, 3)), "float32[1,3]"),
            ("all-gather --name step{rank}", a, "step1"),
            ("all-gather --axis {rank}", a, "axis"),
        ]
        for words, b, phrase in cases:
            with self.subTest(words):
                self.save([a, b])
                job = self.call(words, 2, status=1)
                self.assert_all_are_told(job, "rank 1 (worker:1", phrase)

    def test_what_cannot_be_done_is_refused(self):
        cases = [
            ("all-gather", np.array(1.0), "scalar"),
            ("all-gather --axis 2", values(0, (2, 3)), "axis 2"),
            ("all-reduce --op xor", values(0, 3), "xor"),
        ]
        for words, array, phrase in cases:
            with self.subTest(words):
                self.save([array, array])
                self.assert_all_are_told(self.call(words, 2, status=1), phrase)

    def test_one_replicas_bad_flag_reaches_the_other(self):
        self.save([values(0, 3), values(1, 3)])
        script = "muster all-reduce --op $(echo sum avg | cut -d' ' -f$((RANK + 1)))"
        script += " in{rank}.npy -o out.npy; [ $? = $((RANK + 1)) ]"
        job = self.muster("run", "--workers", 2, "--", "sh", "-c", script)
        self.assert_all_are_told(job, "--op", "avg")

    def test_one_reader_may_take_the_ranks_pipes_in_turn(self):
        part = values(0, 100_000)  # More than a pipe holds.
        np.save(self.folder / "x.npy", part)
        address = self.reserve_address()
        self.start("musterd", "--listen", address, "--devices=2")
        call = f"<(muster all-reduce x.npy -o /dev/stdout --address {address})"
        self.finish(self.start("bash", "-c", f"cat {call} {call} >both"))
        with open(self.folder / "both", "rb") as both:
            for _ in range(2):
                np.testing.assert_array_equal(np.load(both), 2 * part)

    def test_a_failure_leaves_an_older_output_alone(self):
        self.save([values(0, 3), values(1, 4)])
        (self.folder / "out.npy").write_text("older")
        self.call("all-reduce", 2, status=1, output="out.npy")
        self.assertEqual((self.folder / "out.npy").read_text(), "older")


UNSHARE = ("unshare", "--map-root-user", "--mount")


def can_mount():
    words = [*UNSHARE, "mount", "-t", "tmpfs", "probe", "/mnt"]
    return subprocess.run(words, capture_output=True).returncode == 0


@unittest.skipUnless(can_mount(), "It takes a mount namespace.")
class FullDiskTest(FilesTest):
    """Each of three ranks replaces its input, in a folder of its own."""

    JOB = (
        "muster run --workers 3 --keep-going -- "
        "muster {} d{{rank}}/x.npy -o d{{rank}}/x.npy"
    )
    FILL = "cat /dev/zero >{0}/filler 2>/dev/null || true"

    def setUp(self):
        super().setUp()
        self.parts = [values(rank, 50_000) for rank in range(3)]
        for rank, part in enumerate(self.parts):
            (self.folder / f"d{rank}").mkdir()
            np.save(self.folder / f"d{rank}/x.npy", part)

    def on_small_disk(self, folder, script, status=0):
        """Runs the script while the folder is a file system of 1 MiB."""
        steps = f"""
            mv {folder} kept; mkdir {folder}
            mount -t tmpfs -o size=1m small {folder}; cp -a kept/. {folder}; rm -r kept
            status=0; ({script}) || status=$?
            rm -f {folder}/filler; cp -a {folder} kept; umount {folder}
            rmdir {folder}; mv kept {folder}; exit $status"""
        return self.finish(self.start(*UNSHARE, "sh", "-ec", steps), status)

    def assert_folders_hold(self, arrays):
        for rank, array in enumerate(arrays):
            self.assert_holds(f"d{rank}/x.npy", array)
            self.assertEqual(os.listdir(self.folder / f"d{rank}"), ["x.npy"])

    def assert_each_rank_says(self, job, *phrases):
        for rank in range(3):
            said = [line for line in job.err.split("\n") if line[:3] == f"[{rank}]"]
            for phrase in phrases:
                self.assertRegex("\n".join(said), phrase, job)

    def test_one_full_disk_changes_no_file_and_a_second_try_is_right(self):
        for call, folder in (("all-reduce", "d0"), ("all-gather --key 3", "d2")):
            script = f"{self.FILL.format(folder)}; {self.JOB.format(call)}"
            job = self.on_small_disk(folder, script, 1)
            self.assert_each_rank_says(
                job, f"{folder}/x.npy: No space left", "No file has changed"
            )
            self.assert_folders_hold(self.parts)
        self.on_small_disk("d0", self.JOB.format("all-reduce"))
        self.assert_folders_hold([sum(self.parts)] * 3)

    def test_a_limit_on_file_size_changes_no_file(self):
        limited = "sh -c '[ $RANK != 1 ] || ulimit -f 100; exec \"$@\"' - muster"
        script = self.JOB.format("all-reduce").replace("-- muster", f"-- {limited}")
        job = self.finish(self.start("sh", "-c", script), 1)
        self.assert_each_rank_says(job, "d1/x.npy: File too large")
        self.assert_folders_hold(self.parts)

    def test_a_full_device_replaces_no_file(self):
        for rank, target in enumerate(("d0/x.npy", "/dev/full", "d2/x.npy")):
            (self.folder / f"out{rank}.npy").symlink_to(target)
        self.save(self.parts)
        job = self.call("all-reduce", 3, status=1)
        self.assert_each_rank_says(job, "out1.npy: No space", "No file has been")
        self.assert_folders_hold(self.parts)

    def test_a_failure_after_the_vote_says_which_files_changed(self):
        # A mount point can be written, but nothing can be renamed over it.
        script = f"mount --bind d1/x.npy d1/x.npy; {self.JOB.format('all-reduce')}"
        job = self.finish(self.start(*UNSHARE, "sh", "-ec", script), 1)
        self.assert_each_rank_says(
            job,
            "Cannot write d1/x.npy: Device or resource busy",
            r"Changed: d[02]/x.npy \(rank [02]\), d[02]/x.npy \(rank [02]\)\.",
            r"Unchanged: d1/x.npy \(rank 1\)\.",
        )
        total = sum(self.parts)
        self.assert_folders_hold([total, self.parts[1], total])

    def test_renewing_a_certificate_changes_all_of_its_files_or_none(self):
        self.muster("certs", "certs")
        files = sorted((self.folder / "certs/cluster").iterdir())
        before = [file.read_bytes() for file in files]
        # Each of the three files takes a page, and there is room for two.
        page = os.sysconf("SC_PAGE_SIZE")
        script = f"{self.FILL.format('certs')}; truncate -s -{2 * page} certs/filler"
        job = self.on_small_disk("certs", f"{script}; muster certs certs", 1)
        self.assertIn("No space left", job.err)
        self.assertEqual(sorted((self.folder / "certs/cluster").iterdir()), files)
        self.assertEqual([file.read_bytes() for file in files], before)


class SlowReplicaTest(FilesTest):
    """Rank 1 joins, and then waits for its input to come through a pipe."""

    JOB = "muster run --workers 2 -- muster all-reduce in{rank}.npy -o out.npy"

    def setUp(self):
        super().setUp()
        self.save([values(0, 3)])
        os.mkfifo(self.folder / "in1.npy")

    def test_a_terminal_shows_progress(self):
        job, screen = self.start_on_terminal(*self.JOB.split())
        self.until(lambda: "[0] all-reduce [" in screen())
        self.save([values(0, 3), values(1, 3)])
        self.finish(job)
        self.assertRegex(screen(), r"\[#+\] 100% [0-9.]+ s\r\n$")
        self.assert_holds("out.npy", values(0, 3) + values(1, 3))

    def test_a_timeout_names_it_and_a_log_gets_no_progress(self):
        job = self.finish(self.start(*self.JOB.split(), "--timeout", "2s"), 1)
        self.assertIn("worker:1 CPU:0", job.err)
        self.assertNotRegex(job.err, "[\r%]")
