"""What a gRPC client in any language can do with a daemon."""

import grpc
import numpy as np
from daemons import DaemonTest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from stubs import calls, health, health_grpc, worker, worker_grpc

from client import PATIENCE, describe, empty_output, together


def _reflection_messages():
    """The few fields of grpc.reflection.v1alpha that the test needs."""
    file = descriptor_pb2.FileDescriptorProto(name="reflection.proto")
    for name, fields in {
        "Request": [("file_containing_symbol", 4, None), ("list_services", 7, None)],
        "Response": [("files", 4, "Items"), ("services", 6, "Items")],
        "Items": [("items", 1, None)],
        "Service": [("name", 1, None)],
    }.items():
        message = file.message_type.add(name=name)
        for field, number, type_name in fields:
            message.field.add(
                name=field,
                number=number,
                type="TYPE_MESSAGE" if type_name else "TYPE_BYTES",
                type_name=type_name,
                label="LABEL_REPEATED" if field == "items" else "LABEL_OPTIONAL",
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.MessageFactory(pool).GetMessages([file.name])


class StubClientTest(DaemonTest):
    def setUp(self):
        super().setUp()
        self.random = np.random.default_rng(1)
        self.routes = {
            "TCP": self.addresses,
            "Unix socket": [f"unix:{path}" for path in self.sockets],
        }

    def test_a_check_is_agreed_and_lasts_until_it_is_finished(self):
        def run(session, rank):
            session.attach()
            session.send(watch={"id": 9})
            x = np.zeros((rank + 1, 2), np.int16)
            check = describe(calls.ALL_GATHER, x, check_only=True)
            session.send(call={"id": 1, "call": check})
            shape = list(session.receive().planned.outcome.outputs[0].shape)
            session.send(progress={"call": 1, "finished": True})
            done = session.receive().done
            check = describe(
                calls.ALL_REDUCE, x, check_only=True, launched_early=rank == 1
            )
            session.send(call={"id": 2, "call": check})
            failed, broken = session.receive().done, session.receive().broken
            session.send(heard={"watch": 9})
            return shape, done, failed, broken, session.receive().all_heard

        sessions = [self.session(address) for address in self.addresses]
        for shape, done, failed, broken, all_heard in together(sessions, run):
            self.assertEqual(shape, [3, 2])
            self.assertEqual((done.call, done.HasField("error")), (1, False))
            self.assertIn("Shape mismatch", failed.error.message)
            self.assertEqual((broken.watch, broken.error), (9, failed.error))
            self.assertEqual(all_heard.watch, 9)

    def test_outputs_may_be_described_as_the_inputs(self):
        def run(session, rank):
            session.attach()
            dones = []
            for collective in calls.ALL_REDUCE, calls.ALL_GATHER:
                x = np.int32([rank + 1, 5])
                call = describe(collective, x, outputs_as_inputs=rank == 1)
                session.send(call={"id": collective, "call": call}, data=x.tobytes())
                dones.append(session.receive())
            return dones

        sessions = [self.session(address) for address in self.addresses]
        for rank, (total, joined) in enumerate(together(sessions, run)):
            self.assertEqual(total.data, np.int32([3, 10]).tobytes())
            self.assertEqual(len(total.done.outcome.outputs), 1 - rank)
            self.assertEqual(joined.done.error.ranks, [1])
            self.assertIn("the result is int32[4]", joined.done.error.message)

    def test_small_calls_need_no_dialogue(self):
        ragged = [self.random.integers(-99, 99, (2, n, 3), np.int16) for n in (1, 4)]
        terms = [self.random.random(5, np.float32) for _ in range(2)]

        def run(target, rank):
            gather = describe(calls.ALL_GATHER, ragged[rank], axis=1)
            reduce = describe(calls.ALL_REDUCE, terms[rank], op=calls.MEAN)
            requests = [
                worker.Request(attach={}),
                worker.Request(
                    call={"id": 1, "call": gather}, data=ragged[rank].tobytes()
                ),
                worker.Request(
                    call={"id": 2, "call": reduce}, data=terms[rank].tobytes()
                ),
            ]
            stub = worker_grpc.WorkerStub(self.channel(target))
            return list(stub.Session(iter(requests), timeout=PATIENCE))

        expected = np.concatenate(ragged, axis=1), (terms[0] + terms[1]) / 2
        for route, targets in self.routes.items():
            for rank, (first, *ends) in enumerate(together(targets, run)):
                with self.subTest(route=route, rank=rank):
                    self.assertEqual((first.joined.rank, first.joined.size), (rank, 2))
                    self.assertEqual([end.done.call for end in ends], [1, 2])
                    self.assertEqual(ends[0].done.outcome.lengths, [1, 4])
                    for end, array in zip(ends, expected, strict=True):
                        like = empty_output(end.done.outcome)
                        self.assertEqual(
                            (like.dtype, like.shape), (array.dtype, array.shape)
                        )
                        self.assertEqual(end.data, array.tobytes())

    def test_large_calls_are_pulled_and_pushed(self):
        ragged = [self.random.random((300, n, 7)) for n in (211, 450)]
        terms = [self.random.random(5_000_001, np.float32) for _ in range(2)]

        def run(session, rank):
            return (
                session.call(calls.ALL_GATHER, ragged[rank], axis=-2),
                session.call(calls.ALL_REDUCE, terms[rank]),
                session.close(),
            )

        for route, targets in self.routes.items():
            with self.subTest(route=route):
                sessions = self.join(targets)
                for gathered, total, ending in together(sessions, run):
                    np.testing.assert_array_equal(
                        gathered, np.concatenate(ragged, axis=1)
                    )
                    np.testing.assert_array_equal(total, terms[0] + terms[1])
                    self.assertEqual(ending, (grpc.StatusCode.OK, ""))
                self.assertLess({"planned", "pull", "output"}, sessions[0].seen)

    def test_health(self):
        state = health.HealthCheckResponse
        for targets in self.routes.values():
            stub = health_grpc.HealthStub(self.channel(targets[0]))
            for service in "", "muster.v1.Worker":
                request = health.HealthCheckRequest(service=service)
                self.assertEqual(
                    stub.Check(request, timeout=PATIENCE).status, state.SERVING
                )
        with self.assertRaises(grpc.RpcError) as caught:
            stub.Check(health.HealthCheckRequest(service="nonesuch"), timeout=PATIENCE)
        self.assertEqual(caught.exception.code(), grpc.StatusCode.NOT_FOUND)

        watch = stub.Watch(health.HealthCheckRequest(), timeout=PATIENCE)
        self.assertEqual(next(watch).status, state.SERVING)
        self.daemons[0].terminate()
        self.assertEqual(next(watch).status, state.NOT_SERVING)

    def test_reflection(self):
        messages = _reflection_messages()
        request = messages["Request"]
        ask = self.channel(self.addresses[0]).stream_stream(
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
            request.SerializeToString,
            messages["Response"].FromString,
        )
        questions = (
            request(list_services=b"*"),
            request(file_containing_symbol=b"muster.v1.Worker"),
        )
        listing, source = ask(iter(questions), timeout=PATIENCE)

        names = {
            messages["Service"].FromString(item).name for item in listing.services.items
        }
        self.assertLess({b"muster.v1.Worker", b"grpc.health.v1.Health"}, names)
        files = [
            descriptor_pb2.FileDescriptorProto.FromString(item)
            for item in source.files.items
        ]
        self.assertIn("muster/v1/call.proto", [file.name for file in files])
        methods = [method.name for method in files[0].service[0].method]
        self.assertEqual(methods, ["Session", "GetStatus"])
