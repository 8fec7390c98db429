"""A link that stalls is named, and no live worker is said to have died."""

import re
import signal
import time

from hosts import PORT, HostsTest, torchrun

# It makes calls until one fails.
LOOP = ("muster", "bench", "--sizes=1MiB", "--iterations=100000")
B_AND_C = r"between worker:1 at \S+ and worker:2 at \S+"


class StallsTest(HostsTest):
    def start_job(self):
        self.cluster = self.write_cluster(heartbeat_timeout="2s")
        self.start_daemons(self.cluster)
        return [self.start_on(host, *LOOP, **self.cluster) for host in self.hosts]

    def ports_from_c_to_b(self):
        """Those of the data link and the control link, once tensors have moved."""

        def by_bytes():
            text = self.c.run("ss", "-HOtni", "state", "established", "dst", "10.0.0.2")
            found = re.findall(r"10\.0\.0\.3\]?:(\d+) .*bytes_acked:(\d+)", text)
            ports = sorted(((int(n), port) for port, n in found), reverse=True)
            moved = len(ports) == 2 and ports[0][0] > 1 << 20
            return moved and [port for _, port in ports]

        return self.until(by_bytes)

    def assert_stalled(self, jobs, link):
        for job in jobs:
            error = self.finish(job, 1).err
            self.assertRegex(error, f"Link stalled.*ranks 1-2.*{link} link {B_AND_C}")
            self.assertNotRegex(error, "died|frozen|Timeout")

    def assert_doctor_finds(self, host, link, **variables):
        doctor = self.run_on(host, "muster", "doctor", status=1, **variables)
        self.assertEqual(len(self.failures(doctor)), 1, doctor)
        self.assertRegex(
            doctor.out, f"FAIL +network +the {link} link {B_AND_C} stalled"
        )

    def test_a_data_link_that_is_dropped_is_named_and_made_again(self):
        jobs = self.start_job()
        data, _ = self.ports_from_c_to_b()
        self.b.drop(f"tcp sport {data}")
        self.c.drop(f"tcp dport {data}")
        self.assert_stalled(jobs, "data")
        self.assert_doctor_finds(self.a, "data", **self.cluster)
        status = self.run_on(self.a, "muster", "status").out
        self.assertIn("its data link to worker:2 STALLED", status)

        self.assert_gathers([self.cluster] * 3)
        doctor = self.run_on(self.a, "muster", "doctor", **self.cluster)
        self.assertRegex(doctor.out, "warn +network +the data link")

    def test_so_is_a_control_link_that_is_dropped_in_one_direction(self):
        jobs = self.start_job()
        _, control = self.ports_from_c_to_b()
        self.b.drop(f"tcp sport {control}")
        self.assert_stalled(jobs, "control")
        self.assert_doctor_finds(self.c, "control", **self.cluster)

    def test_large_packets_that_are_lost_stall_a_link_and_doctor_shows_them(self):
        self.c.drop("ip saddr 10.0.0.2 meta length > 1400")
        self.assert_stalled(self.start_job(), "data")
        doctor = self.run_on(self.c, "muster", "doctor", status=1, **self.cluster)
        self.assertIn(
            f"large packets are lost between this host and worker:1 at b:{PORT},",
            doctor.out,
        )
        self.assertNotIn("does not answer", doctor.out)

    def test_doctor_needs_no_flags_to_find_a_stall_in_a_launchers_job(self):
        self.b.drop("ip saddr 10.0.0.3 meta length > 1400")
        (self.folder / "settings.yaml").write_text("heartbeat_timeout: 2s")
        for rank, host in enumerate(self.hosts):
            variables = torchrun(rank, "a") | {"MUSTER_CLUSTER": "settings.yaml"}
            self.start_on(host, "musterd", **variables)
        self.await_links(self.a)
        addresses = [worker["address"] for worker in self.workers_seen_from(self.a)]
        jobs = [
            self.start_on(host, *LOOP, MUSTER_ADDRESS=address)
            for host, address in zip(self.hosts, addresses, strict=True)
        ]
        self.assert_stalled(jobs, "data")
        self.assert_doctor_finds(self.a, "data")

    def test_a_worker_that_wakes_does_not_rejoin_on_links_that_were_closed(self):
        cluster = self.write_cluster(heartbeat_timeout="2s")
        sleeper = self.start_daemons(cluster)[2].process
        jobs = [self.start_on(host, *LOOP, **cluster) for host in self.hosts]
        ports = self.ports_from_c_to_b()
        sleeper.send_signal(signal.SIGSTOP)
        # So c never hears that b has closed them.
        for port in ports:
            self.c.drop(f"tcp dport {port}")
        for job in jobs:
            self.finish(job, 1)
        time.sleep(1)  # The workers find the silence at different heartbeats.
        sleeper.send_signal(signal.SIGCONT)
        self.assert_gathers([cluster] * 3)

    def test_an_epoch_does_not_wait_for_dials_from_before_a_repair(self):
        jobs = self.start_job()
        self.ports_from_c_to_b()
        self.c.drop("ip saddr 10.0.0.2")
        for job in jobs:
            self.finish(job, 1)
        self.until(lambda: self.workers_seen_from(self.a)[1]["no_link_to"])

        def dials():
            text = self.c.run("ss", "-HOtn", "state", "syn-sent", "dst", "10.0.0.2")
            ports = re.findall(r"10\.0\.0\.3\]?:(\d+)", text)
            return len(ports) == 2 and ports

        # As if TCP were seconds away from repeating their first packets.
        for port in self.until(dials):
            self.b.drop(f"tcp sport {port}")
        self.c.drop_nothing()
        self.assert_gathers([self.cluster] * 3)

    def test_a_link_that_is_only_slow_is_not_stalled(self):
        # A segment takes twice the heartbeat timeout to cross it.
        for host in self.a, self.b:
            shape = "root tbf rate 1400kbit burst 16kb limit 1mb"
            host.run("tc", "qdisc", "add", "dev", "eth0", *shape.split())
        cluster = self.write_cluster("ab", heartbeat_timeout="1500ms")
        self.assert_gathers([cluster] * 2, length=1 << 16, hosts=[self.a, self.b])
