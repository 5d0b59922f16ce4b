"""Run a model's own Python on each rank's batch, with its weights sharded and gathered as they are read."""
