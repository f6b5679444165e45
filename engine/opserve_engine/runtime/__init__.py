"""A compiled graph, and the calls that are bound to it and run."""
