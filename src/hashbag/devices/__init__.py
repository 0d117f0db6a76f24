"""Tables under a model on an accelerator. Nothing here runs for a model on the CPU."""
