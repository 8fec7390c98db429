"""`muster run`, with shell scripts as replicas."""

import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
import time

from commands import CommandTest, children_of, stat_of

FOREVER = "exec sleep 1000"
# A replica that joins the group and makes one call.
JOIN = "muster bench --sizes 8 --iterations 1 >/dev/null"


def await_file(name):
    return f"until [ -e {name} ]; do sleep 0.01; done"


class RunTest(CommandTest):
    def launch(self, flags, script, **options):
        words = ["muster", "run", *flags.split(), "--", "sh", "-c", script]
        return self.start(*words, **options)

    def job(self, flags, script, status=0, **options):
        return self.finish(self.launch(flags, script, **options), status)


class EnvironmentTest(RunTest):
    def environments(self, job):
        found = {}
        for line in job.lines():
            prefix, _, setting = line.partition(" ")
            name, _, value = setting.partition("=")
            found.setdefault(prefix, {})[name] = value
        return [found[prefix] for prefix in sorted(found)]

    def test_each_replica_learns_its_place(self):
        replicas = self.environments(self.job("--workers 2 --devices 2", "env"))
        expected = {
            "RANK": ["0", "1", "2", "3"],
            "WORLD_SIZE": ["4"] * 4,
            "LOCAL_RANK": ["0", "1", "0", "1"],
            "LOCAL_WORLD_SIZE": ["2"] * 4,
            "MUSTER_DEVICE": ["cpu:0", "cpu:1", "cpu:0", "cpu:1"],
            "MASTER_ADDR": ["127.0.0.1"] * 4,
            "MASTER_PORT": [replicas[0]["MASTER_PORT"]] * 4,
        }
        for name, values in expected.items():
            self.assertEqual([replica[name] for replica in replicas], values, name)
        a, b, c, d = (replica["MUSTER_ADDRESS"] for replica in replicas)
        self.assertTrue(a == b != c == d, (a, b, c, d))

    def test_the_default_is_one_replica(self):
        self.assertEqual(self.job("", "echo $RANK/$WORLD_SIZE").out, "[0] 0/1\n")

    def test_the_callers_master_port_is_kept(self):
        job = self.job("", "echo $MASTER_PORT", env={"MASTER_PORT": "1234"})
        self.assertEqual(job.out, "[0] 1234\n")

    def test_arguments_are_untouched_but_for_the_rank(self):
        given = ["a b", "", "--workers", "--", "[x,y]", "[]", "++", "{}", "status"]
        shown = "".join(f"<{word}>" for word in given)
        for flags in ("--workers 2 --", "--keep-going --workers 2", "--workers=2"):
            job = self.muster("run", *flags.split(), "printf", "<%s>", *given, "{rank}")
            self.assertCountEqual(job.lines(), [f"[{r}] {shown}<{r}>" for r in (0, 1)])

    def test_many_replicas_fit_under_a_low_limit_on_descriptors(self):
        script = "ulimit -Sn 64; muster run --devices 40 echo {rank}"
        job = self.finish(self.start("sh", "-c", script))
        self.assertCountEqual(job.lines(), [f"[{r}] {r}" for r in range(40)])

    def test_launchers_of_one_cluster_file_form_one_job(self):
        self.write_cluster_file(2)
        flags = "--cluster cluster.json --task worker:"
        second = self.launch(f"{flags}1", f"env; {JOIN}")
        self.until(lambda: "Waiting for worker:0" in second.err)
        first = self.job(f"{flags}0 --devices 2", f"env; {JOIN}")
        replicas = self.environments(first) + self.environments(self.finish(second))
        self.assertEqual([replica["RANK"] for replica in replicas], ["0", "1", "2"])
        self.assertEqual({replica["WORLD_SIZE"] for replica in replicas}, {"3"})
        self.assertEqual(len({replica["MASTER_PORT"] for replica in replicas}), 1)

    def test_a_host_with_nothing_to_do_does_not_strand_the_others(self):
        # The second host knows of the third only once the resolver tells it.
        self.write_cluster_file(3)
        flags = "--cluster cluster.json --task worker:"
        jobs = [self.launch(f"{flags}{i}", "echo $WORLD_SIZE") for i in range(2)]

        def only_the_third_is_unknown():
            status = self.start("muster", "status", "--cluster", "cluster.json")
            status.process.wait()
            return status.out.count("has no link to worker:2\n") == 2

        self.until(only_the_third_is_unknown)
        jobs.append(self.launch(f"{flags}2", "echo $WORLD_SIZE"))
        for rank, job in enumerate(jobs):
            self.assertEqual(self.finish(job).out, f"[{rank}] 3\n")

    def test_a_worker_that_never_starts_is_named(self):
        addresses = self.write_cluster_file(2)
        flags = "--cluster cluster.json --task worker:0"
        job = self.job(flags, "echo ran", status=1, env={"MUSTER_TIMEOUT": "1.5"})
        self.assertRegex(job.err, rf"Gave up .* worker:1 \({addresses[1]}\)")
        self.assertEqual(job.out, "")

    def test_a_port_in_use_is_named(self):
        taken = self.enterContext(socket.create_server(("127.0.0.1", 0)))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        spec = json.dumps({"cluster": {"worker": [address]}})
        (self.folder / "cluster.json").write_text(spec)
        self.assertIn(address, self.job("--cluster cluster.json", "true", 1).err)


