"""One whole run: chooses the training and evaluation data, trains, scores and reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hashbag.data.batches import Split
from hashbag.data.criteo import open_criteo
from hashbag.data.samples import Source
from hashbag.data.synthetic import SyntheticClicks
from hashbag.trainer.loop import OnProgress, Scores, build_model, count_rows, evaluate, train
from hashbag.trainer.settings import Settings


@dataclass(frozen=True)
class Data:
    train: Source
    eval: Source | None
    synthetic: bool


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


def choose_data(
    files: Sequence[Path], eval_files: Sequence[Path], eval_fraction: float, synthetic_samples: int, seed: int
) -> Data:
    synthetic = not files
    source: Source = SyntheticClicks(synthetic_samples, seed) if synthetic else open_criteo(files)
    if eval_files:
        return Data(source, open_criteo(eval_files), synthetic)
    if eval_fraction == 0:
        return Data(source, None, synthetic)
    training, held_out = (Split(source, eval_fraction, held_out) for held_out in (False, True))
    return Data(training, held_out, synthetic)


def run(data: Data, settings: Settings, on_progress: OnProgress) -> Report:
    model = build_model(data.train.schema, settings)
    training = train(model, data.train, settings, on_progress)
    scores = evaluate(model, data.eval, on_progress) if data.eval else Scores()
    return Report(
        train_samples=training.samples,
        eval_samples=scores.samples,
        auc=scores.auc,
        log_loss=scores.log_loss,
        samples_per_s=training.samples_per_s,
        rows=count_rows(model),
        synthetic=data.synthetic,
    )
