"""Workers find each other whatever the names, the name server and the interfaces."""

from hosts import PORT, TOKEN, HostsTest, torchrun

MIB = 1 << 20


def slurm(rank):
    return {
        "SLURM_JOB_ID": 7,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NODELIST": "a,b,c",
        "SLURM_STEP_TASKS_PER_NODE": "1(x3)",
        "SLURM_PROCID": rank,
        "SLURM_NODEID": rank,
        "SLURM_LOCALID": 0,
        "MUSTER_TOKEN": TOKEN,
    }


def mpirun(rank):
    return {
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_SIZE": 3,
        "OMPI_COMM_WORLD_LOCAL_RANK": 0,
        "OMPI_COMM_WORLD_LOCAL_SIZE": 1,
        "PMIX_NAMESPACE": "job",
        "MUSTER_RESOLVER": "a",
        "MUSTER_TOKEN": TOKEN,
    }


class NamesTest(HostsTest):
    def kill_dns(self):
        for host in self.hosts:
            host.drop("meta l4proto { tcp, udp } th dport 53")

    def test_a_job_needs_no_name_server_for_names_in_the_hosts_file(self):
        self.kill_dns()
        self.assert_gathers([torchrun(rank, "a") for rank in range(3)])
        self.assert_gathers([slurm(rank) for rank in range(3)])

    def test_nor_do_commands_and_remote_replicas_over_tls(self):
        self.kill_dns()
        self.muster("certs", "certs")
        cluster = self.write_cluster(security={"tls_dir": "certs/cluster"})
        self.start_daemons(cluster)
        report = self.run_on(self.b, "muster", "doctor", **cluster).out
        self.assertEqual(report.count(" answers: muster "), 3, report)
        self.assert_gathers(
            [cluster | {"MUSTER_ADDRESS": f"{name}:{PORT}"} for name in "abc"],
            hosts=[self.b, self.c, self.a],
        )

    def test_a_name_may_have_an_address_that_leads_nowhere(self):
        self.a.run("ip", "address", "add", "10.0.0.9/24", "dev", "eth0")
        self.a.drop("ip daddr 10.0.0.9")
        for host in self.b, self.c:
            host.know({"a": "10.0.0.9", "A": "10.0.0.1"})
        self.assert_gathers([self.write_cluster()] * 3)

    def test_a_replica_is_told_of_a_name_that_does_not_resolve(self):
        variables = torchrun(1, "nowhere") | {"MUSTER_TIMEOUT": "2s"}
        job = self.finish(self.start_gather(self.b, 1, **variables), 1)
        self.assertIn("nowhere does not resolve", job.err)

    def test_each_host_may_have_its_own_name_for_the_first(self):
        self.a.know({"me": "127.0.1.1"})
        for own in "localhost", "0.0.0.0", "me":
            with self.subTest(own):
                names = own, "a", "10.0.0.1"
                self.assert_gathers([torchrun(r, names[r]) for r in range(3)])

    def test_two_nodes_on_the_first_host_may_both_call_it_localhost(self):
        names = "localhost", "localhost", "a"
        self.assert_gathers(
            [torchrun(rank, names[rank]) for rank in range(3)],
            hosts=[self.a, self.a, self.b],
        )

    def test_without_credentials_localhost_is_all_that_listens(self):
        variables = torchrun(0, "localhost") | {"MUSTER_TOKEN": ""}
        self.start_gather(self.a, 0, **variables)
        sockets = self.until(lambda: self.a.run("ss", "-Hltn").splitlines())
        for line in sockets:
            self.assertIn("127.0.0.1", line.split()[3])


