"""Seeded random calls against NumPy."""

import functools

import ml_dtypes
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from replicas import assert_same

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
REALS = ["float16", ml_dtypes.bfloat16, "float32", "float64"]
dtypes = st.sampled_from(["bool", *INTEGERS, *REALS, "complex64", "complex128"]).map(
    np.dtype
)
seeds = st.integers(0, 2**32)
UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def shapes(min_dims):
    """Some are too large to go inline."""
    small = array_shapes(min_dims=min_dims, max_dims=4, min_side=0, max_side=4)
    return small | small.map(lambda shape: (*shape, 9001))


def values(rng, shape, dtype):
    """Floats are such that no order of a reduction rounds."""
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    numbers = rng.integers(-5, 6, shape) * (1 + 2j if dtype.kind == "c" else 1)
    return np.asarray(numbers > 0 if dtype.kind == "b" else numbers).astype(dtype)


def laid_out(rng, array):
    """The same values with gaps, and with axes swapped and reversed."""
    if array.ndim == 0 or rng.random() < 0.3:
        return array.copy()
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, -1, 2, -2], array.ndim)
    room = np.zeros(np.take(array.shape, order) * abs(steps), array.dtype)
    view = room[tuple(slice(None, None, step) for step in steps)].transpose(
        np.argsort(order)
    )
    view[...] = array
    return view


def check(trio, seed, inputs, expected, call):
    """With each replica's own layouts, and with or without `out`."""

    @trio.each
    def _(group):
        rng = np.random.default_rng([seed, group.rank])
        x, wanted = laid_out(rng, inputs[group.rank]), expected[group.rank]
        out = laid_out(rng, np.zeros_like(wanted)) if rng.random() < 0.5 else None
        asynchronous = rng.random() < 0.5
        result = call(group, x, out=out, async_op=asynchronous)
        result = result.result() if asynchronous else result
        assert out is None or result is out
        assert_same(result, wanted)
        assert_same(x, inputs[group.rank])


def terms(rng, shape, dtype, op):
    """A mean of integers is taken in float64, and must not round there either."""
    parts = [values(rng, shape, dtype) for _ in range(3)]
    if op == "mean" and dtype.kind in "iu" and dtype.itemsize == 8:
        return [np.asarray(part >> dtype.type(14)) for part in parts]
    return parts


def reduced(parts, op):
    if op == "mean":
        wide = np.float64 if parts[0].dtype.kind in "biu" else parts[0].dtype
        total = functools.reduce(
            np.add, [part.astype(np.promote_types(wide, np.float32)) for part in parts]
        )
        if total.dtype.kind == "c":
            return np.asarray(total.real / 3 + 1j * (total.imag / 3)).astype(wide)
        return np.asarray(total / 3).astype(wide)
    with np.errstate(over="ignore"):
        return np.asarray(functools.reduce(UFUNCS[op], parts))


def ops_for(dtype):
    if dtype.kind in "biu":
        return st.sampled_from(["mean", *UFUNCS])
    return st.sampled_from(
        ["mean", "sum", "prod"] + ([] if dtype.kind == "c" else ["min", "max"])
    )


def resized(shape, axis, length):
    shape = list(shape)
    shape[axis] = length
    return shape


def cut(rng, array, axis):
    ends = np.sort(rng.integers(0, array.shape[axis] + 1, 2))
    parts = np.split(array, ends, axis)
    return parts, [part.shape[axis] for part in parts]


def axes_of(shape):
    return st.integers(-len(shape), len(shape) - 1)


@given(dtypes, shapes(0), seeds, st.data())
def test_all_reduce(trio, dtype, shape, seed, data):
    rng, op = np.random.default_rng(seed), data.draw(ops_for(dtype))
    parts = terms(rng, shape, dtype, op)
    check(
        trio,
        seed,
        parts,
        [reduced(parts, op)] * 3,
        lambda g, x, **more: g.all_reduce(x, op, **more),
    )


@given(dtypes, shapes(1), seeds, st.booleans(), st.data())
def test_ragged_all_gather(trio, dtype, shape, seed, padded, data):
    rng, axis = np.random.default_rng(seed), data.draw(axes_of(shape))
    parts = [
        values(rng, resized(shape, axis, rng.integers(shape[axis] + 1)), dtype)
        for _ in range(3)
    ]
    check(
        trio,
        seed,
        parts,
        [np.concatenate(parts, axis)] * 3,
        lambda g, x, **more: g.all_gather(x, axis, padded=padded, **more),
    )


@given(dtypes, shapes(0), seeds, st.integers(0, 2))
def test_broadcast(trio, dtype, shape, seed, root):
    rng = np.random.default_rng(seed)
    parts = [values(rng, shape, dtype) for _ in range(3)]
    check(
        trio,
        seed,
        parts,
        [parts[root]] * 3,
        lambda g, x, **more: g.broadcast(x, root, **more),
    )


@given(dtypes, shapes(1), seeds, st.data())
def test_reduce_scatter_and_scatter(trio, dtype, shape, seed, data):
    rng, axis, op = (
        np.random.default_rng(seed),
        data.draw(axes_of(shape)),
        data.draw(ops_for(dtype)),
    )
    parts = terms(rng, shape, dtype, op)
    shares, splits = cut(rng, reduced(parts, op), axis)
    check(
        trio,
        seed,
        parts,
        shares,
        lambda g, x, **more: g.reduce_scatter(x, op, axis, splits, **more),
    )
    check(
        trio,
        seed,
        parts,
        np.array_split(parts[1], 3, axis),
        lambda g, x, **more: g.scatter(x, 1, axis, **more),
    )


@given(dtypes, shapes(1), seeds, st.data())
def test_all_to_all(trio, dtype, shape, seed, data):
    rng, axis = np.random.default_rng(seed), data.draw(axes_of(shape))
    parts = [values(rng, shape, dtype) for _ in range(3)]
    cuts = [cut(rng, part, axis) for part in parts]
    expected = [
        np.concatenate([sent[rank] for sent, _ in cuts], axis) for rank in range(3)
    ]
    check(
        trio,
        seed,
        parts,
        expected,
        lambda g, x, **more: g.all_to_all(x, axis, cuts[g.rank][1], **more),
    )
