"""One whole run: chooses the training and evaluation data, trains, scores and reports."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import hashbag as hb
from hashbag.data.batches import Split
from hashbag.data.criteo import open_criteo
from hashbag.data.samples import Schema, Source
from hashbag.data.synthetic import SyntheticClicks
from hashbag.trainer.loop import OnProgress, Scores, build_model, evaluate, table_optimizer, train
from hashbag.trainer.saving import check_folder
from hashbag.trainer.settings import Inputs, Output, Settings
from hashbag.trainer.team import Team, require_same

Display = Callable[[], AbstractContextManager[OnProgress]]
"""Shows the progress of a run while its context is open."""


@dataclass(frozen=True)
class Data:
    train: Source
    eval: Source | None


@dataclass(frozen=True)
class Report:
    """The fields are the keys of `hashbag train --json`."""

    train_samples: int
    eval_samples: int
    auc: float | None
    log_loss: float | None
    samples_per_s: float
    rows: int
    synthetic: bool
    ranks: int
    memory_ranks: int
    bytes_sent: int
    shard_balance: float
    wait_seconds: float


def choose_data(inputs: Inputs, seed: int) -> Data:
    source: Source = open_criteo(inputs.files) if inputs.files else SyntheticClicks(inputs.samples, seed)
    if inputs.eval_files:
        return Data(source, open_criteo(inputs.eval_files))
    if inputs.eval_fraction == 0:
        return Data(source, None)
    return Data(*(Split(source, inputs.eval_fraction, held_out) for held_out in (False, True)))


def prepare(inputs: Inputs, output: Output, settings: Settings, team: Team) -> tuple[Data | None, Schema]:
    """Opens the data on the trainers, and checks that all ranks were asked for the same run.

    A memory rank needs no files: it gets no data, and the first trainer's schema.
    """
    options = {**settings.plain(), "memory_ranks": team.memory_ranks}
    options |= {"eval_fraction": inputs.eval_fraction, "samples": inputs.samples}
    options |= {"checkpoint_every": output.folder and output.every}
    asked = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    data = None
    if team.reports:
        check_folder(output)
    if team.trains:
        data = choose_data(inputs, settings.seed)
        for role, paths in (("training", inputs.files), ("evaluation", inputs.eval_files)):
            asked[f"the sizes of the {role} files"] = [path.stat().st_size for path in paths]
    all_asked, schemas = zip(*team.tell_all((asked, data.train.schema if data else None)), strict=True)
    require_same(all_asked)
    return data, schemas[0]


def run(inputs: Inputs, output: Output, settings: Settings, team: Team, display: Display) -> Report | None:
    """Plays this rank's part. Only the rank that reports gets a report."""
    data, schema = prepare(inputs, output, settings, team)
    model = build_model(schema, settings, team)
    if data is None:
        hb.serve(model, table_optimizer(model, settings))
        return None
    with display() if team.reports else nullcontext(lambda name, done: None) as on_progress:
        training = train(model, data.train, settings, output, team, on_progress)
        scores = evaluate(model, data.eval, team, on_progress) if data.eval else Scores()
    stats = hb.stats(model)
    if team.memory_ranks:
        hb.dismiss(model)
    if not team.reports:
        return None
    return Report(
        train_samples=training.samples,
        eval_samples=scores.samples,
        auc=scores.auc,
        log_loss=scores.log_loss,
        samples_per_s=training.samples_per_s,
        rows=stats["rows"],
        synthetic=not inputs.files,
        ranks=team.trainers,
        memory_ranks=team.memory_ranks,
        bytes_sent=stats["bytes_sent"],
        shard_balance=stats["shard_balance"],
        wait_seconds=stats["wait_seconds"],
    )
