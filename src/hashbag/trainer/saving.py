"""A run's checkpoints: incremental ones as it goes, and a whole one at its end."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

import hashbag as hb
from hashbag.checkpoint import manifest
from hashbag.data.samples import Schema
from hashbag.trainer.failure import Failure
from hashbag.trainer.settings import Output, Settings

# So that neither the folder nor the time to load it grows with the length of the run.
_LONGEST_CHAIN = 8


def check_folder(output: Output) -> None:
    """Refuses before training what the first save would refuse after it."""
    if (folder := output.folder) is None:
        return
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise Failure(f"--out {folder}: {nearest} is not a folder that can be written to")
    try:
        if output.overwrite:
            manifest.read_bytes(folder)  # refuses another program's
            return
        hb.inspect(folder, verify=False)
    except FileNotFoundError:
        return
    except hb.CheckpointError as error:
        raise Failure(f"--out {folder}: {error}; choose another folder") from error
    raise Failure(f"--out {folder} holds a checkpoint already; choose another folder, or pass --overwrite")


class Saver:
    def __init__(
        self,
        output: Output,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        schema: Schema,
        settings: Settings,
    ) -> None:
        self._output, self._model, self._optimizers = output, model, optimizers
        self._run = {"schema": asdict(schema), "settings": settings.plain()}
        self._steps = 0

    def after_step(self, epoch: int, samples: int) -> None:
        self._steps += 1
        saves, rest = divmod(self._steps, self._output.every)
        if rest == 0:
            self._save(saves % _LONGEST_CHAIN != 1, epoch=epoch, samples=samples, finished=False)

    def finish(self, epoch: int, samples: int) -> None:
        self._save(False, epoch=epoch, samples=samples, finished=True)

    def _save(self, incremental: bool, **progress: Any) -> None:
        if (folder := self._output.folder) is None:
            return
        extra = self._run | progress | {"steps": self._steps}
        try:
            hb.save(folder, self._model, self._optimizers, incremental, extra)
        except (OSError, hb.CheckpointError) as error:
            raise Failure(f"cannot write the checkpoint to {folder}: {error}") from error
