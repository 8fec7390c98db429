"""The results that were recorded from TensorFlow, through the Python package."""

import json
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes  # noqa: F401  It gives NumPy the name bfloat16.
import muster
import numpy as np
import pytest
from replicas import ROOT, assert_same

CASES = [
    json.loads(line)
    for line in (ROOT / "tests/cases/tensorflow/cases.jsonl").read_text().splitlines()
]


def parse(value):
    if isinstance(value, list):
        return [parse(item) for item in value]
    if "indices" in value:
        return muster.IndexedSlices(
            parse(value["values"]), parse(value["indices"]), value["dense_shape"]
        )
    data = [float(x) if isinstance(x, str) else x for x in value["data"]]
    return np.array(data, value["dtype"]).reshape(value["shape"])


def expect(actual, expected, tolerance=0):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            expect(*pair, tolerance)
    elif isinstance(actual, muster.IndexedSlices):
        dense = np.zeros(actual.dense_shape, actual.values.dtype)
        np.add.at(dense, actual.indices, actual.values)
        expect(dense, expected, tolerance)
    elif tolerance:
        np.testing.assert_allclose(
            actual, parse(expected), rtol=0, atol=tolerance, strict=True
        )
    else:
        assert_same(actual, parse(expected))


def expect_error(error, function):
    with pytest.raises(muster.Error) as raised:
        function()
    assert raised.value.code == error["code"]


def conclude(case, rank, function):
    if "error" in case:
        expect_error(case["error"], function)
    else:
        expect(function(), case["expect"][rank], case.get("tolerance", 0))


def call_on(group, case, x):
    upstream = parse(case["upstream"][group.rank]) if "upstream" in case else None
    if case["op"].startswith("all_gather"):
        result, sizes = group.all_gather(x, case["axis"], return_sizes=True)
        return (
            result
            if upstream is None
            else muster.gradients.all_gather(group, upstream, sizes, case["axis"])
        )
    result = group.all_reduce(x, case["reduction"], axis=case["axis"])
    return (
        result
        if upstream is None
        else muster.gradients.all_reduce(group, upstream, case["reduction"])
    )


def replay_call(strategy, case):
    inputs = strategy.distribute(lambda rank: parse(case["inputs"][rank]))
    first = strategy.local_ranks[0]
    if case["op"] == "gather":
        return conclude(case, first, lambda: strategy.gather(inputs, case["axis"]))
    if case["op"] == "reduce":
        return conclude(
            case,
            first,
            lambda: strategy.reduce(inputs, case["reduction"], case["axis"]),
        )
    if "source" in case:
        variable = muster.Variable(
            strategy, inputs[0], synchronization="on_read", aggregation="sum"
        )
        strategy.run(lambda _, x: variable.assign(x), inputs)
        inputs = strategy.run(lambda _: variable.read())
    strategy.run(
        lambda own, x: conclude(case, own.rank, lambda: call_on(own.group, case, x)),
        inputs,
    )


def replay_variable(strategy, case):
    def create():
        return muster.Variable(
            strategy,
            parse(case["initial"]),
            synchronization=case["synchronization"],
            aggregation=case["aggregation"],
        )

    if not case["steps"]:
        return expect_error(case["error"], create)
    variable = create()
    assert variable.trainable == case["trainable"]
    tolerance = case.get("tolerance", 0)
    for step in case["steps"]:

        def update(step=step):
            method = getattr(variable, step["method"])
            if step["context"] != "replica":
                return method(parse(step["value"]))
            strategy.run(lambda own: method(parse(step["values"][own.rank])))

        if "error" in case and step is case["steps"][-1]:
            expect_error(case["error"], update)
        else:
            update()
        for rank, device in zip(
            strategy.local_ranks, strategy.local_devices, strict=True
        ):
            with muster.device_scope(device):
                expect(variable.read(), step["components"][rank], tolerance)
        if "read_error" in step:
            expect_error(step["read_error"], variable.read)
        else:
            expect(variable.save(), step["read"], tolerance)


def test_there_are_all_the_cases():
    assert len(CASES) == 171
    assert {case["replicas"] for case in CASES} == {1, 2, 3, 4}


@pytest.mark.parametrize(
    "devices", [[1], [2], [1, 1], [3], [1, 2], [4], [2, 2]], ids=str
)
def test_cases(devices):
    def on_worker(first_rank):
        address = cluster.options_for(first_rank)["address"]
        with muster.Strategy("multi_worker_mirrored", address=address) as strategy:
            for case in CASES:
                if case["replicas"] != cluster.size:
                    continue
                try:
                    (replay_variable if case["op"] == "variable" else replay_call)(
                        strategy, case
                    )
                except Exception as error:
                    error.add_note(case["name"])
                    raise

    with muster.LocalCluster(devices) as cluster, ThreadPoolExecutor(2) as threads:
        list(threads.map(on_worker, np.cumsum([0, *devices[:-1]]).tolist()))
