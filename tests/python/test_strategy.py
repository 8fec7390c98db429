"""Strategies, variables and input."""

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
