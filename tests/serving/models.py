"""The model that the serving tests export, and an independent reader of the documented format."""

import struct

import numpy as np
import torch

import hashbag as hb
from tests.support import EXTREME_IDS, batch, ids

# Half a step between levels, for values from -1 to 1.
ERRORS = {"fp32": 0.0, "fp16": 2**-12, "int8": 1 / 255, "int4": 1 / 15}
DTYPES = list(ERRORS)
STORED = ids(*sorted([*EXTREME_IDS, *range(3, 60, 3)]))
GOLDEN = 0x9E3779B97F4A7C15


def rows_of(row_ids, dim):
    """From -1 to 1, and the same on every platform."""
    return ((row_ids[:, None] % 1009 * 31 + torch.arange(dim) ** 2 * 17) % 201 - 100) / 100


def fill(tables, name, row_ids=STORED):
    table = tables.table(name)
    table.write(row_ids, rows_of(row_ids, table.stats()["dim"]))
    return tables


class Model(torch.nn.Module):
    def __init__(self, filled=True):
        super().__init__()
        self.bags = hb.EmbeddingBagCollection(
            [
                hb.EmbeddingBagConfig(name="user", embedding_dim=5, feature_names=["a", "b"], pooling="mean"),
                hb.EmbeddingBagConfig(name="bucket", embedding_dim=16, feature_names=["b"], hash_size=7),
                hb.EmbeddingBagConfig(name="empty", embedding_dim=3, feature_names=["c"]),
            ],
            is_weighted=True,
        )
        words = hb.EmbeddingConfig(name="wörter", embedding_dim=4, feature_names=["c"])
        self.tower = torch.nn.ModuleDict({"words": hb.EmbeddingCollection([words], need_indices=True)})
        if filled:
            fill(fill(self.bags, "user"), "bucket", torch.arange(7))
            fill(self.tower.words, "wörter")
        self.eval()

    def forward(self, features):
        pooled, unpooled = self.bags(features), self.bags.unpooled(features)
        words = self.tower.words(features)["c"]
        return {
            "pooled": (pooled.keys(), pooled.length_per_key(), pooled.values()),
            "unpooled": [(name, part.values(), part.lengths()) for name, part in unpooled.items()],
            "words": (words.values(), words.weights(), words.lengths()),
        }


def features():
    bags = {"a": [[], EXTREME_IDS, [4, 6]], "b": [[3, 3, 1], [], [-2]], "c": [[0], [9, 10], []]}
    return batch(torch.linspace(-1, 1, 15), extra=[[], [5], []], **bags)


def swap_in(model, frozen):
    for name, module in frozen.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, module)
    return model


def mix64(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def checksum(data, begin, end):
    words = struct.unpack_from(f"<{(end - begin) // 8}Q", data, begin)
    return sum(mix64(word + GOLDEN * n) for n, word in enumerate(words, begin // 8 + 1)) % 2**64


def reseal(data):
    """Repairs the checksums of the directory and the header."""
    struct.pack_into("<Q", data, 40, checksum(data, *struct.unpack_from("<QQ", data, 24)))
    struct.pack_into("<Q", data, 56, checksum(data, 0, 56))
    return data


def read_row(data, table, row_id):
    (directory,) = struct.unpack_from("<Q", data, 24)
    entry = struct.unpack_from("<4Q8I", data, directory + 64 * table)
    at, _, rows, seed, parts, buckets, slots, stride, dim, _, encoding, _ = entry
    if parts == 0:
        at += row_id % rows * stride
    else:
        product = (row_id ^ seed) * GOLDEN % 2**64
        mixed = (product ^ product >> 32) * GOLDEN % 2**64
        pilot = data[at + (mixed * parts * buckets >> 64)]
        slot = (mixed * parts >> 64) * slots + ((mixed ^ pilot * GOLDEN) * GOLDEN % 2**64 * slots >> 64)
        at += -(-parts * buckets // 64) * 64 + slot * stride + 8
        if struct.unpack_from("<q", data, at - 8) != (row_id,):
            return np.zeros(dim, np.float32)
    if encoding < 2:
        return np.frombuffer(data, ["<f4", "<f2"][encoding], dim, at).astype(np.float32)
    scale, bias = np.frombuffer(data, "<f4", 2, at)
    codes = np.frombuffer(data, np.int8, dim, at + 8)
    if encoding == 3:
        codes = np.stack([codes << 4 >> 4, codes >> 4], 1).ravel()[:dim]
    return scale * codes.astype(np.float32) + bias
