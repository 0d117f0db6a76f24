"""Initial values are part of what a resumed run relies on, so their exact bits are pinned here."""

import numpy as np

from tests.support import EXTREME_IDS, ids, initial_rows

WORD, LONG = 2**32 - 1, 2**64 - 1


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & LONG
    x = (x ^ x >> 27) * 0x94D049BB133111EB & LONG
    return x ^ x >> 31


def initial_value(seed, name, row_id, column):
    key = mix((mix(seed) + 0x9E3779B97F4A7C15 * (len(name) + 1)) & LONG)
    for at in range(0, len(name), 8):
        key = mix(key ^ int.from_bytes(name[at : at + 8], "little"))
    key = mix(key ^ (row_id & LONG))
    x = (column * 0x9E3779B9 + key) & WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & WORD
    x = (x ^ x >> 13 ^ key >> 32) * 0xC2B2AE35 & WORD
    x = (x ^ x >> 16) * 0x9E3779B1 & WORD
    bound = np.float32(0.01)
    return np.float32((x >> 9) / 2**23) * (bound + bound) - bound


def test_initial_values_have_the_bits_of_the_formula(simd):
    rows = initial_rows(ids(*EXTREME_IDS), dim=19, seed=7, name="user_history")
    expected = [[initial_value(7, b"user_history", i, c) for c in range(19)] for i in EXTREME_IDS]
    np.testing.assert_array_equal(rows.numpy(), np.array(expected, np.float32))
