"""A client that breaks the rules gets a clear error, and harms only its own group."""

import contextlib
import random
import struct

import grpc
import local_channel as local
import numpy as np
from daemons import DaemonTest
from stubs import calls

from client import PATIENCE, describe

INVALID = grpc.StatusCode.INVALID_ARGUMENT
EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED
UNAVAILABLE = grpc.StatusCode.UNAVAILABLE

SMALL = np.arange(4, dtype=np.int32)
SMALL_SUM = describe(calls.ALL_REDUCE, SMALL)
LARGE_SUM = describe(calls.ALL_REDUCE, np.empty(1 << 20, np.int32))
BARRIER = {"collective": calls.BARRIER}


def reduction(dtype=calls.INT32, shape=(4,), **fields):
    inputs = [{"dtype": dtype, "shape": shape}]
    return {"collective": calls.ALL_REDUCE, "inputs": inputs, **fields}


def garbage(size):
    return random.Random(size).randbytes(size)


def next_reply(session, kind):
    while not (reply := session.receive()).HasField(kind):
        pass
    return getattr(reply, kind)


class BadClientTest(DaemonTest):
    """Rank 0 behaves, and rank 1 does not."""

    def assert_error(self, error, code, text, ranks=(1,)):
        self.assertIn(text, error.message)
        self.assertEqual(
            (error.code, tuple(error.ranks)), (code.value[0], ranks), error
        )

    def assert_ends(self, session, code, text):
        actual, details = session.ending()
        self.assertIn(text, details)
        self.assertEqual(actual, code, details)

    def assert_peer_is_told(self, good):
        good.send(call={"id": 99, "call": BARRIER})
        while (done := next_reply(good, "done")).call != 99:
            pass
        self.assert_error(done.error, UNAVAILABLE, "rank 1")
        good.close()
        self.assert_next_job_works()


