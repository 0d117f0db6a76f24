"""Sources of samples for the trainer, and the steps that turn them into batches."""
