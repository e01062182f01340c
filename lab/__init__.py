"""Tools for experiments: attacks, and ways to share data out among parties."""
