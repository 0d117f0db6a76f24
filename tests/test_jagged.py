"""The jagged and keyed tensors, by hand calculation and against TorchRec's."""

import pickle

import pytest
import torch
from torch import tensor

from hashbag.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor

KEYS = ["a", "b", "c"]
LENGTHS, OFFSETS = [2, 0, 0, 0, 1, 3], [0, 2, 2, 2, 2, 3, 6]
BAGS = {"a": [[0, 1], []], "b": [[], []], "c": [[2], [3, 4, 5]]}


def make(form, cls=KeyedJaggedTensor):
    cuts = tensor(LENGTHS if form == "lengths" else OFFSETS, dtype=torch.int32)
    return getattr(cls, f"from_{form}_sync")(list(KEYS), torch.arange(6), cuts, torch.arange(6) / 2)


@pytest.fixture(params=["lengths", "offsets"])
def features(request):
    return make(request.param)


def bags(keyed):
    return {key: [bag.tolist() for bag in part.to_dense()] for key, part in keyed.to_dict().items()}


def test_lengths_and_offsets_follow_from_each_other(features):
    assert (features.lengths().tolist(), features.offsets().tolist()) == (LENGTHS, OFFSETS)
    assert features.lengths().dtype == features.offsets().dtype == torch.int32
    assert [features.lengths_or_none(), features.offsets_or_none()].count(None) == 1
    assert (features.stride(), features.stride_or_none()) == (2, None)
    assert (features.length_per_key(), features.offset_per_key()) == ([2, 0, 4], [0, 2, 2, 6])


def test_a_key_gives_its_own_bags_and_weights(features):
    assert bags(features) == BAGS
    assert features["c"].offsets().tolist() == [0, 1, 4]
    assert [bag.tolist() for bag in features["c"].to_dense_weights()] == [[1], [1.5, 2, 2.5]]
    with pytest.raises(KeyError, match="missing"):
        features["missing"]


def test_split_and_concat_undo_each_other(features):
    parts = features.split([1, 0, 2])
    assert [bags(part) for part in parts] == [{"a": BAGS["a"]}, {}, {"b": BAGS["b"], "c": BAGS["c"]}]
    for joined in (KeyedJaggedTensor.concat(parts), KeyedJaggedTensor.from_jt_dict(features.to_dict())):
        assert bags(joined) == BAGS
        assert torch.equal(joined.weights(), features.weights())


def test_permute_may_repeat_and_drop_keys(features):
    permuted = features.permute([2, 0, 2])
    assert permuted.keys() == ["c", "a", "c"]
    assert permuted.values().tolist() == [2, 3, 4, 5, 0, 1, 2, 3, 4, 5]
    assert permuted.lengths().tolist() == [1, 3, 2, 0, 1, 3]
    assert bags(features.permute([])) == {}


def test_joining_with_an_empty_float_tensor_keeps_ids_exact():
    parts = {"a": JaggedTensor.from_dense([tensor([2**62 + 1])]), "b": JaggedTensor.from_dense([tensor([])])}
    assert KeyedJaggedTensor.from_jt_dict(parts).values().tolist() == [2**62 + 1]


def test_empty_batches_have_empty_parts():
    assert (KeyedJaggedTensor.empty().stride(), KeyedJaggedTensor.empty().to_dict()) == (0, {})
    assert JaggedTensor.empty().to_dense() == []
    assert JaggedTensor.empty().to_padded_dense().shape == (0, 0)
    nothing = tensor([], dtype=torch.int64)
    assert bags(KeyedJaggedTensor(["a", "b"], nothing, lengths=nothing)) == {"a": [], "b": []}


def test_refilled_buffers_are_never_read_stale():
    features = make("lengths")
    assert (bags(features), features.sync().offsets().tolist()) == (BAGS, OFFSETS)
    features.lengths().fill_(1)
    features.values().add_(10)
    assert bags(features) == {"a": [[10], [11]], "b": [[12], [13]], "c": [[14], [15]]}
    assert features.offsets().tolist() == list(range(7))


