"""The files that runs and clients keep."""
