"""From a graph as it is sent to primitives that are ready for any backend."""