class OverGrpc(BadClientTest):
    def test_a_bad_call_fails_on_both_and_the_group_goes_on(self):
        good, bad = sessions = self.join()
        for call, data, code, text in [
            ({}, b"", INVALID, "collective is missing"),
            ({"call": {"collective": 77}}, b"", INVALID, "unknown"),
            ({"call": {"collective": 256 + calls.BARRIER}}, b"", INVALID, "unknown"),
            ({"call": reduction(collective=calls.BARRIER)}, b"", INVALID, "no tensors"),
            ({"call": reduction(dtype=0)}, b"", INVALID, "dtype"),
            ({"call": reduction(dtype=256 + calls.INT32)}, b"", INVALID, "dtype"),
            ({"call": reduction(op=-1)}, b"", INVALID, "unknown reduction"),
            ({"call": reduction(hint=9)}, b"", INVALID, "unknown hint"),
            ({"call": reduction(shape=[-4])}, b"", INVALID, "negative"),
            ({"call": reduction(shape=[1 << 62, 4])}, b"", EXHAUSTED, "limit"),
            ({"call": reduction(shape=[1] * 100_000)}, b"", EXHAUSTED, "limit"),
            ({"call": reduction(name="n" * 100_000)}, b"", EXHAUSTED, "limit"),
            (
                {"call": reduction(collective=calls.ALL_GATHER, axis=-(1 << 31))},
                b"",
                INVALID,
                "axis",
            ),
            ({"call": reduction(outputs=[{"dtype": 99}])}, b"", INVALID, "dtype"),
            (
                {
                    "call": reduction(
                        refusal={"code": 99, "message": "why", "ranks": [7]}
                    )
                },
                b"",
                INVALID,
                "why",
            ),
            ({"call": SMALL_SUM}, bytes(15), INVALID, "15"),
            ({"call": SMALL_SUM}, bytes(17), INVALID, "17"),
            (
                {"call": SMALL_SUM, "timeout_seconds": float("nan")},
                b"",
                INVALID,
                "timeout",
            ),
            ({"call": SMALL_SUM, "input_place": {"buffer": 5}}, b"", INVALID, "place"),
        ]:
            with self.subTest(call=str(call)[:200], text=text):
                good.send(call={"call": SMALL_SUM}, data=SMALL.tobytes())
                bad.send(call=call, data=data)
                errors = [next_reply(session, "done").error for session in sessions]
                self.assertEqual(errors[0], errors[1])
                self.assert_error(errors[0], code, text)
        # An id that is not in use may be that of a call that has just ended.
        bad.send(cancel={"call": 12345})
        bad.send(unshare={"buffer": 12345})
        self.assert_sum_works(sessions)

    def test_a_bad_subgroup_is_refused(self):
        _, bad = sessions = self.join()
        for fields, code in [
            ({}, INVALID),
            ({"ranks": [0]}, INVALID),
            ({"ranks": [1, 1]}, INVALID),
            ({"ranks": [1, 2]}, INVALID),
            ({"ranks": [1], "name": "n" * 100_000}, EXHAUSTED),
            ({"ranks": [1], "group": 77}, UNAVAILABLE),
            ({"group_key": 1, "group_size": -1}, INVALID),
        ]:
            bad.send(open_group=fields)
            self.assertEqual(next_reply(bad, "done").error.code, code.value[0], fields)
        bad.send(close_group={"group": 77})
        bad.send(close_group={"group": 0})
        self.assert_sum_works(sessions)

    def test_a_call_before_the_members_have_met_breaks_the_subgroup(self):
        good, bad = sessions = self.join()
        bad.send(open_group={"id": 1, "ranks": [0, 1]})
        key = next_reply(bad, "group_opened").group
        bad.send(call={"id": 2, "call": BARRIER, "group": key, "key": 7})
        errors = [next_reply(bad, "done").error for _ in range(2)]
        good.send(open_group={"ranks": [0, 1]})
        for error in [*errors, next_reply(good, "done").error]:
            self.assert_error(error, grpc.StatusCode.CANCELLED, "before all members")
        self.assert_sum_works(sessions)

    def test_a_request_out_of_order_ends_the_session(self):
        waiting = {"call": {"id": 1, "key": 5, "call": BARRIER}}
        for requests, code, text in [
            ([{}], INVALID, "empty"),
            ([{"attach": {}}], INVALID, "Attach"),
            ([{"input": {}, "data": b"unasked"}], INVALID, "Pull"),
            ([{"taken": {}}], INVALID, "Taken"),
            ([waiting, waiting], INVALID, "id 1"),
            ([{"reform": {"min_size": -1}}], INVALID, "negative"),
            ([{"call": {"call": BARRIER}, "data": bytes(17 << 20)}], EXHAUSTED, ""),
        ]:
            with self.subTest(text=text):
                good, bad = self.join()
                for request in requests:
                    bad.send(**request)
                self.assert_ends(bad, code, text)
                self.assert_peer_is_told(good)

    def test_a_wrong_answer_to_a_pull_ends_the_session(self):
        for excess in -1, 1, None:
            with self.subTest(excess=excess):
                good, bad = self.join()
                good.send(call={"call": LARGE_SUM}, data=bytes(4 << 20))
                bad.send(call={"call": LARGE_SUM})
                size = sum(r.run * r.count for r in next_reply(bad, "pull").regions)
                if excess is None:
                    bad.close()
                else:
                    bad.send(input={}, data=bytes(size + excess))
                self.assert_ends(bad, INVALID, "Pull")
                self.assert_peer_is_told(good)

    def test_a_stranger_does_not_disturb_a_running_group(self):
        sessions = self.join()
        for request, code, text in [
            ({"call": {"call": BARRIER}}, INVALID, "Attach"),
            ({"abort": {"reason": "none"}}, INVALID, "Attach"),
            ({"attach": {"device": "cpu:9"}}, INVALID, "9"),
            ({"attach": {"timeout_seconds": -1}}, INVALID, "timeout"),
            ({"attach": {}}, grpc.StatusCode.ALREADY_EXISTS, "worker:1"),
        ]:
            with self.subTest(request=request):
                stranger = self.session(self.addresses[1])
                stranger.send(**request)
                self.assert_ends(stranger, code, text)
        for method, text in [
            ("Worker/Session", "malformed"),
            ("Peer/Link", "Hello"),
            ("Resolver/Register", "Hello"),
        ]:
            stream = self.channel(self.addresses[0]).stream_stream(
                f"/muster.v1.{method}"
            )
            with self.assertRaisesRegex(grpc.RpcError, text):
                list(stream(iter([b"\xff" * 64]), timeout=PATIENCE))
        self.assert_sum_works(sessions)


