"""The loop that trains, audits and retrains, and its view of the clients."""