@pytest.mark.parametrize(
    ("cuts", "message"),
    [
        ({"lengths": tensor([1, 1])}, "add up to 2, but there are 3"),
        ({"lengths": tensor([2, 2])}, "add up to 4, but there are 3"),
        ({"lengths": tensor([4, -1])}, "length -1"),
        ({"lengths": tensor([2**63 - 1, 2**63 - 1, 5, 0])}, "add up to"),
        ({"offsets": tensor([0, 4, 3])}, "length -1"),
        ({"offsets": tensor([1, 2, 4])}, "start at 0"),
        ({"lengths": tensor([1, 2]), "offsets": tensor([0, 2, 3])}, "length of each bag"),
        ({"lengths": tensor([1, 2]), "weights": torch.ones(2)}, "2 weights for 3"),
        ({}, "neither"),
    ],
)
def test_malformed_bags_can_be_made_and_printed_but_not_cut(cuts, message):
    keyed, plain = (
        KeyedJaggedTensor(["a", "b"], torch.arange(3), **cuts),
        JaggedTensor(torch.arange(3), **cuts),
    )
    assert "values=tensor([0, 1, 2])" in repr(keyed)
    for cut in (
        keyed.to_dict,
        keyed.length_per_key,
        lambda: keyed["a"],
        lambda: keyed.split([1, 1]),
        lambda: keyed.permute([1, 0]),
        lambda: KeyedJaggedTensor.concat([keyed, keyed]),
        plain.to_dense,
        lambda: plain.to_padded_dense(2),
    ):
        with pytest.raises(ValueError, match=message):
            cut()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda f: KeyedJaggedTensor(KEYS, f.values(), stride_per_key_per_rank=[[1], [2], [3]]), "variable"),
        (lambda f: KeyedJaggedTensor(KEYS, f.values(), lengths=tensor([3, 3]))["a"], "2 bags"),
        (lambda f: KeyedJaggedTensor.from_jt_dict({"a": f["a"], "b": JaggedTensor.empty()}), '"b"'),
        (
            lambda f: KeyedJaggedTensor.concat([f, KeyedJaggedTensor(KEYS, f.values(), None, f.lengths())]),
            "weights",
        ),
        (lambda f: f.split([2, 2]), "3 keys"),
        (lambda f: f.permute([3]), "3 keys"),
        (lambda f: JaggedTensor.empty().weights(), "no weights"),
        (lambda f: JaggedTensor.from_dense_lengths(torch.ones(1, 2), tensor([3])), "width"),
        (lambda f: KeyedTensor(["a", "b"], [1, 1], torch.ones(2, 3))["a"], "length_per_key"),
    ],
)
def test_a_mistake_is_refused(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(make("lengths"))


def test_padding_fills_and_cuts_at_the_end(features):
    assert features["c"].to_padded_dense().tolist() == [[2, 0, 0], [3, 4, 5]]
    assert features["c"].to_padded_dense(2, -1).tolist() == [[2, -1], [3, 4]]
    assert features["c"].to_padded_dense_weights(2).tolist() == [[1, 0], [1.5, 2]]
    assert features["b"].to_padded_dense(1, 7).tolist() == [[7], [7]]


def test_padding_rows_passes_gradients_to_those_that_were_kept():
    rows = torch.ones(4, 2, requires_grad=True)
    padded = JaggedTensor(rows, lengths=tensor([1, 3])).to_padded_dense(2)
    padded.backward(torch.arange(8.0).view(2, 2, 2))
    assert rows.grad.tolist() == [[0, 1], [4, 5], [6, 7], [0, 0]]


def test_padded_rows_become_bags_again():
    padded = torch.arange(6).view(2, 3)
    jagged = JaggedTensor.from_dense_lengths(padded, tensor([1, 2]), padded / 2)
    assert (jagged.values().tolist(), jagged.weights().tolist()) == ([0, 3, 4], [0, 1.5, 2])


def test_padding_compiles_whole_and_once_for_any_count(graphs):
    pad = torch.compile(lambda j: j.to_padded_dense(3), backend=graphs.backend, fullgraph=True, dynamic=True)
    for lengths in ([1, 4], [7, 0], [3, 6]):
        jagged = JaggedTensor(torch.rand(sum(lengths), 4), lengths=tensor(lengths))
        assert torch.equal(pad(jagged), jagged.to_padded_dense(3))
    assert len(graphs) == 1
    with pytest.raises(RuntimeError, match="do not fit"):
        pad(JaggedTensor(torch.rand(9, 4), lengths=tensor([1, 1])))


def test_batches_pickle_and_move(features):
    assert bags(pickle.loads(pickle.dumps(features))) == BAGS
    moved = features.to("meta", dtype=torch.float16)
    assert (moved.device().type, moved.lengths().device.type, features.device().type) == (
        "meta",
        "meta",
        "cpu",
    )
    assert (moved.values().dtype, moved.weights().dtype) == (torch.int64, torch.float16)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinning needs a GPU")
def test_pinning_reaches_every_tensor():
    pinned = make("lengths").pin_memory()
    assert all(part.is_pinned() for part in (pinned.values(), pinned.weights(), pinned.lengths()))


def test_a_keyed_tensor_cuts_and_regroups_its_blocks():
    first = KeyedTensor.from_tensor_list(["a", "b"], [tensor([[1]]), tensor([[2, 3]])])
    second = pickle.loads(pickle.dumps(KeyedTensor(["c"], [1], tensor([[4]]))))
    assert (first["b"].tolist(), first.offset_per_key()) == ([[2, 3]], [0, 1, 3])
    groups = KeyedTensor.regroup_as_dict([first, second], [["c", "a"], ["b"]], ["x", "y"])
    assert {name: group.tolist() for name, group in groups.items()} == {"x": [[4, 1]], "y": [[2, 3]]}
    assert KeyedTensor(["a", "b"], [1, 2], torch.arange(3), key_dim=0)["b"].tolist() == [1, 2]


def test_a_keyed_tensors_blocks_share_one_backward_node():
    blocks = KeyedTensor(["a", "b"], [1, 2], torch.ones(2, 3, requires_grad=True)).to_dict()
    assert blocks["a"].grad_fn is blocks["b"].grad_fn is not None


def test_a_keyed_tensor_compiles_whole(graphs):
    def use(keyed):
        group = KeyedTensor.regroup_as_dict([keyed], [["b", "a"]], ["x"])["x"]
        return group * keyed["a"] + keyed.to_dict()["b"].sum() + keyed.values() + keyed.offset_per_key()[1]

    keyed = KeyedTensor(["a", "b"], [1, 2], torch.rand(2, 3))
    assert torch.equal(torch.compile(use, backend=graphs.backend, fullgraph=True)(keyed), use(keyed))


@pytest.mark.parametrize("form", ["lengths", "offsets"])
@pytest.mark.parametrize(
    "use",
    [
        lambda f: f,
        lambda f: f["c"],
        lambda f: f.to_dict()["a"],
        lambda f: f.split([1, 2])[1],
        lambda f: f.permute([2, 2, 0]),
        lambda f: type(f).concat([f, f.permute([1, 0])]),
        lambda f: type(f).from_jt_dict(f.to_dict()),
        lambda f: type(f["c"]).from_dense(f["c"].to_dense(), f["c"].to_dense_weights()),
    ],
)
def test_results_equal_torchrecs(form, use):
    torchrec = pytest.importorskip("torchrec")
    ours, theirs = use(make(form)), use(make(form, torchrec.KeyedJaggedTensor))
    for name in ("values", "weights", "lengths", "offsets"):
        torch.testing.assert_close(getattr(ours, name)(), getattr(theirs, name)())
    keyed = ("keys", "stride", "length_per_key", "offset_per_key")
    if isinstance(ours, KeyedJaggedTensor):
        assert [getattr(ours, name)() for name in keyed] == [getattr(theirs, name)() for name in keyed]
    else:
        torch.testing.assert_close(ours.to_padded_dense(), theirs.to_padded_dense())
