"""CUDA tensors from Python, on the doubles of CUDA and NCCL laid out as by pip."""

import os
import sys
from pathlib import Path

import pytest
from replicas import MUSTER, PATIENCE, ROOT, output_of, script, started

DOUBLES = ROOT / "build/tests/gpu/doubles/libgpu_doubles.so"
pytestmark = pytest.mark.skipif(
    not DOUBLES.exists(), reason="needs the headers of CUDA and NCCL, for the doubles"
)


def link(folder, name):
    folder.mkdir(parents=True)
    (folder / name).symlink_to(DOUBLES)
    return str(folder)


@pytest.fixture
def machine(tmp_path):
    """The variables of one on whose library path there is only the driver."""
    link(tmp_path / "site/nvidia/cu13/lib", "libcudart.so.13")
    link(tmp_path / "site/nvidia/nccl/lib", "libnccl.so.2")
    return {
        **os.environ,
        "DOUBLES": str(DOUBLES),
        "LD_LIBRARY_PATH": link(tmp_path / "driver", "libcuda.so.1"),
        "MUSTER_GPU_LIBRARY_PATH": "",
        "PYTHONPATH": f"{tmp_path / 'site'}:{os.environ['PYTHONPATH']}",
    }


def lines_of(*command, env):
    """muster would say on stderr if a call had missed NCCL or the GPU."""
    with started(*command, env=env) as process:
        output, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, errors) == (0, "")
    return sorted(line.rpartition("] ")[2] for line in output.splitlines())


def test_calls_take_and_give_a_producers_tensors(machine):
    program = script("""
        import os
        from cuda_array import Runtime, Vector, from_dlpack

        with muster.connect() as group:
            cuda, rank = Runtime(os.environ["DOUBLES"], group.gpu), group.rank

            x = cuda.upload(np.arange(100_000) + rank)
            assert group.all_reduce(x, out=x, hint="nccl") is x
            assert cuda.download(x) == list(range(1, 200_000, 2))
            cuda.free(x)

            whole = group.all_gather(cuda.upload([7] * (1 + rank)), hint="nccl")
            assert (type(whole), whole.gpu) == (Vector, group.gpu)
            assert cuda.download(whole) == [7, 7, 7]

            x = cuda.upload([1, 2, 3, 4, 5])
            odd = Vector(x.address, x.gpu, length=2, first=1, step=2)
            group.all_reduce(odd, out=odd, hint="nccl", async_op=True).result()
            assert cuda.download(x) == [1, 4, 3, 8, 5]

            shared = from_dlpack(group.empty(5))
            group.broadcast(x, 1, out=shared, hint="nccl")
            assert cuda.download(shared) == [1, 4, 3, 8, 5]

            try:
                group.all_reduce(cuda.upload([0] * (2 + rank)))
            except muster.Mismatch as error:
                print(rank, "blames", *error.ranks)
    """)
    command = MUSTER, "run", "--devices", "gpu:0,gpu:1", "--", *program
    assert lines_of(*command, env=machine) == ["0 blames 1", "1 blames 1"]


def test_a_daemon_that_the_sdk_starts_finds_pips_libraries(machine):
    program = script("""
        import os
        from cuda_array import Runtime

        with muster.connect() as group:
            cuda = Runtime(os.environ["DOUBLES"], group.gpu)
            total = group.all_reduce(cuda.upload([4]), hint="nccl")
            print(group.gpu, *cuda.download(total))
    """)
    assert lines_of(*program, env={**machine, "MUSTER_DEVICES": "gpu:2"}) == ["2 4.0"]


def test_a_runtime_that_is_too_new_for_the_driver_is_passed_over(machine, tmp_path):
    program = script("""
        try:
            print(muster.connect().gpu)
        except muster.Error:
            print("refused")
    """)
    old = {"MUSTER_DOUBLES_DRIVER_VERSION": "12080", "MUSTER_DEVICES": "gpu:1"}
    assert output_of(*program, env=machine | old) == "refused\n"
    link(tmp_path / "site/nvidia/cuda_runtime/lib", "libcudart.so.12")
    assert output_of(*program, env=machine | old) == "1\n"


def test_a_runtime_that_the_program_has_loaded_comes_first(machine, tmp_path):
    found = [
        x for root in sys.path for x in Path(root).glob("nvidia/*/lib/libcudart.so.*")
    ]
    if not found:
        pytest.skip("needs a CUDA runtime from pip")
    for version in (12, 13):
        folder = link(tmp_path / str(version), f"libcudart.so.{version}")
        program = script(f"""
            import contextlib, ctypes, pathlib
            from cuda_array import Vector

            ctypes.CDLL("{found[0]}")
            with muster.connect() as group, contextlib.suppress(muster.Mismatch):
                group.all_reduce(Vector(4096, 0, length=1))
            print("{DOUBLES.name}" in pathlib.Path("/proc/self/maps").read_text())
        """)
        variables = {**machine, "LD_LIBRARY_PATH": folder}
        assert output_of(*program, env=variables) == "False\n"
