"""Checkpoints: a folder with a JSON manifest and safetensors parts. docs/checkpoints.md gives the format."""
