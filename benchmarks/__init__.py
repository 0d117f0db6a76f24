"""Speed and memory benchmarks. Run `python -m benchmarks --help` from the project's root."""
