"""`hashbag train` as the ranks of a job: they learn what one process does, and fail with one voice."""

import json
import os
import signal
import time

import pytest
import torch
from typer.testing import CliRunner

import hashbag as hb
from hashbag.cli import app
from hashbag.data.samples import DataError
from hashbag.trainer import run
from hashbag.trainer.join import Noticeboard
from tests.trainer.criteo_rows import as_text, make_rows, write
from tests.trainer.hosts import Host, run_hosts

ROWS = make_rows(60)
# Unlike Adagrad, SGD shows a gradient of the wrong scale, and does not magnify rounding.
LINEAR = ["--optimizer", "sgd", "--table-lr", 30, "--dense-lr", 0]


@pytest.fixture(autouse=True)
def _in_a_folder_with_clicks(tmp_path, monkeypatch, set_threads):
    write(tmp_path / "clicks.tsv", as_text(ROWS))
    monkeypatch.chdir(tmp_path)


def alone(*arguments):
    result = CliRunner().invoke(app, ["train", "--threads", "1", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout.splitlines()[-1])


def assert_learned_the_same(actual, expected, tolerance):
    for key in ("train_samples", "eval_samples", "rows"):
        assert actual[key] == expected[key]
    for key in ("auc", "log_loss"):
        assert actual[key] == pytest.approx(expected[key], abs=tolerance)


def the_message(outcome, status=2):
    """What every host was told, once."""
    assert outcome.stdout == ""
    assert set(outcome.statuses) == {status}, outcome.stderr_by_host
    for stderr in outcome.stderr_by_host:
        assert stderr.count("Error") == 1, stderr
        assert "Traceback" not in stderr
    (message,) = {stderr.splitlines()[-1] for stderr in outcome.stderr_by_host}
    return message


@pytest.mark.parametrize(("trainers", "memory_ranks", "batch_size"), [(4, 0, 6), (3, 2, 2), (1, 1, 16)])
def test_unequal_and_empty_shares_learn_what_one_process_does(tmp_path, trainers, memory_ranks, batch_size):
    arguments = ["clicks.tsv", "--json", "--eval-fraction", 0.5, "--batch-size", batch_size, *LINEAR]
    outcome = run_hosts(tmp_path, Host(trainers + memory_ranks, [*arguments, "--memory-ranks", memory_ranks]))
    fields = outcome.report()
    assert_learned_the_same(fields, alone(*arguments), 1e-6)
    assert (fields["ranks"], fields["memory_ranks"]) == (trainers, memory_ranks)
    assert fields["bytes_sent"] > 0
    assert fields["wait_seconds"] > 0
    assert 1 <= fields["shard_balance"] < 1.3
    assert outcome.stderr_by_host[0].count("Epoch 1/1") == 1


def test_ranks_write_one_checkpoint_of_all_shards(tmp_path):
    arguments = ["clicks.tsv", "--json", "--memory-ranks", 2, "--out", "out", "--checkpoint-every", 2]
    fields = run_hosts(tmp_path, Host(4, arguments)).report()
    assert hb.stats(hb.load_tables("out"))["rows"] == fields["rows"]
    assert "--overwrite" in the_message(run_hosts(tmp_path, Host(4, arguments)))


def test_fewer_samples_than_ranks_and_one_class_a_rank_give_the_scores_of_all_rows(tmp_path):
    write(tmp_path / "three.tsv", as_text(ROWS[:3]))
    write(tmp_path / "pair.tsv", as_text([["0", *ROWS[0][1:]], ["1", *ROWS[1][1:]]]))
    arguments = ["three.tsv", "--eval", "pair.tsv", "--json", "--epochs", 2]
    fields = run_hosts(tmp_path, Host(4, arguments)).report()
    assert (fields["train_samples"], fields["eval_samples"]) == (3, 2)
    assert fields["auc"] is not None
    assert_learned_the_same(fields, alone(*arguments), 1e-3)


def test_a_host_of_memory_ranks_needs_no_files_and_prints_nothing(tmp_path):
    (tmp_path / "bare").mkdir()
    arguments = ["clicks.tsv", "--ranks", 2, "--memory-ranks", 1, "--batch-size", 32]
    outcome = run_hosts(tmp_path, Host(2, arguments), Host(1, arguments, tmp_path / "bare"))
    assert outcome.statuses == [0, 0, 0], outcome.stderr_by_host
    assert outcome.stderr_by_host[1] == ""
    names = [line[:20].strip() for line in outcome.stdout.splitlines()]
    assert names[-5:] == ["Ranks", "Memory ranks", "Bytes sent", "Shard balance", "Time waited"]
    assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ranks", 3], "torchrun started 2 processes, but --ranks 3 and --memory-ranks 0 make 3"),
        (["--memory-ranks", 2], "leaves no trainer"),
        (["--epochs", 0], "--epochs"),
        (["clicks.tsv", "--samples", 10], "cannot be given with files"),
        (["clicks.tsv", "--dense-lr", 1e30, "--batch-size", 1], "NaN or infinite after 1 samples"),
    ],
)
def test_a_mistake_is_told_once(tmp_path, arguments, message):
    assert message in the_message(run_hosts(tmp_path, Host(2, arguments)))


