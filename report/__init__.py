"""A run's results in words, plots and pages."""
