"""What is learned: models, losses and metrics, and how they are run."""

from fedsieve.common.task.base import Task

__all__ = ["Task"]
