"""What a Group takes, what it gives back, and how it fails."""

import asyncio
import collections
import gc
import pickle
import weakref
from datetime import timedelta

import ml_dtypes
import muster
import numpy as np
import pytest
from replicas import Replicas, assert_same, fails

Pair = collections.namedtuple("Pair", "loss count")


def test_numbers_come_out_as_they_went_in(trio):
    @trio.each
    def _(group):
        rank = group.rank
        for x, expected in [
            (rank, 3),
            (rank / 2, 1.5),
            (rank >= 1, 2),
            (1j, 3j),
            ([[rank, 1]], [[3, 3]]),
            ([rank, 0.5], [3, 1.5]),
            (np.float16(rank), np.float16(3)),
        ]:
            assert repr(group.all_reduce(x)) == repr(expected)
        assert group.all_reduce(rank, "mean") == 1.0
        assert group.all_gather([rank] * (rank + 1)) == [0, 1, 1, 2, 2, 2]


def test_nests_keep_their_structure_and_dicts_match_by_key(trio):
    @trio.each
    def _(group):
        items = [
            ("b", [np.ones(2), (np.int8(1), 2)]),
            (7, Pair(0.5, group.rank)),
            ("é", {}),
        ]
        mine = dict(items[:: 1 if group.rank else -1])
        sums = group.all_reduce(mine)
        assert list(sums) == list(mine)
        assert sums[7] == Pair(1.5, 3) and isinstance(sums[7], Pair)
        assert sums["b"][1] == (3, 6) and sums["é"] == {}
        assert_same(sums["b"][0], np.full(2, 3.0))

        x = {"z": np.array([1]), "a": np.array([10])}
        out = {"a": np.array([0]), "z": np.array([0])}
        assert group.all_reduce(x, out=out) is out
        assert (out["a"][0], out["z"][0]) == (30, 3)


def test_arrays_of_odd_forms(trio):
    records = np.array([(1, 2.0), (3, 4.0)], [("tag", "i1"), ("value", "f8")])
    frozen = np.broadcast_to(np.float32(2), (2, 3))

    @trio.each
    def _(group):
        assert_same(group.all_reduce(records["value"]), np.array([6.0, 12.0]))
        assert_same(group.all_reduce(frozen), np.full((2, 3), 6, np.float32))
        assert_same(
            group.all_reduce(np.array([1, 256], ">i4")), np.array([3, 768], np.int32)
        )


def test_a_list_of_arrays_matches_other_forms_of_itself(trio):
    matrix = np.arange(12, dtype=np.float32).reshape(3, 4)
    arrays = [matrix.T[::-1], np.array(True), np.empty((0, 2), np.int8), matrix[1] * 1j]

    @trio.each
    def _(group):
        swapped = [*arrays[:-1], arrays[-1].astype(">c8")]
        mine = [arrays, tuple(arrays), swapped][group.rank]
        sums = group.all_reduce(mine)
        assert type(sums) is type(mine)
        for total, array in zip(sums, arrays, strict=True):
            assert_same(total, np.asarray(array + array + array))
            assert total.flags.writeable
            total.flags.writeable = False
            total.flags.writeable = True


def test_a_list_may_change_while_its_arrays_are_in_a_call(trio):
    @trio.each
    def _(group):
        arrays = [np.full(100_000, group.rank + i) for i in range(3)]
        last = arrays[-1]
        handle = group.all_reduce(arrays, out=arrays, async_op=True)
        arrays.clear()
        handle.result()
        assert_same(last, np.full(100_000, 9))


def test_one_read_only_array_in_a_list_of_outputs_fails_the_call(trio):
    @trio.each
    def _(group):
        arrays = [np.ones(2), np.ones(2)]
        arrays[1].flags.writeable = group.rank != 2
        with fails(muster.Mismatch, [2], "out cannot be written"):
            group.all_reduce(arrays, out=arrays)
        assert_same(arrays[0], np.ones(2))


def test_a_list_takes_the_dtype_that_the_root_scatters(trio):
    whole = np.arange(3).astype(ml_dtypes.bfloat16)

    @trio.each
    def _(group):
        (part,) = group.scatter([whole if group.rank == 0 else np.empty(0)])
        assert_same(part, whole[group.rank :][:1])


