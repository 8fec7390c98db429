"""Python's values keep their meaning in a call, or the call is refused."""

import collections
import dataclasses
import http
import json
import math
import signal

import ml_dtypes
import muster
import numpy as np
import pytest
from replicas import Replicas, assert_same, fails
from test_group import Producer

Scores = collections.namedtuple("Scores", "loss acc")
Swapped = collections.namedtuple("Scores", "acc loss")
LARGE = 100_000  # Too many elements to go inline.


@dataclasses.dataclass(frozen=True)
class Totals:
    loss: object
    count: int
    split: str = "train"


class Attributes(dict):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.__dict__ = self


@pytest.fixture(scope="module", params=[[2], [1, 1]], ids=str)
def pair(request):
    with Replicas(request.param) as replicas:
        yield replicas


def results_of(pair, call, inputs, **options):
    return pair.each(lambda group: getattr(group, call)(inputs[group.rank], **options))


def expect_refusal(pair, call, inputs, ranks, text, **options):
    @pair.each
    def _(group):
        with fails(muster.Mismatch, ranks, text):
            getattr(group, call)(inputs[group.rank], **options)
        assert group.all_reduce(1) == 2


@pytest.mark.parametrize(
    ("op", "a", "b", "expected"),
    [
        ("sum", 2**62, 2**62, 2**63),
        ("sum", 2**63 + 5, -7, 2**63 - 2),
        ("sum", -(2**62), -(2**62), -(2**63)),
        ("sum", [2**62, 1], [2**62, 2], [2**63, 3]),
        ("prod", -(10**9), 10**9, -(10**18)),
        ("prod", 2**63 + 1, 0, 0),
        ("max", 2**63 + 1, 4, 2**63 + 1),
        ("mean", 2**62, 2**62, 2.0**62),
        ("sum", True, True, 2),
        ("SUM", [True, False], [True, True], [2, 1]),
        ("or", True, False, True),
        ("max", True, 3, 3),
        ("sum", 0, 0.5, 0.5),
        ("min", 0.5, 1, 0.5),
        ("sum", 1, 2j, 1 + 2j),
        ("sum", [0, 0], [0.5, 1.5], [0.5, 1.5]),
        ("sum", [1] * LARGE, [0.5] * LARGE, [1.5] * LARGE),
        ("sum", [0.25, 2, True], [0.5, 3, True], [0.75, 5, 2]),
        ("sum", [2**60 + 1, 0.5], [2**60, 1.0], [2**61 + 1, 1.5]),
        ("sum", {"n": 1, "loss": 0}, {"n": 2, "loss": 0.5}, {"n": 3, "loss": 0.5}),
        ("sum", [[1, 2], [3]], [[4, 5], [0.5]], [[5, 7], [3.5]]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_numbers_reduce_as_in_python(pair, op, a, b, expected):
    for result in results_of(pair, "all_reduce", (a, b), op=op):
        assert repr(result) == repr(expected)


@pytest.mark.parametrize(
    ("op", "a", "b", "ranks"),
    [
        ("sum", 2**63, 2**63, [0, 1]),
        ("sum", -(2**63), -1, [0, 1]),
        ("sum", [2**62, -1], [2**62, -1], [0, 1]),
        ("prod", 10**10, 10**10, [0, 1]),
        ("max", 2**60 + 1, 0.5, [0]),
    ],
)
def test_integers_neither_wrap_nor_round(pair, op, a, b, ranks):
    inputs = {"n": a}, {"n": b}
    expect_refusal(pair, "all_reduce", inputs, ranks, r"x\['n'\]: .*integers", op=op)


def test_numbers_meet_arrays_which_keep_their_rules(pair):
    big = np.array([2**62])
    assert results_of(pair, "all_reduce", (big, big))[0] == [-(2**63)]
    assert results_of(pair, "all_reduce", (np.True_, np.True_))[0] is np.True_
    sums = results_of(pair, "all_reduce", (0, np.float32(0.5)))
    assert repr(sums) == repr([0.5, np.float32(0.5)])
    assert (
        results_of(pair, "all_reduce", ([0, 0], [np.float64(0.5), 3])) == [[0.5, 3]] * 2
    )
    expect_refusal(pair, "all_reduce", (0.5, np.int64(1)), [1], "Dtype mismatch")
    expect_refusal(pair, "all_reduce", ([], [1.5]), [1], "mismatch", op="max")


def test_numbers_in_the_other_reductions(pair):
    assert results_of(pair, "reduce", (True, 0.5), root=1) == [None, 1.5]
    parts = results_of(pair, "reduce_scatter", ([2**62, 1], [2**62, True]))
    assert parts == [[2**63], [2]]
    for op, a, b, expected in [
        ("sum", [2**62, 2**62], [1], 2**63 + 1),
        ("sum", [True, True], [], 2),
        ("sum", [[1, 2]], [[0.5, 0.5], [1, 1]], [2.5, 3.5]),
        ("mean", [1, 2, 3], [], 2.0),
        ("mean", [1, 2], [1.5], 1.5),
        ("mean", [], [[1, 2], [2, 4]], [1.5, 3.0]),
    ]:
        results = results_of(pair, "all_reduce", (a, b), op=op, axis=0)
        assert repr(results) == repr([expected] * 2)
    expect_refusal(pair, "all_reduce", ([1], [2**62] * 4), [1], "64 bits", axis=0)

    rows = muster.IndexedSlices(np.ones((LARGE, 1)), np.zeros(LARGE, int), (2, 1))
    for total, sums in results_of(pair, "all_reduce", ((1, rows), (0.5, rows))):
        assert (total, sums.values.sum()) == (1.5, 2 * LARGE)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([], [1.5], [1.5]),
        ([True], [], [True]),
        ([], [], []),
        ([[1, 2]], [], [[1, 2]]),
        ([], [7] * LARGE, [7] * LARGE),
        ([1], [2.5], [1.0, 2.5]),
        ([1, 2.5], [3], [1.0, 2.5, 3.0]),
        ([[1, 2], [3.5, 4]], [[5, 6]], [[1.0, 2.0], [3.5, 4.0], [5.0, 6.0]]),
        ([2**63], [1], [2**63, 1]),
        ([[], []], [[]], [[], [], []]),
        (([1, 2], [3]), ([], [5, 6]), ([1, 2], [3, 5, 6])),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_lists_are_joined_as_in_python(pair, a, b, expected):
    assert repr(results_of(pair, "all_gather", (a, b))) == repr([expected] * 2)
    assert results_of(pair, "gather", (a, b), root=1) == [None, expected]


def test_an_empty_list_meets_any_tensor(pair):
    full = np.ones((2, 3), np.int8)
    empty, same = results_of(pair, "all_gather", ([], full), axis=1, return_sizes=True)
    assert empty == (full.tolist(), [0, 3])
    assert_same(same[0], full)
    assert results_of(pair, "all_to_all", ([], [1, 2])) == [[1], [2]]
    expect_refusal(pair, "all_gather", ([], [full]), [0], r"a tensor at x\[0\]")


@pytest.mark.parametrize("call", ["all_gather", "all_to_all", "reduce_scatter"])
def test_lists_that_are_no_rows_are_refused(pair, call):
    ragged = [[1, 2], [3]], [[4], [5, 6]]
    expect_refusal(pair, call, ragged, [0, 1], "differ in length; pad them")
    expect_refusal(pair, call, (["a", "b"],) * 2, [0, 1], "list with strings")


def test_a_gather_rounds_no_integer(pair):
    expect_refusal(pair, "all_gather", ([2**60 + 1], [0.5]), [0], "rounded")
    expect_refusal(pair, "all_gather", ([2**63], [-1]), [0, 1], "64 bits")


def test_labels_are_never_dropped(pair):
    pandas = pytest.importorskip("pandas")
    counts = pandas.Series({"cat": 3, "dog": 1}), pandas.Series({"dog": 3, "cat": 1})
    frame = pandas.DataFrame({"a": [1], "b": [2]})
    way_out = r"labels; align them .* to_numpy\(\)"
    expect_refusal(pair, "all_reduce", counts, [0, 1], way_out)
    expect_refusal(pair, "all_gather", (frame, frame[["b", "a"]]), [0, 1], way_out)
    codes = {"y": np.ones(1)}, {"y": pandas.Categorical([3])}
    expect_refusal(pair, "all_gather", codes, [1], r"x\['y'\]: a Categorical")


def test_units_are_never_dropped(pair):
    unyt, pint = pytest.importorskip("unyt"), pytest.importorskip("pint")
    for make in (unyt.unyt_array, pint.Quantity):
        lengths = make(np.ones(1), "km"), make(np.ones(1), "m")
        expect_refusal(pair, "all_reduce", lengths, [0, 1], "units; convert")
    lengths = [1.0], [pint.Quantity(1.0, "m")]
    expect_refusal(pair, "all_reduce", lengths, [1], r"x\[0\]: .* units")


def test_plain_subclasses_are_arrays(pair, tmp_path):
    class Plain(np.ndarray):
        pass

    class Logarithms(np.ndarray):
        def __array_ufunc__(self, *args, **kwargs):
            return NotImplemented

    mapped = np.memmap(tmp_path / "x", np.float64, "w+", shape=2)
    mapped[:] = 1, 2
    for total in results_of(pair, "all_reduce", (mapped, np.ones(2).view(Plain))):
        assert_same(total, np.array([2.0, 3.0]))
    inputs = mapped, np.ones(2).view(Logarithms)
    expect_refusal(pair, "all_reduce", inputs, [1], "arithmetic of its own")


def test_named_tuples_match_by_their_fields(pair):
    crosswise = Scores(1.0, 2.0), Swapped(2.0, 1.0)
    for call in ("all_reduce", "broadcast"):
        expect_refusal(pair, call, crosswise, [1], r"fields \(acc, loss\)")

    @pair.each
    def _(group):
        x, out = Scores(np.ones(1), np.zeros(1)), Swapped(np.ones(1), np.ones(1))
        with fails(muster.Mismatch, [0, 1], "another structure"):
            group.all_reduce(x, out=out)


def test_containers_come_back_as_their_types(pair):
    class Row(list):
        pass

    class Point(tuple):
        def __new__(cls, *coordinates):
            return super().__new__(cls, coordinates)

    class Tagged(dict):
        def __init__(self, tag, **items):
            super().__init__(items)
            self.tag = tag

    @dataclasses.dataclass
    class Derived:
        total: int

        def __post_init__(self):
            self.twice = 2 * self.total

    def nest(n):
        return [
            Totals(0.5 * n, n),
            Derived(n),
            Row([n, n]),
            Point(n, 2 * n),
            Tagged("mine", a=n),
            Attributes(a=n),
            collections.Counter(a=n),
            collections.defaultdict(int, a=n),
            collections.OrderedDict(z=n, a=2 * n),
            collections.UserDict(a=n),
        ]

    inputs = nest(1), nest(2)
    for sums in results_of(pair, "all_reduce", inputs):
        assert sums == nest(3) and list(map(type, sums)) == list(map(type, nest(3)))
        assert (sums[1].twice, sums[4].tag, sums[5].a) == (6, "mine", 3)
        assert sums[7]["missing"] == 0
    assert inputs == (nest(1), nest(2))

    del inputs[0][2]  # Numbers come as a plain list where the replica gave none.
    taken = results_of(pair, "broadcast", (inputs[0], None))[1]
    assert taken[:-1] == inputs[0][:-1] and taken[-1]["a"] == 1
    assert list(map(type, taken[:-1])) == list(map(type, inputs[0][:-1]))


def test_none_and_strings_pass_where_all_agree(pair):
    x = {"logits": np.ones(1), "cache": None, "about": ("run", b"\xff")}
    for result in results_of(pair, "all_gather", (x, x)):
        assert result.pop("logits").tolist() == [1, 1]
        assert result == {"cache": None, "about": ("run", b"\xff")}
    for other in ("text", np.ones(1)):
        inputs = x, x | {"cache": other}
        expect_refusal(pair, "all_gather", inputs, [1], r"x\['cache'\] is None")
    inputs = [{"text": "a" * 5000 + end} for end in "bc"]
    expect_refusal(pair, "all_reduce", inputs, [1], r"x\['text'\] is 'aaa")

    @pair.each
    def _(group):
        totals = Totals(np.ones(2), np.array(1))
        assert group.all_reduce(totals, out=totals) is totals
        assert (totals.loss.tolist(), totals.count) == ([2, 2], 2)


def test_an_error_gives_the_path_to_the_leaf(pair):
    def nest(leaf):
        return {"a": np.ones(1), "b": [np.ones(1), Totals(leaf, np.ones(1))]}

    path = r"x\['b'\]\[1\]\.loss"
    for leaf, text in [
        (object(), f"{path}: .* is no tensor"),
        (np.ones(2, int), f"the dtypes of {path}"),
        (np.ones((2, 2)), rf"{path} is float64\[2,2\]"),
        (np.float64(1), f"{path}: .* is a scalar"),
    ]:
        expect_refusal(pair, "all_gather", (nest(np.ones(2)), nest(leaf)), [1], text)

    @pair.each
    def _(group):
        x = nest(0.5)
        with fails(muster.Mismatch, [0, 1], f"{path}: out cannot be written"):
            group.all_reduce(x, out=x)


STATE = {
    "step": 2**63 + 5,
    "seed": 2**100,
    "name": "héllo \udc80",
    "blob": b"\x00\xff",
    "best": None,
    "rates": [1, 0.5, True, None],
    "ragged": [[1], [2, 3]],
    7: (Scores(math.inf, 1j), Totals(np.float32(2), 3, "test")),
    (1, "a"): {"empty": [], "none": {}},
    "weights": np.arange(3, dtype=np.int16),
}


@pytest.mark.parametrize(
    ("root", "other"),
    [
        (2**63 + 5, 0),
        (0.5, 0),
        (True, 0.0),
        ([1.5, 2.5], []),
        ([1, 2, 3], [0]),
        ("text", ""),
        ("text", None),
        (None, 0),
        (None, None),
        ([], None),
        (np.ones(2), None),
        (np.ones(2), 0),
        (np.arange(LARGE), None),
        (np.int8(3), None),
        ([np.ones(2)], None),
        ((np.ones(2), np.zeros(1, bool)), None),
        ([np.ones(2), np.ones(1)], [None, np.zeros(1)]),
        ({"a": np.ones(2), "b": "x"}, {"a": None, "b": None}),
        ({"a": np.ones(2), "b": None}, {"a": np.zeros(2), "b": "y"}),
        ({"a": {0: np.ones(2)}, "b": np.ones(1)}, {"a": {}, "b": np.zeros(1)}),
        (STATE, None),
        (STATE, STATE | {"name": "other", "step": 0, "best": 0.5, 7: None}),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_broadcast_gives_the_roots_values(pair, root, other):
    results = results_of(pair, "broadcast", (other, root), root=1)
    assert repr(results) == repr([root] * 2)


@pytest.mark.parametrize(
    ("root", "other"),
    [
        ({"a": 1, "b": None}, {"a": 0}),
        ({"a": 1}, {"a": 0, "b": None}),
        ({"a": 1}, {"b": 0}),
        ({"a": None, "b": 1}, {"a": np.ones(1), "b": 0}),
        ({"a": np.ones(2), "b": 1}, {"a": np.ones(3), "b": 0}),
        (5, (0,)),
    ],
)
def test_a_broadcast_still_checks_what_is_expected(pair, root, other):
    expect_refusal(pair, "broadcast", (root, other), [1], "mismatch")


def test_a_receiver_gets_the_kind_that_it_passed(pair):
    root = {"a": np.ones(2), "b": np.int8(3), "c": [1.5]}
    other = {"c": np.zeros(1), "b": 0, "a": [0.0]}
    taken = results_of(pair, "broadcast", (root, other))[1]
    assert repr(taken) == repr({"c": np.array([1.5]), "b": 3, "a": [1.0, 1.0]})


def test_keys_that_equal_plain_ones_reach_a_replica_without_them(pair):
    root = {np.int64(1): 2, signal.SIGKILL: 3, http.HTTPMethod.GET: 4, False: 5}
    assert results_of(pair, "broadcast", (root, None))[1] == root


def test_a_string_in_out_must_be_the_roots(pair):
    @pair.each
    def _(group):
        x = {"w": np.ones(1), "name": "ab"[group.rank]}
        with fails(muster.Mismatch, [1], r"x\['name'\] is 'b'"):
            group.broadcast(x, out=x)


def test_scatter_and_send_give_python_values(pair):
    assert repr(results_of(pair, "scatter", ([10, 20], None))) == "[[10], [20]]"
    x = {"rows": [[1], [2], [3]], "about": "text"}
    assert results_of(pair, "scatter", (x, None))[1] == x | {"rows": [[3]]}
    expect_refusal(pair, "scatter", (["a", "b"], None), [0], "list with strings")
    for sent in (5, True, [0.5, 1], np.float32(2), np.ones(2), [np.ones(2)], STATE):
        _, received = pair.each(
            lambda group, x=sent: group.recv(0) if group.rank else group.send(x, 1)
        )
        assert repr(received) == repr(sent)


def test_a_class_that_the_receiver_lacks_gets_a_stand_in():
    nodes = [["constant", 1]]
    for category in ("named tuple", "dataclass"):
        note = json.dumps([category, "elsewhere", "Box", ["size"], nodes])
        assert repr(muster._notes.read(note, None, [])) == "Box(size=1)"
    note = json.dumps(["dict", "subprocess", "Popen", ["size"], nodes])
    assert repr(muster._notes.read(note, None, [])) == "{'size': 1}"


def test_a_read_only_dlpack_producer_is_read_and_never_written(pair):
    class Old(Producer):
        def __dlpack__(self, stream=None):
            return self.array.__dlpack__()

    @pair.each
    def _(group):
        frozen = Producer(np.ones(2))
        frozen.array.flags.writeable = False
        assert_same(group.all_reduce(frozen).array, np.full(2, 2.0))
        with fails(muster.Mismatch, [0, 1], "out cannot be written"):
            group.all_reduce(frozen, out=frozen)
        old = Old(np.ones(2))
        assert_same(group.all_reduce(old, out=old).array, np.full(2, 2.0))


FLOAT8 = [
    f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
]


@pytest.mark.parametrize("name", FLOAT8)
def test_float8_is_moved_and_never_reduced(pair, name):
    bits = np.arange(256, dtype=np.uint8)
    x = bits.view(getattr(ml_dtypes, name))
    for call, inputs in [
        ("all_gather", (x[:100], x[100:])),
        ("broadcast", (x, None)),
        ("all_gather", ([x[:1]], [x[1:]])),
    ]:
        for result in results_of(pair, call, inputs):
            result = result[0] if isinstance(result, list) else result
            assert (result.dtype, result.tobytes()) == (x.dtype, bits.tobytes())
    for options in ({}, {"op": "max"}, {"axis": 0}):
        text = f"{name} can only be moved; convert"
        expect_refusal(pair, "all_reduce", (x, x), [0, 1], text, **options)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_an_optimizers_state_reaches_a_fresh_one(pair, torch):
    weights = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)]
    trained = torch.optim.Adam(weights[:1], lr=0.5)
    weights[0].grad = torch.tensor([1.0, 2.0])
    trained.step()
    state = trained.state_dict()
    fresh = torch.optim.Adam(weights[1:])
    for other in (state, fresh.state_dict(), None):
        taken = results_of(pair, "broadcast", (state, other))[1]
        assert repr(taken) == repr(state)
    fresh.load_state_dict(taken)
    assert fresh.param_groups[0]["lr"] == 0.5


def test_tied_weights_are_taken_once(pair, torch):
    def state_of(rank):
        model = torch.nn.Sequential(
            torch.nn.Linear(300, 300), torch.nn.Linear(300, 300)
        )
        model[1].weight = model[0].weight
        for n, parameter in enumerate(model.parameters()):
            parameter.data.copy_(torch.arange(300) + 10 * rank + n)
        return model.state_dict()

    @pair.each
    def _(group):
        state = state_of(group.rank)
        assert group.broadcast(state, root=1, out=state) is state
        torch.testing.assert_close(state, state_of(1))
        state = state_of(2 * group.rank)
        group.all_reduce(state, "mean", out=state)
        torch.testing.assert_close(state, state_of(1))


def test_results_of_torch_keep_their_types(pair, torch):
    x = torch.tensor([[1.0, 3.0]])
    for best in results_of(pair, "all_gather", (x.max(1), (-x).max(1))):
        assert type(best) is torch.return_types.max
        assert (best.values.tolist(), best.indices.tolist()) == ([3, -1], [1, 0])
    for root in (x, [x], (x, x), x.max(1), x.shape):
        assert repr(results_of(pair, "broadcast", (root, None))[1]) == repr(root)
    parameter = torch.nn.Parameter(x)
    assert results_of(pair, "all_reduce", (parameter, x))[0].tolist() == [[2, 6]]
    state = torch.nn.BatchNorm1d(1).state_dict()
    taken = results_of(pair, "broadcast", (state, state))[1]
    assert (type(taken), taken._metadata) == (type(state), state._metadata)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_layouts_are_refused_by_name(pair, torch):
    rows = [torch.ones(1), torch.ones(2)]
    for x, text in [
        (torch.float32, "a dtype is no tensor"),
        (torch.eye(2).to_sparse_csr(), "layout torch.sparse_csr"),
        (torch.eye(2).to_sparse_bsc((1, 1)), "layout torch.sparse_bsc"),
        (torch.nested.nested_tensor(rows), "nested tensor"),
        (torch.nested.nested_tensor(rows, layout=torch.jagged), "torch.jagged"),
    ]:
        expect_refusal(pair, "all_reduce", (x, [x]), [0, 1], text)


@pytest.mark.parametrize("name", FLOAT8)
def test_float8_of_torch(pair, torch, name):
    bits = torch.arange(256).to(torch.uint8)
    x = bits.view(getattr(torch, name))
    alone, (listed,) = results_of(pair, "all_gather", (x[:9], [x[9:]]))
    for result in (alone, listed):
        assert result.dtype == x.dtype and result.view(torch.uint8).equal(bits)
