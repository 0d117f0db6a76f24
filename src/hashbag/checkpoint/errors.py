"""What a checkpoint's faults raise."""


class CheckpointError(ValueError):
    """A checkpoint is damaged or incomplete, or does not fit the model."""


class NoCheckpointError(CheckpointError, FileNotFoundError):
    """No save has completed in the folder."""
