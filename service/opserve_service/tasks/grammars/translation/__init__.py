"""Turns a JSON schema into a grammar, and validates text. A caller decides how long that takes, so it runs in a
sandbox, and imports nothing of the server's."""
