"""The table modules, and what joins them to autograd."""
