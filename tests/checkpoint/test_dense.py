"""Dense weights, torch's optimizers and schedulers, and `extra`."""

import collections
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hashbag as hb
from tests.checkpoint.support import Run, assert_same_future, files
from tests.support import assert_same, one_table, randn, snapshot

DTYPES = [torch.float64, torch.bfloat16, torch.complex128, torch.bool, torch.uint16, torch.float8_e4m3fn]
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary()
KEYS = st.integers() | st.sampled_from(["tensor", "dict", "int"]) | st.tuples(st.integers(), st.none())
PLAIN = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS, inner))


def through(path, extra):
    hb.save(path, torch.nn.Module(), None, extra=extra)
    return hb.load(path, torch.nn.Module())


@given(PLAIN)
@settings(max_examples=25)
def test_plain_data_returns_with_its_types(tmp_path, extra):
    assert repr(through(tmp_path, extra)) == repr(extra)


def test_unusual_values_return(tmp_path):
    extra = [-math.inf, math.nan, -0.0, -(7**300), "\ud800", {3}, np.float32(0.1), np.uint64(2**64 - 1)]
    extra += [collections.OrderedDict(b=1, a=()), collections.Counter("aab"), torch.Size([2])]
    assert repr(through(tmp_path, extra)) == repr(extra)


@pytest.mark.usefixtures("small_parts")
def test_tensors_of_any_type_shape_and_size_return(tmp_path):
    values = randn(30, 21).abs()
    tensors = [t.to(dtype) for dtype in DTYPES for t in (values, values[0, 0], values[:0], values[:1, :3].T)]
    tensors += [values.T, values[:1, 3], values[0].expand(2, -1), (values * 1j).conj(), torch.get_rng_state()]
    *loaded, sparse = through(tmp_path, [*tensors, torch.eye(3).to_sparse()])
    assert_same(sparse, torch.eye(3).to_sparse())
    for actual, expected in zip(loaded, tensors, strict=True):
        assert (actual.dtype, actual.shape, actual.tolist()) == (
            expected.dtype,
            expected.shape,
            expected.tolist(),
        )
    assert max(len(content) for name, content in files(tmp_path).items() if name != "manifest.json") < 2048


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), "builtins.object"),
        (np.zeros(2), "numpy.ndarray"),
        (print, "builtin_function"),
        (torch.zeros(1, device="meta"), "meta tensor"),
    ],
)
def test_anything_else_is_refused_by_name_before_a_folder_is_made(tmp_path, value, message):
    with pytest.raises(TypeError, match=rf"extra\['a'\]\[1\] is .*{message}"):
        through(tmp_path / "new", {"a": [0, value]})
    assert not list(tmp_path.iterdir())


def test_a_list_that_holds_itself_is_refused(tmp_path):
    extra = []
    extra.append(extra)
    with pytest.raises(ValueError, match="contains itself"):
        through(tmp_path, extra)


def test_tied_weights_are_written_once_and_stay_tied(tmp_path):
    def make():
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)).double()
        model[1].weight = model[0].weight
        return model

    saved, loaded = make(), make()
    hb.save(tmp_path, saved, None)
    hb.load(tmp_path, loaded)
    assert_same(snapshot(loaded), snapshot(saved))
    assert loaded[1].weight is loaded[0].weight
    assert hb.inspect(tmp_path)["dense_bytes"] < 1.1 * saved[0].weight.nbytes


def test_a_compiled_model_and_a_plain_one_load_each_other(tmp_path):
    saved, run = Run().train(0), Run(1)
    hb.save(tmp_path, torch.compile(saved.model, backend="eager"), saved.optimizers)
    run.model.head = torch.compile(run.model.head, backend="eager")
    run.load(tmp_path)
    run.model.head = run.model.head._orig_mod
    assert_same_future(run, saved)


def test_no_table_is_copied_whole(tmp_path, monkeypatch):
    run = Run().train(0)
    with monkeypatch.context() as patch:
        patch.delattr(type(run.model.tables._group), "export")
        run.save(tmp_path)
        loaded = Run(1).load(tmp_path)
    assert_same(loaded.state(), run.state())


def test_a_scaler_and_a_lazy_layer_return(tmp_path):
    saved, model = torch.nn.Linear(3, 2), torch.nn.LazyLinear(2)
    scaler = torch.amp.GradScaler("cpu")
    hb.save(tmp_path, saved, torch.amp.GradScaler("cpu", init_scale=8.0))
    hb.load(tmp_path, model, scaler)
    assert scaler.get_scale() == 8
    assert_same(snapshot(model), snapshot(saved))


def _other_head(run):
    run.model.head = torch.nn.Linear(13, 2)


def _more_weights(run):
    run.model.more = torch.nn.Linear(1, 1)


def _other_optimizer(run):
    run.optimizers[1] = torch.optim.SGD(run.model.parameters())


def _fewer_parameters(run):
    run.optimizers[1] = torch.optim.Adam(run.model.head.parameters())


def _refusing_schedule(run):
    def load_state_dict(state):
        if state["last_epoch"] == 2:
            raise RuntimeError("not this one")

    run.optimizers[2] = type("MultiStepLR", (), {"state_dict": lambda _: {"last_epoch": 0}})()
    run.optimizers[2].load_state_dict = load_state_dict


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_other_head, r"head.weight has shape \(2, 13\), but was saved with shape \(1, 13\)"),
        (_more_weights, r"lacks \['more.bias', 'more.weight'\]"),
        (_other_optimizer, r"1 SGD, but .* \['Adam', 'MultiStepLR'\]"),
        (_fewer_parameters, r"parameters of Adam, .* also has \['norm.bias'"),
        (_refusing_schedule, "MultiStepLR refuses .*not this one"),
    ],
)
@pytest.mark.parametrize("used", [(), (7,)], ids=["new", "used"])
def test_dense_state_that_does_not_fit_changes_nothing(tmp_path, change, message, used):
    Run().train(0, 1).save(tmp_path)
    run = Run(1).train(*used)
    change(run)
    before = run.state()
    with pytest.raises(hb.CheckpointError, match=message):
        run.load(tmp_path)
    assert_same(run.state(), before)


def test_without_strict_an_optimizers_state_follows_its_parameters_names(tmp_path):
    saved, run = Run().train(0, 1).save(tmp_path), Run(1)
    run.model.added = one_table(name="new")
    optimizer = torch.optim.Adam(reversed(list(run.model.parameters())))
    hb.load(tmp_path, run.model, optimizer, strict=False)
    assert optimizer.param_groups[0]["lr"] == 0.01
    for name in ("head.weight", "norm.weight", "norm.bias"):
        own, expected = run.model.get_parameter(name), saved.model.get_parameter(name)
        assert_same(optimizer.state[own], saved.dense.state[expected])


def test_a_modules_extra_state_returns_or_is_refused_with_nothing_changed(tmp_path):
    class Tagged(torch.nn.Linear):
        def __init__(self, tag):
            super().__init__(2, 2)
            self.tag = tag

        def get_extra_state(self):
            return {"tag": self.tag}

        def set_extra_state(self, state):
            self.tag = int(state["tag"])

    model = Tagged(1)
    hb.save(tmp_path, Tagged(2), None)
    hb.load(tmp_path, model)
    assert model.tag == 2
    before = snapshot(model)
    hb.save(tmp_path, Tagged("three"), None)
    with pytest.raises(hb.CheckpointError, match="three"):
        hb.load(tmp_path, model)
    assert_same(snapshot(model), before)
