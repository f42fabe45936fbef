"""The endpoints, and the batching of their requests."""
