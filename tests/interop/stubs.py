"""Python stubs, generated from proto/ when this module is first imported."""

import importlib
import pathlib
import sys
import tempfile

from grpc_tools import protoc

_PROTO = pathlib.Path(__file__).resolve().parents[2] / "proto"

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
            f"--python_out={_folder}",
            f"--grpc_python_out={_folder}",
        ]
        if protoc.main(["protoc", *_flags, *map(str, _root.glob(_pattern))]) != 0:
            raise ImportError(f"protoc cannot compile {_root / _pattern}")
    sys.path.insert(0, _folder)
    calls = importlib.import_module("muster.v1.call_pb2")
    status = importlib.import_module("muster.v1.status_pb2")
    worker = importlib.import_module("muster.v1.worker_pb2")
    worker_grpc = importlib.import_module("muster.v1.worker_pb2_grpc")
    health = importlib.import_module("health_pb2")
    health_grpc = importlib.import_module("health_pb2_grpc")
    sys.path.remove(_folder)
