"""The soak's calls that change or list the store."""

from queue import SimpleQueue

import numpy as np

import opserve

from .kinds import is_close, is_refused, kinds_of, normal, request

WIDTH = 128


class Store:
    def __init__(self, server, client):
        self.server, self.client = server, client
        self.free_names = SimpleQueue()
        for number in range(4):
            self.free_names.put(f"model-{number}")

    def kinds(self):
        return kinds_of({self.push_and_delete: 2, self.stored_tensor: 2, self.listing: 1, self.collect: 0.1})

    def push_and_delete(self, rng):
        """Two versions of a graph with new weights, a rollback, and the end of both. Names come round again."""
        x, weights = normal(rng, 3, WIDTH), normal(rng, 2, WIDTH, WIDTH)
        name = self.free_names.get()
        try:
            versions = []
            for w in weights:
                g = opserve.Graph()
                g.output("y", g.input("x", "float32", ["rows", WIDTH]) @ w)
                versions.append(self.client.register(name, g, batch=True))
            newest = self.client.run(name, {"x": x})["y"]
            versions[0].activate()
            results = np.stack([self.client.run(name, {"x": x})["y"], newest])
            self.client.graph(name).delete()
        finally:
            self.free_names.put(name)
        return is_close(results, x.astype(np.float64) @ weights)

    def stored_tensor(self, rng):
        x = normal(rng, rng.integers(10, 10_000))
        ref = self.client.put_tensor(x)
        is_right = np.array_equal(self.client.ops.neg(ref), -x) and np.array_equal(self.client.get_tensor(ref), x)
        self.client.delete_tensor(ref)
        return is_right and is_refused(opserve.NotFound, lambda: self.client.get_tensor(ref))

    def listing(self, rng):
        lists = [("/v1/graphs", "graphs", "name"), ("/v1/models", "data", "id"), ("/v1/overview", "models", "name")]
        route, field, key = lists[rng.integers(len(lists))]
        entries = request(self.server, "GET", route).json()[field]
        return "chat" in [entry[key] for entry in entries] and not any("error" in entry for entry in entries)

    def collect(self, rng):
        """The weights of deleted graphs go, so that the disk does not fill."""
        return "removed" in request(self.server, "POST", "/v1/store/collect", json={"min_age_seconds": 120}).json()
