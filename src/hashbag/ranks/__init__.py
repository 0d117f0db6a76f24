"""Tables that are sharded over ranks: the collectives that join the exchange's native stages."""
