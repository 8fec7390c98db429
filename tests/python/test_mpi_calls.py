"""split, scan, sendrecv, stacking gathers, and the calls of objects."""

import threading
import tracemalloc

import ml_dtypes
import muster
import numpy as np
import pytest
import torch
from replicas import assert_same, fails

ACCUMULATE = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def test_a_split_goes_by_color_and_then_by_key(trio):
    @trio.each
    def _(group):
        with group.split(0, key=-group.rank) as backwards:
            assert backwards.rank == 2 - group.rank
            assert backwards.members == group.members[::-1]
            assert backwards.all_gather([group.rank]) == [2, 1, 0]
            with fails(muster.Mismatch, [0], "Shape mismatch"):
                backwards.all_reduce(np.ones(1 + (group.rank == 2)))
            with backwards.split(backwards.rank % 2) as part:
                assert part.all_gather([group.rank]) == [[2, 0], [1]][group.rank % 2]
        assert (group.split(None if group.rank else 5) is None) == (group.rank > 0)
        with fails(muster.Mismatch, [1], "color must be an integer"):
            group.split("red" if group.rank == 1 else 0)


@pytest.mark.parametrize("length", [3, 300_000])
@pytest.mark.parametrize("op", ACCUMULATE)
def test_a_scan_is_numpys_accumulate(trio, op, length):
    inputs = np.random.default_rng(0).integers(-9, 9, (3, length), np.int32)
    expected = ACCUMULATE[op].accumulate(inputs, dtype=np.int32)
    identity = {"prod": 1, "min": 2**31 - 1, "max": -(2**31), "and": -1}.get(op, 0)
    shifted = [np.full(length, identity, np.int32), *expected]

    @trio.each
    def _(group):
        x = inputs[group.rank].copy()
        assert_same(group.scan(x, op), expected[group.rank])
        assert_same(group.scan(x, op, True, out=x), shifted[group.rank])


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float32", "float64"])
def test_the_identities_of_floats(trio, dtype):
    identities = {"sum": 0, "mean": np.nan, "prod": 1, "min": np.inf, "max": -np.inf}
    for op, identity in identities.items():
        results = trio.each(lambda g, op=op: g.scan(np.full(2, 3, dtype), op, True))
        assert_same(results[0], np.full(2, identity, dtype))
        assert_same(results[1], np.full(2, 3, dtype))


def test_a_scan_of_numbers_and_nests(trio):
    @trio.each
    def _(group):
        rank = group.rank
        assert group.scan(10 + rank, exclusive=True) == [0, 10, 21][rank]
        assert group.scan({"a": [1, 0.5, 2][rank]}, "mean") == {
            "a": [1, 0.75, 3.5 / 3][rank]
        }
        with pytest.raises(muster.Mismatch, match="may not fit"):
            group.scan([2**40, 2**40, 0][rank], "prod")
        with fails(muster.Mismatch, [2], "rank 2 .*: exclusive"):
            group.scan(1, exclusive=rank == 2)


def test_sendrecv_goes_round_a_ring(trio):
    @trio.each
    def _(group):
        after, before = (group.rank + 1) % 3, (group.rank - 1) % 3
        assert group.sendrecv({"r": group.rank}, after, before) == {"r": before}
        got = group.sendrecv(torch.full([2], group.rank), after)
        assert torch.equal(got, torch.full([2], before))
        x = np.full(500_000, group.rank)
        assert group.sendrecv(x, after, before, out=x) is x and (x == before).all()
        own = group.sendrecv(x, group.rank, group.rank)
        assert_same(own, x)
        assert not np.shares_memory(own, x)


def test_sendrecv_checks_its_peers_first_and_may_overwrite_its_input(trio):
    @trio.each
    def _(group):
        after, before = (group.rank + 1) % 3, (group.rank - 1) % 3
        for to, source in ("gone", before), (after, "gone"), (3, before):
            with pytest.raises(muster.Mismatch, match=r"gone|no rank 3"):
                group.sendrecv(1, to, source)
        own = np.full(3, group.rank)
        group.sendrecv([own[:]], after, before, out=[own[:]])
        assert own.tolist() == [before] * 3


def test_a_gather_stacks_along_a_new_axis(trio):
    inputs = np.arange(3 * 200 * 500.0).reshape(3, 200, 500)

    @trio.each
    def _(group):
        rank = group.rank
        for axis in (0, 1, 2, -1, -3):
            stacked = group.all_gather(inputs[rank], axis, stack=True)
            assert_same(stacked, np.stack(inputs, axis))
        assert group.all_gather([0, 1, 2.5][rank], stack=True) == [0, 1, 2.5]
        assert group.all_gather([rank, 7], stack=True) == [[0, 7], [1, 7], [2, 7]]
        assert_same(
            group.all_gather(np.int8(rank), stack=True), np.arange(3, dtype="i1")
        )
        losses = group.gather({"loss": torch.tensor(rank)}, 1, stack=True)
        assert losses["loss"].tolist() == [0, 1, 2] if rank == 1 else losses is None
        with fails(muster.Mismatch, [1], r"dimension 0 must be equal"):
            group.all_gather(np.ones(2 + rank % 2), stack=True)


def object_of(rank):
    big = np.arange(5000.0 * (rank + 1))
    frozen = np.asfortranarray(np.ones((70, 70), "i2") * rank)
    frozen.flags.writeable = False
    return {"set": {rank}, "arrays": [big, big[100:], big[::2], frozen][: 2 + rank]}


def assert_is_object_of(obj, rank):
    expected = object_of(rank)
    assert obj["set"] == expected["set"]
    for actual, wanted in zip(obj["arrays"], expected["arrays"], strict=True):
        assert_same(actual, wanted)
        assert actual.flags.aligned and actual.flags.writeable == wanted.flags.writeable


def test_objects_arrive(trio):
    @trio.each
    def _(group):
        rank = group.rank
        assert_is_object_of(group.broadcast_object(object_of(rank), root=2), 2)
        assert group.broadcast_object(None) is None
        for number, obj in enumerate(group.all_gather_object(object_of(rank))):
            assert_is_object_of(obj, number)
        assert group.gather_object(str(rank), 1) == (list("012") if rank == 1 else None)
        objects = map(object_of, range(3)) if rank == 1 else None
        assert_is_object_of(group.scatter_object(objects, root=1), rank)


def test_arrays_in_objects_are_not_copied_by_pickle(trio):
    obj = [np.ones(1 << 20)]
    tracemalloc.start()
    trio.each(lambda g: (g.broadcast_object(obj), g.all_gather_object(obj)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < obj[0].nbytes / 8


def test_a_failure_to_pickle_reaches_all(trio):
    @trio.each
    def _(group):
        obj = threading.Lock() if group.rank == 1 else 0
        for call in (
            lambda: group.broadcast_object(obj, 1),
            lambda: group.all_gather_object(obj),
            lambda: group.gather_object(obj),
            lambda: group.scatter_object([0, 0, obj], 1),
        ):
            with fails(muster.Mismatch, [1], "cannot pickle the object: TypeError"):
                call()
        with fails(muster.Mismatch, [0], "2 objects for a group of 3"):
            group.scatter_object([1, 2])
        assert group.all_gather_object(group.rank) == [0, 1, 2]


def test_the_bytes_of_another_call_are_never_unpickled(trio):
    @trio.each
    def _(group):
        with fails(muster.Mismatch, [0], "Name mismatch"):
            if group.rank == 0:
                group.broadcast((np.frombuffer(b"N.", "u1"),))
            else:
                group.broadcast_object()