class OutputTest(RunTest):
    def test_lines_stay_whole_and_in_order(self):
        program = """if True:
            import os
            text = "".join(f"{i} {'{rank}' * 37 * i}\\n" for i in range(200)).encode()
            for at in range(0, len(text), 1000):
                os.write(1, text[at : at + 1000])"""
        job = self.muster("run", "--devices", 3, "--", sys.executable, "-c", program)
        self.assertEqual(len(job.lines()), 600)
        for rank in "012":
            self.assertEqual(
                [line for line in job.lines() if line.startswith(f"[{rank}] ")],
                [f"[{rank}] {i} {rank * 37 * i}" for i in range(200)],
            )

    def test_streams_stay_apart_and_last_lines_are_ended(self):
        job = self.job("", "printf out; printf err >&2")
        self.assertEqual((job.out, job.err), ("[0] out\n", "[0] err\n"))

    def test_a_line_of_megabytes_arrives_intact(self):
        job = self.job("", r"head -c 3000000 /dev/zero | tr '\0' x")
        self.assertTrue(job.out == f"[0] {'x' * 3_000_000}\n", len(job.out))

    def test_a_reader_that_leaves_ends_the_job_quietly(self):
        job = self.launch("--devices 2", "yes", stdout=subprocess.PIPE)
        self.assertRegex(job.process.stdout.readline(), rb"\[[01]\] y\n")
        job.process.stdout.close()
        self.assertEqual(self.finish(job, 128 + signal.SIGPIPE).err, "")


class FailureTest(RunTest):
    def test_the_first_failure_stops_the_rest_and_gives_the_status(self):
        job = self.job("--workers 3", f"[ $RANK = 1 ] && exit 7; {FOREVER}", 7)
        self.assertIn("Rank 1 exited with status 7.", job.err)
        self.assertRegex(job.err, r"Stopping ranks 0, ?2\.")

    def test_a_signal_is_reported_as_a_shell_would(self):
        job = self.job("", "kill -KILL $$", 128 + signal.SIGKILL)
        self.assertIn("Rank 0 was killed by SIGKILL.", job.err)

    def test_a_program_that_cannot_run_is_named_once(self):
        (self.folder / "notes").write_text("")
        for program, status in (("./absent", 127), ("./notes", 126)):
            job = self.muster("run", "--devices", 3, program, status=status)
            self.assertEqual(job.err.count(program), 1, job)

    def test_keep_going_lets_the_others_finish(self):
        script = f"[ $RANK = 0 ] && exit 3; {await_file('go')}; sleep 1.5; echo done"
        job = self.launch("--workers 2 --keep-going", f"{script}; exit 4")
        self.until(lambda: "Rank 0 exited" in job.err)
        (self.folder / "go").touch()
        self.assertEqual(self.finish(job, 3).out, "[1] done\n")

    def test_restarts_are_counted_and_bounded(self):
        script = "echo $MUSTER_RESTART_COUNT; [ $MUSTER_RESTART_COUNT = 2 ] || exit 5"
        job = self.job("--max-restarts 2", script)
        self.assertEqual(job.lines(), ["[0] 0", "[0] 1", "[0] 2"])
        job = self.job("--max-restarts 1", script, 5)
        self.assertEqual(job.lines(), ["[0] 0", "[0] 1"])

    def test_a_restarted_replica_joins_those_that_wait(self):
        script = f"[ $RANK$MUSTER_RESTART_COUNT = 10 ] && exit 1; {JOIN}"
        job = self.job("--workers 2 --max-restarts 1", script)
        self.assertIn("Restarting it (1 of 1).", job.err)

    def test_a_lost_daemon_fails_the_job(self):
        script = f"[ $RANK = 1 ] && kill -KILL $MUSTER_DAEMON_PID; {FOREVER}"
        job = self.job("--workers 2", script, 1)
        self.assertIn("The daemon of worker:1 was killed by SIGKILL.", job.err)

    def test_nobody_waits_for_a_replica_that_ended_without_joining(self):
        job = self.job("--workers 2", f"[ $RANK = 1 ] || {JOIN}", 1)
        self.assertIn("for rank 0 to join, since rank 1 ended.", job.err)