class InterfacesTest(HostsTest):
    def add_second_network(self, address="10.1.0.{}/24"):
        numbered = enumerate(self.hosts, start=1)
        self.network.switch("eth1", {h: address.format(i) for i, h in numbered})

    def assert_tensors_take(self, interface, variables):
        def counts():
            return [{n: h.received(n) for n in ("eth0", "eth1")} for h in self.hosts]

        before = counts()
        self.assert_gathers(variables, length=MIB // 8)
        for old, new in zip(before, counts(), strict=True):
            for name in new:
                if name == interface:
                    self.assertGreater(new[name] - old[name], 2 * MIB)
                else:
                    self.assertLess(new[name] - old[name], MIB // 4)

    def test_muster_interface_chooses_the_network_under_every_launcher(self):
        self.add_second_network()
        self.b.drop("ip saddr 10.0.0.3")  # Only the first host is reached on eth0.
        cluster = self.write_cluster()
        launchers = {
            "torchrun": lambda rank: torchrun(rank, "a"),
            "torchrun at localhost": lambda r: torchrun(r, "a" if r else "localhost"),
            "mpirun": mpirun,
            "srun": slurm,
            "a cluster file": lambda _: cluster,
        }
        for name, launcher in launchers.items():
            with self.subTest(name):
                chosen = {"MUSTER_INTERFACE": "eth1"}
                self.assert_tensors_take(
                    "eth1", [launcher(r) | chosen for r in range(3)]
                )

    def test_the_interface_may_have_only_ipv6(self):
        self.add_second_network("fd00::{}/64")
        chosen = {"MUSTER_INTERFACE": "eth1"}
        self.assert_tensors_take("eth1", [torchrun(r, "a") | chosen for r in range(3)])

    def test_without_it_the_network_is_that_of_the_first_hosts_name(self):
        self.add_second_network()
        self.network.name({"a": "10.1.0.1"})
        self.assert_tensors_take("eth1", [torchrun(rank, "a") for rank in range(3)])

    def test_an_interface_that_is_not_there_is_named(self):
        variables = torchrun(1, "a") | {"MUSTER_INTERFACE": "ib0"}
        cause = 'MUSTER_INTERFACE: there is no network interface "ib0".*eth0'
        job = self.finish(self.start_gather(self.b, 1, **variables), 1)
        self.assertRegex(job.err, cause)
        doctor = self.run_on(self.b, "muster", "doctor", status=1, **variables)
        self.assertRegex(doctor.out, f"FAIL +network +{cause}")

    def test_listen_must_not_contradict_the_interface(self):
        self.add_second_network()
        variables = self.write_cluster() | {"MUSTER_INTERFACE": "eth1"}
        words = ("musterd", f"--listen=10.0.0.1:{PORT}")
        daemon = self.run_on(self.a, *words, status=1, **variables)
        self.assertRegex(daemon.err, "MUSTER_INTERFACE.*10.1.0.1.*10.0.0.1")

    def join_a_and_b_privately(self):
        self.network.switch("eth9", {self.a: "10.9.0.1/24", self.b: "10.9.0.2/24"})
        self.b.know({"a": "10.9.0.1"})

    def test_two_hosts_may_meet_on_a_link_that_the_third_has_no_route_to(self):
        self.join_a_and_b_privately()
        self.assert_gathers([torchrun(rank, "a") for rank in range(3)])
        names = "10.9.0.1", "10.9.0.1", "a"
        self.assert_gathers([torchrun(rank, names[rank]) for rank in range(3)])

    def test_nor_does_it_matter_if_that_route_swallows_packets(self):
        self.join_a_and_b_privately()
        self.c.run("ip", "route", "add", "default", "via", "10.0.0.1")
        self.b.drop("ip saddr 10.0.0.3 ip daddr 10.9.0.2")
        self.assert_gathers([torchrun(rank, "a") for rank in range(3)])

    def test_nor_if_the_third_has_that_address_itself(self):
        self.join_a_and_b_privately()
        self.network.switch("eth9", {self.c: "10.9.0.2/24"})
        port = {"MUSTER_PORT": PORT}
        self.assert_gathers([torchrun(rank, "a") | port for rank in range(3)])
