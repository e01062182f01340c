"""What the server and its clients both use to measure membership leakage."""
