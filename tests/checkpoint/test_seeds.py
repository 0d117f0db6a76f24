"""Each table keeps the seed that a load left it with."""

import pickle

import torch

import hashbag as hb
from tests.support import assert_same, batch, ids, initial_rows, one_table, two_tables


def test_a_table_that_a_checkpoint_lacks_keeps_its_own_seed_in_copies(tmp_path):
    hb.save(tmp_path, one_table(seed=1), None)
    tables = two_tables(seed=2)
    hb.load(tmp_path, tables, strict=False)
    expected = torch.cat([initial_rows(ids(5), seed=1), initial_rows(ids(5), 3, name="b", seed=2)], dim=1)
    for twin in (tables, pickle.loads(pickle.dumps(tables))):
        assert_same(twin(batch(a=[[5]], b=[[5]])).values().detach(), expected)