class OverSharedMemory(BadClientTest):
    def join_locally(self):
        self.await_free_devices()
        bad = self.enterContext(contextlib.closing(local.LocalChannel(self.sockets[1])))
        bad.send(attach={})
        good = self.session(self.addresses[0])
        good.attach()
        self.assertEqual(bad.receive("joined").rank, 1)
        return good, bad

    def assert_hung_up(self, connection):
        with contextlib.suppress(ConnectionResetError):
            while connection.recv(4096):
                pass

    def test_a_bad_opening_is_hung_up_on(self):
        sessions = self.join()
        for raw in b"\x01", b"\xff" + garbage(4000), b"P" + garbage(4000):
            with (
                self.subTest(raw=raw[:4]),
                local.connect(self.sockets[1]) as connection,
            ):
                connection.sendall(raw)
                self.assert_hung_up(connection)
        for kind, incarnation, file in [
            (local.OPEN, 0, None),
            (local.OPEN, 0, local.memfd(local.CHANNEL_BYTES, sealed=False)),
            (local.OPEN, 0, local.memfd(4096)),
            (local.OPEN, 1, local.memfd(local.CHANNEL_BYTES)),
            (local.SHARE, 0, local.memfd(local.CHANNEL_BYTES)),
        ]:
            with (
                local.connect(self.sockets[1]) as connection,
                file or contextlib.nullcontext(),
            ):
                local.send_note(connection, kind, incarnation, file)
                self.assert_hung_up(connection)
        self.assert_sum_works(sessions)

    def test_garbage_in_the_channel_ends_the_session(self):
        for name, spoil in {
            "a wild position": lambda c: c.poke(
                local.REQUESTS + local.WRITTEN, 1 << 60
            ),
            "a position that goes back": lambda c: c.poke(
                local.REQUESTS + local.WRITTEN, 1
            ),
            "wild sizes": lambda c: c.write(struct.pack("<II", 1 << 31, 1 << 31)),
            "no message": lambda c: c.write(struct.pack("<II", 64, 0) + b"\xff" * 64),
            "random bytes": lambda c: c.write(garbage(5000)),
            "an unknown note": lambda c: local.send_note(c.socket, 77),
        }.items():
            with self.subTest(name):
                good, bad = self.join_locally()
                spoil(bad)
                self.assert_error(
                    bad.receive("dismissed").error, INVALID, "malformed", ()
                )
                self.assert_hung_up(bad.socket)
                self.assert_peer_is_told(good)

    def test_a_client_that_spoils_its_replies_times_out(self):
        good, bad = self.join_locally()
        bad.poke(local.REPLIES + local.READ, 1 << 60)
        bad.send(call={"call": LARGE_SUM})
        good.send(call={"call": LARGE_SUM, "timeout_seconds": 0.5}, data=bytes(4 << 20))
        self.assert_error(
            next_reply(good, "done").error, grpc.StatusCode.DEADLINE_EXCEEDED, "rank 1"
        )
        bad.close()
        good.close()
        self.assert_next_job_works()

    def test_only_places_within_sealed_buffers_are_used(self):
        good, bad = self.join_locally()
        for buffer, sealed in (1, True), (2, False):
            with local.memfd(4096, sealed) as file:
                local.send_note(bad.socket, local.SHARE, buffer, file)
            self.assertEqual(
                "sealed" in bad.receive("shared").error.message, not sealed
            )

        descriptor = reduction(outputs=SMALL_SUM.inputs)
        last = 4096 - SMALL.nbytes
        for field in "input_place", "output_place":
            for buffer, offset in (
                (2, 0),
                (3, 0),
                (1, -1),
                (1, last + 1),
                (1, (1 << 63) - 1),
            ):
                with self.subTest(field=field, buffer=buffer, offset=offset):
                    good.send(call={"call": SMALL_SUM}, data=SMALL.tobytes())
                    bad.send(
                        call={
                            "call": descriptor,
                            field: {"buffer": buffer, "offset": offset},
                        }
                    )
                    for done in bad.receive("done"), next_reply(good, "done"):
                        self.assert_error(done.error, INVALID, "place")

        good.send(call={"call": SMALL_SUM}, data=SMALL.tobytes())
        bad.send(
            call={"call": descriptor, "input_place": {"buffer": 1, "offset": last}}
        )
        self.assertEqual(good.receive().data, SMALL.tobytes())
