"""`muster bench`: what it reports, not how fast this machine is."""

import json

from commands import CommandTest


class BenchTest(CommandTest):
    def bench(self, flags):
        words = ["bench", "--json", "--iterations", 3, *flags.split()]
        return json.loads(self.muster(*words).out)

    def test_the_table_has_a_row_for_each_size(self):
        lines = self.muster("bench", "--sizes", "8,1MiB", "--iterations", 5).lines()
        self.assertEqual(len(lines), 4, lines)
        self.assertIn("all-reduce of float32 (sum) on 2 ranks", lines[0])
        self.assertRegex(lines[1], "size +calls +median .* algbw GB/s +busbw GB/s")
        for line, size in zip(lines[2:], ("8 B", "1 MiB"), strict=True):
            self.assertRegex(line, rf"^ +{size} +5( +[0-9.]+ [um]?s){{3}}( +\S+){{2}}$")

    def test_bandwidths_follow_from_the_time(self):
        # The result's size in inputs, and the share of it that a link carries.
        factors = {"all-reduce": (1, 2 * 3 / 4), "all-gather": (4, 3 / 4)}
        for name, (inputs, share) in factors.items():
            report = self.bench(f"--collective {name} --devices 2 --sizes 8,300k")
            self.assertEqual((report["collective"], report["ranks"]), (name, 4))
            self.assertEqual([r["bytes"] for r in report["results"]], [8, 300 << 10])
            for row in report["results"]:
                self.assertEqual(row["iterations"], 3)
                self.assertLessEqual(row["min_seconds"], row["median_seconds"])
                self.assertLessEqual(row["median_seconds"], row["p90_seconds"])
                speed = row["bytes"] * inputs / row["median_seconds"]
                self.assertAlmostEqual(row["algorithm_bytes_per_second"] / speed, 1)
                self.assertAlmostEqual(row["bus_bytes_per_second"] / speed, share)

    def test_results_pass_the_check_with_other_settings(self):
        for flags in (
            "--dtype bfloat16 --op mean --memory shared",
            "--dtype float16 --hint ring",
            "--dtype int8 --op mean",
            "--dtype complex64 --op prod --hint ring",
            "--dtype bool --op xor",
            "--dtype float8_e4m3fn --collective all-gather",
            "--dtype uint16 --collective all-gather --hint ring --memory shared",
        ):
            with self.subTest(flags):
                report = self.bench(f"--workers 3 --sizes 1,1MiB {flags}")
                self.assertEqual(report["dtype"], flags.split()[1])
                self.assertEqual(len(report["results"]), 2)

    def test_a_wrong_result_fails_it(self):
        # The ranks agree on the call, but a gather's values depend on --op.
        script = "muster bench --collective all-gather --sizes 1k --op $op"
        script = f"op=sum; [ $RANK = 1 ] && op=prod; {script}"
        job = self.muster("run", "--workers", 2, "sh", "-c", script, status=1)
        self.assertIn("Wrong result on rank 0: element 256 of 512", job.err)
