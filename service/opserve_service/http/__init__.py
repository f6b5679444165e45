"""HTTP: connections, keys, routing, bodies and replies. It knows nothing of tensors."""
