"""Kills, full disks, other people's files, and several processes on one folder."""

import errno
import itertools
import os
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hashbag as hb
from hashbag.checkpoint import manifest, streams
from tests.checkpoint import killing
from tests.checkpoint.support import Run, assert_same_future, chain, files, strays
from tests.ranks.pool import Pool
from tests.support import assert_same


def test_200_kills_always_leave_a_whole_checkpoint(tmp_path):
    with Pool(1, tmp_path) as pool:
        (outcomes,) = pool.run(killing.kill_saves, tmp_path / "saved", 200)
    assert outcomes["old"] + outcomes["new"] == 200
    assert min(outcomes["old"], outcomes["new"]) > 0
    assert 0 < outcomes["most strays"] < 60
    assert not strays(tmp_path / "saved")


def _saved_window(path):
    tables = killing.make()
    for version in range(10):
        killing.advance(tables, version)
    hb.save(path, tables, None, extra=9)
    return tables


@pytest.mark.parametrize("act", ["full", "incremental", "compact"])
def test_a_disk_that_fills_at_any_point_leaves_a_whole_checkpoint(tmp_path, monkeypatch, act):
    tables, versions, outcomes = _saved_window(tmp_path), itertools.count(10), set()

    def failing(function, calls, room):
        def call(*arguments, **options):
            creates = function is not real_open or "r" not in (*arguments, "r")[1]
            if creates and next(calls) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments, **options)

        return call

    real_open = Path.open
    for room in itertools.count():
        killing.advance(tables, old := next(versions))
        hb.save(tmp_path, tables, None, incremental=True, extra=old)
        assert not strays(tmp_path)
        killing.advance(tables, new := next(versions))
        with monkeypatch.context() as patch:
            calls = itertools.count()
            for owner, name in ((os, "fsync"), (Path, "open"), (Path, "replace")):
                patch.setattr(owner, name, failing(getattr(owner, name), calls, room))
            try:
                if act == "compact":
                    hb.compact(tmp_path)
                else:
                    hb.save(tmp_path, tables, None, incremental=act == "incremental", extra=new)
            except OSError:
                outcomes.add(killing.load_whole(tmp_path, killing.make()) - old)
            else:
                break
    assert room > 8
    assert outcomes == ({0} if act == "compact" else {0, 1})


@pytest.mark.parametrize("limit", [0, 100, 400, 1500, 4000])
def test_a_write_that_the_system_cuts_short_leaves_the_folder_as_it_was(tmp_path, limit):
    run = chain(tmp_path).train(4)
    before, limits = files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            run.save(tmp_path, incremental=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(tmp_path) == before
    assert_same_future(run.train(5).save(tmp_path, incremental=True), Run(1).load(tmp_path))


def test_all_is_synced_before_the_manifest_appears_and_the_folder_after(tmp_path, monkeypatch):
    path, events, fsync, replace = tmp_path / "new" / "folder", [], os.fsync, Path.replace
    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), events.append(os.fstat(file).st_ino)))
    monkeypatch.setattr(Path, "replace", lambda *paths: (replace(*paths), events.append("commit")))
    Run().train(0).save(path)
    before, after = events[: events.index("commit")], events[events.index("commit") :]
    assert {file.stat().st_ino for file in (*path.iterdir(), path.parent, tmp_path)} <= set(before)
    assert before[-2:] == [path.stat().st_ino, (path / "manifest.json").stat().st_ino]
    assert path.stat().st_ino in after


def test_other_files_in_the_folder_stay(tmp_path):
    path = tmp_path / "checkpoint"
    chain(tmp_path / "other")
    shutil.copytree(tmp_path / "other", path, ignore=shutil.ignore_patterns("manifest.json"))
    for name in ("notes.txt", "model.safetensors", "manifest.json.tmp"):
        (path / name).write_text(name)
    theirs = files(path)
    run = chain(path)
    hb.compact(path)
    run.save(path)
    assert {name: files(path)[name] for name in strays(path)} == theirs


@pytest.mark.parametrize("content", ['{"name": "an extension"}', ""])
def test_a_foreign_manifest_or_a_file_is_not_overwritten(tmp_path, content):
    (tmp_path / "manifest.json").write_text(content)
    with pytest.raises(hb.CheckpointError, match="not the manifest of a hashbag checkpoint"):
        Run().save(tmp_path)
    with pytest.raises(hb.CheckpointError, match="is a file"):
        Run().save(tmp_path / "manifest.json")
    assert files(tmp_path) == {"manifest.json": content.encode()}


def test_a_second_saver_waits_for_the_first(tmp_path, monkeypatch):
    first, second, write = Run(1).train(0), Run(2).train(1), manifest.write
    waiting, later = threading.Event(), []

    def overlapped(*arguments):
        if not later:
            later.append(pool.submit(second.save, tmp_path))
            assert waiting.wait(60)
        write(*arguments)

    monkeypatch.setattr(manifest, "write", overlapped)
    monkeypatch.setattr("warnings.warn", lambda message, **_: "another save" in message and waiting.set())
    with ThreadPoolExecutor(1) as pool:
        first.save(tmp_path)
        later[0].result()
    assert not strays(tmp_path)
    assert_same(Run().load(tmp_path).state(), second.state())


def test_a_reader_keeps_its_checkpoint_while_saves_replace_it(tmp_path, monkeypatch):
    run, read = chain(tmp_path), streams.read
    expected = run.state()

    def overtaken(*arguments):
        run.train(5).save(tmp_path)
        return read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(streams, "read", overtaken)
        assert_same(Run(1).train(9).load(tmp_path).state(), expected)
    assert strays(tmp_path)
    run.save(tmp_path, incremental=True)
    assert not strays(tmp_path)
