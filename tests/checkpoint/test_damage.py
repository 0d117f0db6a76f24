"""A damaged or hostile checkpoint gets a named error, and changes nothing."""

import contextlib
import copy
import os
import random
import zlib

import pytest

import hashbag as hb
from tests.checkpoint.support import (
    Run,
    assert_same_future,
    chain,
    files,
    parts_in,
    read_manifest,
    write_manifest,
)
from tests.support import assert_same

ROUNDS = int(os.environ.get("HASHBAG_FUZZ_ROUNDS", 75))
ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 2**40, 2**63, 10**30, 0.5, float("nan"), "", "a", "../x", "\0"]
ODD_VALUES += [[], [[]], [2**40, 2**40], {}, {"tensor": {}}, {"dict": []}, {"int": "f" * 400}, "\ud800"]


def assert_refused(path, message, *runs):
    for run in runs:
        with pytest.raises(hb.CheckpointError, match=message):
            run.load(path)


@pytest.mark.parametrize("damage", ["missing", "short", "long", "flipped"])
def test_each_damaged_file_is_refused_by_name(tmp_path, damage):
    chain(tmp_path)
    choose, new, used = random.Random(0), Run(1), Run(1).train(9)
    for name, content in files(tmp_path).items():
        changed = bytearray(content)
        changed[choose.randrange(len(content))] ^= 1 << choose.randrange(8)
        (tmp_path / name).unlink()
        if damage != "missing":
            (tmp_path / name).write_bytes(
                {"short": content[:-1], "long": content + b" "}.get(damage, changed)
            )
        assert_refused(tmp_path, name, new, used)
        with pytest.raises(hb.CheckpointError, match=name):
            hb.inspect(tmp_path)
        (tmp_path / name).write_bytes(content)
    assert_same_future(new, Run(1))
    assert_same_future(used, Run(1).train(9))


def test_a_delta_of_another_run_is_refused(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    for seed, path in enumerate((ours, theirs)):
        Run(seed).train(0).save(path).train(1).save(path, incremental=True)
    own, other = (
        path / read_manifest(path)["tables"][2]["layers"][1]["rows"][0]["file"] for path in (ours, theirs)
    )
    assert own.stat().st_size == other.stat().st_size
    other.replace(own)
    assert_refused(ours, f"{own.name} is damaged, or of another save", Run())


def test_a_later_version_is_named_and_left_alone(tmp_path):
    run = Run().save(tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    before = files(tmp_path)
    for act in (run.load, run.save):
        with pytest.raises(hb.CheckpointError, match="format version 2"):
            act(tmp_path)
    assert files(tmp_path) == before


@pytest.mark.parametrize("way", ["relative", "absolute", "link", "pipe", "folder"])
def test_no_part_is_read_from_outside_the_folder(tmp_path, way):
    path = tmp_path / "checkpoint"
    chain(path)
    contents = read_manifest(path)
    part = parts_in(contents)[0]
    inside = path / part["file"]
    outside = inside.rename(tmp_path / inside.name)
    part["file"] = {"relative": f"../{inside.name}", "absolute": str(outside)}.get(way, inside.name)
    write_manifest(path, contents)
    {"link": lambda p: p.symlink_to(outside), "pipe": os.mkfifo}.get(way, os.mkdir)(inside)
    assert_refused(path, "cannot be named|must be a plain file", Run())


def test_huge_and_deep_manifests_are_refused(tmp_path):
    run, manifest = Run().save(tmp_path), tmp_path / "manifest.json"
    rest = b"[" * 100_000
    first = manifest.read_text().partition('"crc32"')[0] + f'"crc32": {zlib.crc32(rest)}, "checkpoint":\n'
    manifest.write_bytes(first.encode() + rest)
    assert_refused(tmp_path, "unsound", run)
    os.truncate(manifest, 2**36)
    assert_refused(tmp_path, "too large", run)


def _places(node):
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        yield node, key
        yield from _places(node[key])


def _try_all_readers(path, runs):
    """Returns whether the load was refused. Only `CheckpointError` may come out."""
    for read in (hb.inspect, hb.load_tables):
        with contextlib.suppress(hb.CheckpointError):
            read(path)
    before = runs[0].state()
    try:
        runs[0].load(path)
    except hb.CheckpointError:
        assert_same(runs[0].state(), before)
        return True
    runs[0] = Run(1)
    return False


def test_fuzzed_manifests_with_right_checksums(tmp_path):
    chain(tmp_path)
    sound, choose, runs, refused = read_manifest(tmp_path), random.Random(0), [Run(1)], 0
    for _ in range(ROUNDS):
        contents = copy.deepcopy(sound)
        places = list(_places(contents))
        (node, key), (other, other_key) = choose.sample(places, 2)
        match choose.randrange(5):
            case 0:
                del node[key]
            case 1:
                node[key] = copy.deepcopy(other[other_key])
            case 2 if type(node[key]) is int:
                node[key] += choose.choice([-1, 1])
            case _:
                node[key] = choose.choice(ODD_VALUES)
        write_manifest(tmp_path, contents)
        refused += _try_all_readers(tmp_path, runs)
    assert ROUNDS / 2 < refused < ROUNDS


def test_fuzzed_parts_with_right_checksums(tmp_path):
    chain(tmp_path)
    sound, choose, refused = files(tmp_path), random.Random(0), 0
    for _ in range(ROUNDS // 3):
        contents = read_manifest(tmp_path)
        part = choose.choice(parts_in(contents["tables"]))
        content = bytearray(sound[part["file"]])
        for _ in range(choose.choice([1, 4])):
            at = choose.randrange(len(content) // 8) * 8
            word = choose.choice([0, -1, 1, 2**63 - 1, -(2**63), 2**32, choose.getrandbits(63)])
            content[at : at + 8] = word.to_bytes(8, "little", signed=True)
        (tmp_path / part["file"]).write_bytes(content)
        part["crc32"] = zlib.crc32(content)
        write_manifest(tmp_path, contents)
        run = Run(1)
        try:
            run.load(tmp_path)
        except hb.CheckpointError:
            refused += 1
            assert_same(run.state(), Run(1).state())
        assert len(run.train(5, 6).table("b")) <= 12
        for name in ("manifest.json", part["file"]):
            (tmp_path / name).write_bytes(sound[name])
    assert 0 < refused < ROUNDS // 3
