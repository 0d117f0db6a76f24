"""What version 0.1.0 pickled still opens, and trains on as it did there."""

import pickle
from pathlib import Path

import hashbag as hb
from tests.support import assert_close, assert_same

# A model, its Adam, a batch and their two state dicts, pickled; and the model's state after one more step.
STORED, EXPECTED = pickle.loads((Path(__file__).parent / "released" / "0.1.0.pickle").read_bytes())


def step(model, optimizer, batch):
    (model["bags"](batch).values().square().sum() + model["sequences"](batch)["a"].values().sum()).backward()
    optimizer.step()
    assert_close(dict(model.state_dict()), EXPECTED)


def test_a_pickled_model_and_optimizer_take_the_same_next_step():
    step(*pickle.loads(STORED)[:3])


def test_its_state_dicts_load():
    model, optimizer, batch, weights, state = pickle.loads(STORED)
    step(model, optimizer, batch)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    step(model, optimizer, batch)


def test_a_pickled_model_has_what_came_later(tmp_path):
    model, optimizer, batch, weights, _ = pickle.loads(STORED)
    assert model.cpu()["sequences"].embedding_dim() == 2
    hb.save(tmp_path / "saved", model, optimizer)
    assert_same(dict(hb.load_tables(tmp_path / "saved").state_dict()), weights)
    hb.export(tmp_path / "tables", model)
    assert_close(hb.open(tmp_path / "tables")["bags"](batch).values(), model.eval()["bags"](batch).values())