class CleanUpTest(RunTest):
    def launch_stubborn_job(self):
        """Each replica ignores SIGTERM, and has a child in another session."""
        script = f"trap '' TERM; setsid sleep 1000 & echo $MUSTER_ADDRESS; {FOREVER}"
        job = self.launch("--workers 2 --keep-going", script)
        self.until(lambda: len(job.lines()) == 2)
        self.assertEqual(len(self.sockets_of(job)), 2)
        return job

    def sockets_of(self, job):
        names = pathlib.Path("/proc/net/unix").read_text(errors="replace").split()
        addresses = tuple(line.split()[1] for line in job.lines())
        return {name for name in names if name.endswith(addresses)}

    def assert_nothing_is_left(self, job):
        self.assertEqual(children_of(os.getpid()), [])
        self.assertEqual(self.sockets_of(job), set())
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_ctrl_c(self):
        job = self.launch_stubborn_job()
        os.killpg(job.process.pid, signal.SIGINT)
        self.assert_nothing_is_left(self.finish(job, -signal.SIGINT))

    def test_sigkill(self):
        job = self.launch_stubborn_job()
        os.killpg(job.process.pid, signal.SIGKILL)
        self.await_no_processes()
        self.assert_nothing_is_left(job)

    def test_sigkill_of_the_launchers_second_process(self):
        job = self.launch_stubborn_job()
        (second,) = children_of(job.process.pid)
        os.kill(second, signal.SIGKILL)
        self.assert_nothing_is_left(self.finish(job, 128 + signal.SIGKILL))

    def test_a_frozen_daemon(self):
        job = self.launch("", f"echo $MUSTER_DAEMON_PID; {FOREVER}")
        daemon = int(self.until(job.lines)[0].split()[1])
        os.kill(daemon, signal.SIGSTOP)
        self.until(lambda: stat_of(daemon)[0] == "T")
        job.process.send_signal(signal.SIGINT)
        self.finish(job, -signal.SIGINT)
        self.assertIsNone(stat_of(daemon))

    def test_what_a_finished_replica_left_running(self):
        job = self.job("", "setsid sleep 1000 & echo $MUSTER_ADDRESS")
        self.assert_nothing_is_left(job)

    def test_sigterm_gives_replicas_time_to_save(self):
        script = "trap 'echo saved; exit' TERM; echo ready; sleep 1000 & wait"
        job = self.launch("", script)
        self.until(job.lines)
        job.process.terminate()
        self.finish(job, -signal.SIGTERM)
        self.assertEqual(job.lines(), ["[0] ready", "[0] saved"])


def descendants_of(pid):
    return [p for child in children_of(pid) for p in (child, *descendants_of(child))]


class SuspendTest(RunTest):
    # The system ignores Ctrl-Z in a process group that no shell could resume.
    SHELL = """if True:
        import subprocess, sys
        sys.exit(subprocess.run(sys.argv[1:], process_group=0).returncode)"""

    def launch(self, flags, script, **options):
        words = ["muster", "run", *flags.split(), "--", "sh", "-c", script]
        return self.start(sys.executable, "-c", self.SHELL, *words, **options)

    def states(self, job):
        stats = map(stat_of, descendants_of(job.process.pid))
        return [stat[0] for stat in stats if stat]

    def status_text(self):
        status = self.start("muster", "status")
        status.process.wait()
        return status.out

    def suspend(self, job):
        """Returns the launcher's pid."""
        (launcher,) = children_of(job.process.pid)
        os.killpg(launcher, signal.SIGTSTP)
        # A shell that is starting a program waits for it in the state D.
        self.until(lambda: stat_of(launcher)[0] == "T")
        self.until(lambda: set(self.states(job)) <= {"T", "D"})
        return launcher

    def test_ctrl_z_stops_the_whole_job_and_it_goes_on_with_the_launcher(self):
        os.mkfifo(self.folder / "go")
        stubborn = "trap '' TSTP; setsid sleep 1000 & echo ready"
        job = self.launch("--workers 2", f"{stubborn}; : <go; {JOIN}")
        self.until(lambda: len(job.lines()) == 2)
        for _ in range(2):
            launcher = self.suspend(job)
            # The launcher's two, and two each of daemons, shells and sleepers.
            self.assertEqual(self.states(job), ["T"] * 8)
            os.killpg(launcher, signal.SIGCONT)
            self.until(lambda: "T" not in self.states(job))
        with open(self.folder / "go", "r+b", buffering=0):
            self.assertEqual(self.finish(job).err, "")

    def test_a_suspension_does_not_count_towards_a_timeout(self):
        os.mkfifo(self.folder / "go")
        script = f"[ $RANK = 0 ] || : <go; MUSTER_TIMEOUT=5s {JOIN}"
        job = self.launch("--devices 2", script)
        self.until(lambda: "waiting" in self.status_text())
        launcher = self.suspend(job)
        time.sleep(6)
        os.killpg(launcher, signal.SIGCONT)
        with open(self.folder / "go", "wb"):
            self.assertEqual(self.finish(job).err, "")

    def test_a_suspended_job_that_is_killed_leaves_nothing(self):
        job = self.launch("--workers 2", f"setsid sleep 1000 & echo; {FOREVER}")
        self.until(lambda: len(job.lines()) == 2)
        os.killpg(self.suspend(job), signal.SIGKILL)
        self.await_no_processes()
