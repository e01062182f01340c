"""What is learned: models, losses and metrics, and how they are run."""
