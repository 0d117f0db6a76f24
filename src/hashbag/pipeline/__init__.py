"""`hashbag.prefetch`: later batches are loaded and planned while the current one trains."""
