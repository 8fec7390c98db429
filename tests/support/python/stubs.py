"""Python stubs, generated from proto/ when this module is first imported."""

import importlib
import pathlib
import shutil
import subprocess
import sys
import tempfile

_PROTO = pathlib.Path(__file__).resolve().parents[3] / "proto"

with tempfile.TemporaryDirectory() as _folder:
    for _root, _pattern in (
        (_PROTO, "muster/v1/*.proto"),
        (
            # From here, so that its package does not clash with the grpc library's.
            _PROTO / "grpc/health/v1",
            "health.proto",
        ),
    ):
        _flags = [
            f"-I{_root}",
            f"--plugin=protoc-gen-grpc={shutil.which('grpc_python_plugin')}",
            f"--python_out={_folder}",
            f"--grpc_out={_folder}",
        ]
        subprocess.run(["protoc", *_flags, *_root.glob(_pattern)], check=True)
    sys.path.insert(0, _folder)
    calls = importlib.import_module("muster.v1.call_pb2")
    status = importlib.import_module("muster.v1.status_pb2")
    worker = importlib.import_module("muster.v1.worker_pb2")
    worker_grpc = importlib.import_module("muster.v1.worker_pb2_grpc")
    health = importlib.import_module("health_pb2")
    health_grpc = importlib.import_module("health_pb2_grpc")
    sys.path.remove(_folder)
