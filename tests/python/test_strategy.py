"""Strategies, variables and input."""

import collections
import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import muster
import numpy as np
import pytest
from replicas import MUSTER, assert_same, fails, output_of, script


@pytest.fixture
def mirrored():
    with muster.Strategy("mirrored", ["cpu:0", "cpu:1", "cpu:2"]) as strategy:
        yield strategy


def test_run_gives_each_replica_its_own(mirrored):
    def step(replica, pair, scale):
        assert muster.current_replica() is replica
        assert mirrored.canonical_device() == replica.device
        return replica.group.all_reduce(pair["own"] * scale) + replica.rank

    own = mirrored.distribute(lambda rank: rank + 1)
    results = mirrored.run(step, {"own": own}, scale=10)
    assert results == muster.PerReplica([60, 61, 62])
    assert mirrored.reduce(results, "mean") == 61
    assert mirrored.gather(
        mirrored.distribute(lambda rank: np.arange(rank))
    ).tolist() == [0, 0, 1]
    assert muster.current_replica() is None and mirrored.cluster_resolver.is_chief


def test_a_replicas_exception_is_raised_as_itself(mirrored):
    def step(replica):
        if replica.rank == 1:
            raise KeyError("label")
        replica.group.barrier()

    with pytest.raises(KeyError, match="label"):
        mirrored.run(step)
    with fails(muster.Mismatch, [2], "Shape mismatch"):
        mirrored.run(
            lambda replica: replica.group.all_reduce(np.ones(replica.rank // 2))
        )
    escaped = mirrored.run(lambda replica: replica.group)
    with pytest.raises(muster.Error, match="only as long as its run"):
        escaped[0].barrier()


def test_merge_call(mirrored):
    def merge(ranks):
        assert muster.current_replica() is None
        return mirrored.reduce(ranks), mirrored.run(lambda replica: -replica.rank)

    assert mirrored.run(lambda replica: replica.merge_call(merge, replica.rank)) == (
        (3, 0),
        (3, -1),
        (3, -2),
    )
    with pytest.raises(ZeroDivisionError):
        mirrored.run(lambda replica: replica.merge_call(lambda: 1 / 0))


def test_variables_take_numbers_and_never_change_what_was_read(mirrored):
    total = muster.Variable(mirrored, np.float32(1), "total", aggregation="sum")
    weights = muster.Variable(mirrored, np.zeros(2))
    before = weights.read()
    mirrored.run(lambda replica: total.assign_add(replica.rank))
    weights.assign([1.0, 2.0])
    assert repr(total.read()) == repr(np.float32(4))
    assert before.tolist() == [0, 0] and not before.flags.writeable
    with fails(muster.Mismatch, [0, 1, 2], "none of none, sum"):
        muster.Variable(mirrored, 0.0, aggregation="avg")


def test_shards_cover_each_batch_once(mirrored):
    batches = [{"y": np.arange(n), "x": np.arange(2 * n).reshape(n, 2)} for n in (7, 2)]
    steps = list(mirrored.shard(batches))
    assert [[len(own["y"]) for own in step] for step in steps] == [[3, 2, 2], [1, 1, 0]]
    for step, batch in zip(steps, batches, strict=True):
        assert_same(mirrored.gather(step)["x"], batch["x"])

    def broken():
        yield np.ones(3)
        raise OSError("the disk")

    with pytest.raises(OSError, match="the disk"):
        list(mirrored.shard(broken()))


def test_processes_with_unequal_input_take_equal_steps_and_share_errors():
    program = """
        strategy = muster.Strategy("multi_worker_mirrored")
        own = strategy.input_context.pipeline_id
        steps = strategy.deal((np.ones((2, 3)), np.ones(2)) for _ in range(2 * own))
        print(own, [len(x) for ((x, y),) in steps])
        try:
            strategy.run(lambda replica: 1 / own)
        except Exception as error:
            print(own, type(error).__name__, error)
    """
    output = output_of(MUSTER, "run", "--workers", "2", "--", *script(program))
    assert sorted(line[4:] for line in output.splitlines()) == [
        "0 ZeroDivisionError division by zero",
        "0 [0, 0]",
        "1 Error Rank 0 failed: it raised ZeroDivisionError: division by zero",
        "1 [2, 2]",
    ]


def test_a_number_updates_a_bfloat16_variable():
    with muster.Strategy() as strategy:
        variable = muster.Variable(strategy, np.array(1, ml_dtypes.bfloat16))
        variable.assign_add(0.3)
        assert variable.read() == ml_dtypes.bfloat16(1) + ml_dtypes.bfloat16(0.3)


ARRANGEMENTS = {
    "default": [],
    "one_device": ["cpu:0"],
    "mirrored": ["cpu:0", "cpu:1"],
    "central_storage": ["cpu:0", "cpu:1"],
    "multi_worker_mirrored": ["cpu:0", "cpu:1"],
    "remote_worker": [],
}
Step = collections.namedtuple("Step", "loss count")


@pytest.fixture(scope="module", params=ARRANGEMENTS)
def strategy(request):
    with contextlib.ExitStack() as stack:
        address = None
        if request.param.endswith(("worker", "worker_mirrored")):
            cluster = stack.enter_context(muster.LocalCluster([2]))
            address = cluster.options_for(0)["address"]
            stack.enter_context(pytest.MonkeyPatch.context()).setenv(
                "MUSTER_TOKEN", cluster.options_for(0)["token"]
            )
        devices = ARRANGEMENTS[request.param]
        yield stack.enter_context(muster.Strategy(request.param, devices, address))


def test_a_result_keeps_its_structure(strategy):
    ranks = tuple(range(strategy.size))
    out = strategy.run(lambda own: {"a": own.rank, "b": {"c": Step(0.5, own.rank)}})
    assert out["a"] == out["b"]["c"].count == out["b"]["c"]["count"] == ranks
    assert "a" in out and list(out.keys()) == ["a", "b"] and out[0]["a"] == 0
    assert strategy.reduce(out["b"]["c"].loss) == 0.5 * strategy.size
    assert strategy.run(lambda _, a, b: a + b["c"].count, **out) == tuple(
        2 * rank for rank in ranks
    )
    with pytest.raises(KeyError, match="d"):
        out["d"]

    lists = strategy.run(lambda own: [own.rank, "same"])
    first, second = lists.unzip()
    assert lists[0] == [0, "same"] and (first, second[0]) == (ranks, "same")
    assert strategy.run(lambda _, x, y: x, *lists.unzip()) == ranks
    with pytest.raises(TypeError, match="no key or field 'a'"):
        lists["a"]

    @dataclasses.dataclass
    class Batch:
        rank: int

    assert strategy.run(lambda _, batch: batch.rank, Batch(first)) == ranks


def test_a_variable_is_an_operand(strategy):
    v = muster.Variable(strategy, np.array([1, 2], np.float32))
    listed = muster.Variable(strategy, (1, 2))
    rate = muster.Variable(strategy, 0.5)

    def check(_=None):
        value = v.read()
        assert_same(v + 1.0, value + 1.0)
        assert_same(2 - v * v, 2 - value * value)
        assert_same(np.ones(2, np.float32) * rate, np.full(2, 0.5, np.float32))
        assert_same(np.asarray(v), value)
        assert_same(np.concatenate([v, -v]), np.concatenate([value, -value]))
        assert (v @ v, v[1], len(v), list(v), np.sum(v)) == (5, 2, 2, [1, 2], 3)
        assert (listed * 2).tolist() == [2, 4] and (v == listed).all()
        assert rate == 0.5 and rate < 1 and float(rate) == 0.5 and {rate: 1}[rate]
        assert (f"{rate:.2f}", round(rate, 1)) == ("0.50", 0.5)

    check()
    strategy.run(check)
    for sums in strategy.run(lambda own: own.group.all_reduce({"v": v, "rate": rate})):
        assert_same(sums["v"], strategy.size * v.read())
        assert sums["rate"] == strategy.size * 0.5
    with pytest.raises(TypeError, match="assign_add"):
        v += 1
    with pytest.raises(muster.Mismatch, match="out cannot be a Variable"):
        strategy.run(lambda own: own.group.all_reduce(v, out=v))

    seen = muster.Variable(strategy, [0], synchronization="ON_READ", aggregation="SUM")
    strategy.run(lambda own: seen.assign_add([own.rank + 1]))
    assert strategy.gather(seen) == list(range(1, strategy.size + 1))
    assert strategy.reduce(seen) == seen.read()


def test_a_variable_of_torch_is_an_operand(mirrored):
    torch = pytest.importorskip("torch")
    v = muster.Variable(mirrored, torch.ones(2, dtype=torch.bfloat16))
    v.assign_sub((0.5, 3))
    x = torch.ones(2, dtype=torch.bfloat16)
    for result in (v * x, x * v, torch.mul(x, v), torch.cat([v])):
        assert (result.dtype, result.tolist()) == (torch.bfloat16, [0.5, -2])
    with pytest.raises(TypeError, match="assign"):
        torch.add(x, x, out=v)
    small = muster.Variable(mirrored, x.to(torch.float8_e4m3fn))
    small.assign([0.5, 3])
    assert small.read().float().tolist() == [0.5, 3]


@pytest.mark.parametrize(
    ("dtype", "good", "bad", "text"),
    [
        (np.float32, [0.5, 1], [1e300, 0], "out of range for float32"),
        (np.float16, [True, 2], [1j, 0], "takes no complex"),
        (np.complex64, [1j, 2], [0, 1e300j], "out of range"),
        (np.uint8, [255, 0], [-1, 0], "out of range for uint8"),
        (np.int64, [2**62 + 1, 0], [0.5, 0], "takes no float"),
        (np.bool_, [True, False], [2, 0], "takes no int"),
        (ml_dtypes.bfloat16, [0.5, 256], [[1], [2, 3]], "differ in length"),
        (ml_dtypes.float8_e4m3fn, [0.5, 448], [500, 0], "out of range"),
    ],
)
def test_numbers_take_a_variables_dtype(strategy, dtype, good, bad, text):
    v = muster.Variable(strategy, np.zeros(2, dtype))
    v.assign(good)
    with pytest.raises(muster.Mismatch, match=text):
        v.assign(bad)
    assert (v.read().dtype, v.read().tolist()) == (dtype, good)


def test_a_variable_made_inside_run_is_one_for_all(strategy):
    def step(own):
        average = muster.Variable(strategy, 1.0 + own.rank, aggregation="mean")
        average.assign_add(2.0 * own.rank)
        return average

    made = strategy.run(step)
    assert all(each is made[0] for each in made)
    assert made[0].read() == strategy.size
    if strategy.size > 1:
        with fails(muster.Mismatch, [1], "Shape mismatch"):
            strategy.run(lambda own: muster.Variable(strategy, np.ones(own.rank + 1)))


def test_single_examples_are_dealt_in_turn(strategy):
    def dealt(batches):
        return [own for step in strategy.deal(batches) for own in step]

    assert dealt(np.arange(100)) == list(range(100))
    assert dealt(range(3)) == [0, 1, 2] + [[]] * (strategy.size - 1)
    examples = [{"x": [1, 2, n], "y": [n], "label": n, "set": "a"} for n in range(4)]
    assert dealt(examples) == examples

    def from_one_buffer():
        buffer = np.zeros(1)
        for buffer[0] in range(4):
            yield buffer

    seen = [own.item() for step in strategy.deal(from_one_buffer()) for own in step]
    assert seen == [0, 1, 2, 3]
    with pytest.raises(muster.Mismatch, match=r"x\['names'\]: a list with strings"):
        list(strategy.shard([{"x": [1, 2], "names": ["a", "b"]}]))


def test_gather_and_reduce_have_all_options(strategy):
    ragged = strategy.distribute(lambda rank: np.arange(rank + 1))
    whole, sizes = strategy.gather(ragged, padded=True, key=3, return_sizes=True)
    assert (whole.tolist(), sizes) in (([0], [1]), ([0, 0, 1], [1, 2]))
    out = np.full_like(whole, 9)
    assert strategy.gather(ragged, out=out, hint="RING") is out
    assert_same(out, whole)
    if strategy.size > 1:
        with fails(muster.Mismatch, [1], "dimension 0"):
            strategy.gather(ragged, strict=True)

    x = {"g": np.ones(3, np.float32), "name": "g"}
    assert strategy.reduce(x, "SUM", out=x, key=3, compression="float16") is x
    assert x["g"].tolist() == [strategy.size] * 3
    assert strategy.reduce(1, hint="NCCL") == strategy.size
    with pytest.raises(muster.Mismatch, match="only sums and means"):
        strategy.reduce(x, "max", compression="float16")
    with pytest.raises(muster.Mismatch, match="out cannot be written"):
        strategy.reduce(1.0, out=0.0)


def test_what_differs_from_tensorflow_is_as_documented(mirrored):
    assert mirrored.cluster_resolver.task_index == 0
    with pytest.raises(muster.Mismatch, match="not positive"):
        mirrored.reduce(1, timeout=0)
    with pytest.raises(muster.Error, match="can assemble"):
        mirrored.run(lambda own: own.group.assemble(1, 3))


def test_processes_share_variables_and_the_structure_of_batches():
    def on_worker(rank):
        address = cluster.options_for(rank)["address"]
        with muster.Strategy("multi_worker_mirrored", address=address) as strategy:
            made = strategy.run(lambda own: muster.Variable(strategy, own.rank + 7))
            (step,) = strategy.deal([{"x": [1, 2], "y": Step(0.5, 1)}] * rank)
            return made[0].read(), step[0]

    with muster.LocalCluster([1, 2]) as cluster, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(on_worker, range(2))) == [
            (7, {"x": [], "y": Step([], [])}),
            (7, {"x": [1, 2], "y": Step(0.5, 1)}),
        ]
