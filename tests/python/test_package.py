"""The wheel as a user installs it, beside other packages."""

import importlib.metadata
import re
import signal
import subprocess
import sys
from pathlib import Path

import muster
import numpy as np
import pytest
from replicas import MUSTER, ROOT, output_of, script

PACKAGE = Path(muster.__file__).parent


def test_the_wheel_needs_only_the_runtimes():
    assert "site-packages" in PACKAGE.parts
    files = [PACKAGE / "musterd", PACKAGE / "muster", *PACKAGE.glob("_native*.so")]
    outside = {
        name
        for name, path in re.findall(r"(\S+) => (\S+)", output_of("ldd", *files))
        if not path.startswith(str(PACKAGE))
    }
    assert outside <= {"libc.so.6", "libm.so.6", "libgcc_s.so.1", "libstdc++.so.6"}


def test_the_wheel_has_the_licence_of_all_that_is_in_it():
    files = importlib.metadata.files("muster-collectives")
    texts = [x for x in files if x.parts[1] == "licenses" and x.locate().stat().st_size]
    names = " ".join(map(str, texts)).lower()
    bundled = "abs grpc hwy protobuf prometheus ssl yaml"
    compiled_in = "cli11 cuda nanobind nccl nlohmann numpy robin_map xxhash"
    assert [x for x in f"{bundled} {compiled_in}".split() if x not in names] == []


def test_a_missing_licence_fails_the_build(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "deploy/wheel")
    licences = importlib.import_module("licences")
    monkeypatch.setattr(licences, "FROM_PYPI", ())
    stray = tmp_path / "libstray.so"
    stray.touch()
    with pytest.raises(SystemExit, match=f"must carry the licence of {stray},"):
        licences.collect([stray], tmp_path / "licences")


def test_the_wheel_can_load_cuda_and_nccl():
    daemon = (PACKAGE / "musterd").read_bytes()
    assert b"libcudart.so.13" in daemon and b"libnccl.so.2" in daemon


def test_the_daemon_is_the_wheels():
    program = """
        import os, pathlib
        with muster.connect():
            for children in pathlib.Path("/proc/self/task").glob("*/children"):
                for pid in children.read_text().split():
                    print(os.readlink(f"/proc/{pid}/exe"))
    """
    assert output_of(*script(program)) == f"{PACKAGE / 'musterd'}\n"


def test_commands_vote_among_themselves_beside_a_python_replica(tmp_path):
    for rank in range(3):
        np.save(tmp_path / f"{rank}.npy", np.full(100_000, rank))
    program = f"""
        import os
        rank = os.environ["RANK"]
        if rank == "0":
            raise SystemExit(muster.connect().all_reduce(np.load("0.npy"))[0] != 3)
        output = "/dev/full" if rank == "2" else "1.npy"
        os.execl({MUSTER!r}, "muster", "all-reduce", rank + ".npy", "-o", output)
    """
    job = subprocess.run(
        [MUSTER, "run", "--workers", "3", "--keep-going", "--", *script(program)],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert job.stderr.count("Rank 2: Cannot write /dev/full") == 2, job.stderr
    assert (np.load(tmp_path / "1.npy") == 1).all()


def test_commands_and_python_replicas_share_a_group(tmp_path):
    assert output_of(MUSTER + "d", "--version") == f"musterd {muster.__version__}\n"
    np.save(tmp_path / "part.npy", np.array([7, 8]))
    program = f"""
        import os
        if os.environ["RANK"] == "0":
            os.execl({MUSTER!r}, "muster", "all-gather", "part.npy", "-o", "all.npy")
        muster.connect().all_gather([9])
    """
    output_of(
        sys.executable,
        "-m",
        "muster",
        "run",
        "--workers",
        "2",
        "--",
        *script(program),
        cwd=tmp_path,
    )
    assert np.load(tmp_path / "all.npy").tolist() == [7, 8, 9]


@pytest.mark.parametrize("muster_first", [True, False])
def test_it_works_beside_other_users_of_grpc_and_protobuf(muster_first):
    pytest.importorskip("torch")
    ours = """
import muster
cluster = muster.LocalCluster()
group = muster.connect(**cluster.options_for(0), shared_memory=False)
"""
    theirs = (
        "import torch, tensorflow as tf, grpc\nfrom google.protobuf import struct_pb2\n"
    )
    use = """
row = tf.constant([[1, 2]], tf.bfloat16)
print(group.all_gather(row, 1), group.all_reduce(torch.ones(1)))
doubled = tf.function(lambda x: x * 2)(tf.constant(3))
print(doubled.numpy(), struct_pb2.Value(number_value=1).ByteSize())
options = cluster.options_for(0)
direct = [("grpc.enable_http_proxy", 0)]
with grpc.insecure_channel(options["address"], direct) as channel:
    check = channel.unary_unary("/grpc.health.v1.Health/Check")
    print(check(b"", metadata=[("authorization", "Bearer " + options["token"])]))
"""
    # As some programs do, and as brings out any clash of symbols.
    in_one_scope = "import os, sys\nsys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)\n"
    back = "sys.setdlopenflags(os.RTLD_NOW)\n"
    program = in_one_scope + ours + back + theirs if muster_first else theirs + ours
    assert output_of(sys.executable, "-c", program + use).splitlines() == [
        "tf.Tensor([[1 2]], shape=(1, 2), dtype=bfloat16) tensor([1.])",
        "6 9",
        r"b'\x08\x01'",
    ]


def test_the_elastic_example_survives_a_kill():
    example = sys.executable, ROOT / "client/examples/python/digits_elastic.py"
    output = output_of(
        MUSTER,
        "run",
        "--workers",
        "3",
        "--keep-going",
        "--",
        *example,
        "--kill-at",
        "100",
        status=128 + signal.SIGKILL,
    )
    assert re.search(r"step \d+: Peer lost .* rank 2 .* died", output)
    first, second = re.findall(
        r"accuracy (\S+) after 300 steps, in a group of 2", output
    )
    assert first == second and float(first) > 0.9