class Producer:
    """An array of a library that muster has never heard of."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return type(self)

    def __setitem__(self, place, value):
        self.array[place] = value

    @classmethod
    def from_dlpack(cls, other):
        return cls(np.from_dlpack(other))


def test_any_dlpack_producer_goes_in_and_comes_out(trio):
    @trio.each
    def _(group):
        x = Producer(np.arange(6).reshape(2, 3).T)
        assert_same(group.all_reduce(x).array, 3 * x.array)
        group.all_reduce(x, out=x)
        assert_same(x.array, 3 * np.arange(6).reshape(2, 3).T)


def test_rooted_calls_sends_and_sparse_sums(trio):
    @trio.each
    def _(group):
        rank = group.rank
        assert group.reduce(rank, root=1) == (3 if rank == 1 else None)
        assert group.gather([rank], 2, return_sizes=True) == (
            ([0, 1, 2], [1, 1, 1]) if rank == 2 else (None, [])
        )
        assert (
            group.scatter(np.arange(4) if rank == 0 else None).tolist()
            == [[0, 1], [2], [3]][rank]
        )

        sent = group.send(
            {"x": np.full(rank, rank)}, (rank + 1) % 3, tag=5, async_op=True
        )
        received, source = group.recv(
            tag=5, like={"x": np.empty(0)}, return_source=True
        )
        assert source == (rank + 2) % 3 and sent.result() is None
        assert_same(received["x"], np.full(source, source))

        indices = [[1, 1, 5], [5], []][rank]
        rows = group.all_reduce(
            muster.IndexedSlices([[1.0]] * len(indices), indices, (6, 1))
        )
        assert np.bincount(rows.indices, rows.values[:, 0]).tolist() == [
            0,
            2,
            0,
            0,
            0,
            2,
        ]


GOOD = np.ones(3, np.float32)
CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"x": "text"}, "a str is no tensor"),
        ({"x": None}, "a NoneType is no tensor"),
        ({"x": [GOOD, object()]}, "is no tensor"),
        ({"x": np.array(["a"])}, "no dtype"),
        ({"x": np.ones(3, np.longdouble)}, "no dtype"),
        ({"x": np.ma.masked_less(GOOD, 0)}, "mask"),
        ({"x": 1 << 70}, "64 bits"),
        ({"x": CYCLE}, "recursion"),
        ({"x": GOOD[:2]}, "Shape mismatch"),
        ({"op": "summ"}, "summ"),
        ({"op": max}, "op must be a string"),
        ({"axis": 0.5}, "axis must be an integer"),
        ({"hint": "fast"}, "fast"),
        ({"name": 3}, "name must be a string"),
        ({"name": "\udc80"}, "name must be a string"),
        ({"timeout": "soon"}, "timeout must be"),
        ({"timeout": -1}, "not positive"),
        ({"out": np.broadcast_to(GOOD, 3)}, "out cannot be written"),
        ({"out": [0.0, 0.0, 0.0]}, "out cannot be written"),
        ({"out": np.ones(3, ">f4")}, "out cannot be written"),
        ({"out": "here"}, "a str is no tensor"),
        ({"out": np.ones(4, np.float32)}, "Output mismatch"),
        ({"x": {"a": GOOD}, "out": {"b": GOOD.copy()}}, "another structure"),
    ],
)
@pytest.mark.parametrize("async_op", [False, True])
def test_one_replicas_bad_argument_reaches_all(trio, arguments, text, async_op):
    @trio.each
    def _(group):
        mine = {"x": GOOD} | (arguments if group.rank == 2 else {})
        handle = group.all_reduce(**mine, async_op=True) if async_op else None
        with fails(muster.Mismatch, [2], text):
            handle.result() if async_op else group.all_reduce(**mine)
        assert group.all_reduce(1) == 3


def test_other_calls_refuse_in_their_turn_too(trio):
    @trio.each
    def _(group):
        bad = group.rank == 1
        for call, text in [
            (lambda: group.barrier(name=1 if bad else None), "name must be"),
            (lambda: group.commit(GOOD if bad else True), "ok must be"),
            (lambda: group.gather(GOOD, GOOD if bad else 0), "root must be a rank"),
            (
                lambda: group.all_to_all(GOOD, splits=3 if bad else None),
                "splits must be",
            ),
            (
                lambda: group.refuse("no data") if bad else group.all_gather(GOOD),
                "no data",
            ),
        ]:
            with fails(muster.Mismatch, [1], text):
                call()
        if group.rank < 2:
            with fails(muster.Mismatch, [1], "is no tensor"):
                group.send("text", 0) if bad else group.recv(1)


def test_an_error_survives_pickling():
    error = pickle.loads(pickle.dumps(muster.PeerLost("gone", "UNAVAILABLE", [2])))
    assert (type(error), str(error), error.code, error.ranks) == (
        muster.PeerLost,
        "gone",
        "UNAVAILABLE",
        [2],
    )


def test_handles(trio):
    first, *others = trio.groups
    x = np.ones(100_000)
    handle = first.all_reduce(x, async_op=True)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert not handle.done() and alive() is not None
    with pytest.raises(TimeoutError):
        handle.result(0.01)
    for group in others:
        group.all_reduce(np.ones(100_000), async_op=True)  # Dropped, and still made.
    assert_same(handle.result(), np.full(100_000, 3.0))
    assert handle.done() and handle.result() is handle.result()
    handle.cancel()  # Too late to matter.
    assert trio.each(lambda group: group.all_reduce(1)) == [3] * 3
    assert alive() is None


def test_handles_can_be_awaited_in_any_order(trio):
    async def replica(group):
        keys = range(50)[:: 1 if group.rank else -1]
        sums = await asyncio.gather(
            *(group.all_reduce(k, key=k, async_op=True) for k in keys)
        )
        assert sums == [3 * key for key in keys]

    async def all_on_one_thread():
        await asyncio.gather(*map(replica, trio.groups))

    asyncio.run(all_on_one_thread())


def test_failures_have_their_classes_and_a_reform_mends_them():
    async def give_up(handle):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(handle, 0.01)

    with Replicas([1, 1]) as pair:
        first, second = pair.groups
        with fails(muster.Timeout, [1], "has not made the call"):
            first.barrier(timeout=timedelta(milliseconds=50))
        assert first.commit() is False
        pair.each(muster.Group.reform)

        handle = second.barrier(async_op=True)
        asyncio.run(give_up(handle))
        with fails(muster.Aborted, [1], "cancelled"):
            handle.result()
        assert (
            pair.each(lambda group: (group.reform(), group.commit(), group.committed))
            == [(0, True, 1)] * 2
        )

        second.close()
        with fails(muster.PeerLost, [1], "left"):
            first.all_reduce(1)
        assert (first.reform(min_size=1), first.size, first.epoch) == (1, 1, 4)


def test_subgroups(trio):
    @trio.each
    def _(group):
        if group.rank != 1:
            with group.subgroup([2, 0], "ends") as ends:
                assert ends.all_gather([group.rank]) == [0, 2]
        with group.assemble(9, 3) as all_three:
            assert all_three.all_reduce(1) == 3


def test_an_empty_array_is_used_in_place_and_outlasts_its_group():
    with muster.connect() as group:
        array = group.empty((1000, 100), np.int32)
        assert_same(array, np.zeros((1000, 100), np.int32))
        array += 7
        assert group.all_reduce(array, out=array) is array
    del group
    gc.collect()
    assert array.sum() == 700_000


def test_a_root_of_none_is_refused(trio):
    @trio.each
    def _(group):
        with fails(muster.Mismatch, [1], "root"):
            group.reduce(1.0, None if group.rank == 1 else 0)


def test_large_integers_are_never_rounded(trio):
    @trio.each
    def _(group):
        assert group.broadcast([2**63 + 1, 1]) == [2**63 + 1, 1]
        with pytest.raises(muster.Mismatch):
            group.broadcast([2**63 + 1, -1])
