"""torch optimizers that step with a flat gradient, for the server and for training alone."""
