"""`hashbag train` and the benchmark, on a GPU."""

import dataclasses
import json
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from benchmarks import gpu as benchmark
from hashbag.cli import app


def _train(*arguments):
    threads = torch.get_num_threads()
    try:
        common = ["train", "--json", "--samples", "160", "--batch-size", "32", "--dim", "4", "--threads", "1"]
        return CliRunner().invoke(app, [*common, *map(str, arguments)], catch_exceptions=False)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "options", [[], ["--placement", "host"], ["--placement", "host", "--cache-bytes", 1 << 22]]
)
def test_the_trainer_scores_as_on_the_cpu(gpu, options):
    # SGD, since Adagrad's first step turns a rounding error into a whole step.
    common = ["--optimizer", "sgd", "--dense-lr", 0]
    ours, expected = (json.loads(_train(*common, *more).stdout) for more in (["--device", gpu, *options], []))
    assert ours["rows"] == expected["rows"]
    assert ours["log_loss"] == pytest.approx(expected["log_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "abacus"], "--device abacus"),
        (["--device", "cuda:99"], "needs cuda:99"),
        (["--placement", "disk"], "placement must be"),
        (["--placement", "host", "--memory-ranks", 1], "--placement cannot"),
    ],
)
def test_the_trainer_refuses_what_it_cannot_place(arguments, message):
    result = _train(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize("workload", benchmark.WORKLOADS, ids=lambda workload: workload.name)
def test_the_benchmark_runs_at_a_tiny_size(gpu, workload):
    tiny = dataclasses.replace(
        workload, rows=(50, 9), lengths=workload.lengths[:2], dim=4, batch=8, batch_count=2
    )
    plain, its_device = (
        benchmark.Plain,
        gpu if gpu.type == "cuda" else "cpu",
    )  # the stand-in lacks sparse tensors
    with mock.patch.object(benchmark, "Plain", lambda *arguments: plain(*arguments[:-1], its_device)):
        rows = list(benchmark.step(tiny, 1, gpu))
    assert [row["tables"] for row in rows] == [case.placement for case in benchmark.CASES[workload.name]]
    assert all(row["speed-up"] == row["PyTorch"] / row["hashbag"] > 0 for row in rows)