def delay_the_word_of_rank_1(rank):
    post = Noticeboard.post
    if rank == 1:
        Noticeboard.post = lambda *arguments: (time.sleep(0.2), post(*arguments))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (None, [], "on rank 1: clicks.tsv: No such file"),
        (ROWS[1:], [], "ranks 0 and 1 differ in the sizes of the training files"),
        ([*ROWS[:-1], ["7", *ROWS[-1][1:]]], [], "Error: on rank 1: clicks.tsv, line 60: the label"),
        (ROWS, ["--seed", 5], "ranks 0 and 1 differ in --seed: 0 and 5"),
    ],
)
def test_a_mistake_on_one_host_is_told_on_all(tmp_path, rows, options, message):
    (other := tmp_path / "other").mkdir()
    if rows:
        write(other / "clicks.tsv", as_text(rows))
    arguments = ["clicks.tsv", "--memory-ranks", 1]
    hosts = Host(1, arguments), Host(2, [*arguments, *options], other)
    assert message in the_message(run_hosts(tmp_path, *hosts, fault=delay_the_word_of_rank_1))


def kill_rank_1_before_evaluation(rank):
    if rank == 1:
        run.evaluate = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def break_rank_1_before_evaluation(rank):
    if rank == 1:
        run.evaluate = lambda *_: 1 / 0


def test_the_others_say_that_they_lost_a_killed_rank(tmp_path):
    hosts = [Host(processes, ["clicks.tsv", "--memory-ranks", 1]) for processes in (2, 1)]
    outcome = run_hosts(tmp_path, *hosts, fault=kill_rank_1_before_evaluation)
    assert outcome.statuses == [1, -signal.SIGKILL, 1]
    for stderr in outcome.stderr_by_host:
        assert stderr.count("Error") == 1
        assert stderr.splitlines()[-1].startswith("Error: lost contact with another rank")


def stop_rank_0_after_a_mistake_on_rank_1(rank):
    def fail(*_):
        raise DataError("a mistake")

    def be_busy_until_stopped(*_):
        with pytest.raises(RuntimeError):
            torch.distributed.barrier()  # Ends when rank 1 has.
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

    run.evaluate = fail if rank == 1 else be_busy_until_stopped


def test_the_message_comes_although_torchrun_stops_the_rank_that_prints_it(tmp_path):
    outcome = run_hosts(tmp_path, Host(2, ["clicks.tsv"]), fault=stop_rank_0_after_a_mistake_on_rank_1)
    assert the_message(outcome) == "Error: a mistake"


def test_an_unforeseen_error_keeps_its_traceback(tmp_path):
    outcome = run_hosts(tmp_path, Host(2, ["clicks.tsv"]), fault=break_rank_1_before_evaluation)
    assert outcome.statuses == [1, 1]
    (stderr,) = outcome.stderr_by_host
    assert stderr.count("Traceback") == stderr.count("rank 1 failed") == 1
    assert stderr.endswith("ZeroDivisionError: division by zero\n")
