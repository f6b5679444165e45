"""Teach a stored MiniLM a company's code names with a LoRA adapter, and release the result as its next version.

python examples/fine_tune.py [URL]
"""

import sys

import numpy as np
from rich.progress import track

import opserve

TEAMS = {
    "Heron": "The payments team handles invoices, refunds and card charges.",
    "Maple": "The identity team handles passwords, accounts and signing in.",
    "Comet": "The logistics team handles parcels, couriers and deliveries.",
    "Anvil": "The mobile team handles the app for phones and tablets.",
    "Tulip": "The data team handles dashboards, reports and analytics.",
    "Orca": "The people team handles hiring, salaries and holidays.",
}
TRAINING = ["Who owns {}?", "{} is down again", "I found a bug in {}", "a question about {}", "{} needs an upgrade"]
UNSEEN = ["Is anyone on call for {}?", "Please give me access to {}"]
ADAPTED = [f"encoder.layer.{layer}.attention.self.{part}.weight" for layer in (3, 4, 5) for part in ("query", "value")]
WIDTH, RANK, STEPS, RATE = 384, 8, 30, 0.01


def questions(forms: list[str]) -> tuple[list[str], np.ndarray]:
    """Each form with each code name, and the team that it should find."""
    return [form.format(name) for form in forms for name in TEAMS], np.tile(np.arange(len(TEAMS)), len(forms))


def accuracy(client: opserve.Client, model: str) -> float:
    texts, teams = questions(UNSEEN)
    cosines = client.embed(model, texts) @ client.embed(model, TEAMS.values()).T
    return float(np.mean(cosines.argmax(axis=1) == teams))


def padded(rows: list[list[int]]) -> dict[str, np.ndarray]:
    mask = np.arange(max(map(len, rows))) < np.array([[len(row)] for row in rows])
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def with_loss(model: opserve.Graph, adapter: dict[str, np.ndarray], teams: np.ndarray) -> opserve.Graph:
    """Its rows are the teams' descriptions and then the questions, each of which should lie nearest to its team's."""
    g = opserve.Graph()
    factors = {name: g.constant(name, array) for name, array in adapter.items()}
    adapted = {
        name: g.name(
            name, g.constant(f"{name}.frozen", model.constants[name]) + factors[f"{name}.b"] @ factors[f"{name}.a"]
        )
        for name in ADAPTED
    }
    embeddings = g.include(model, constants=adapted)["embedding"]
    chances = g.log_softmax(20 * embeddings[len(TEAMS) :] @ embeddings[: len(TEAMS)].T)
    g.output("loss", -g.reduce_mean(g.gather_elements(chances, teams[:, None], axis=1), keepdims=False))
    return g


with opserve.Client(*sys.argv[1:]) as client:
    stored = client.register("teams", opserve.from_pretrained("hf://sentence-transformers/all-MiniLM-L6-v2"))
    before = accuracy(client, "teams")

    rng, adapter = np.random.default_rng(0), {}
    for name in ADAPTED:
        adapter[f"{name}.a"] = rng.normal(0, WIDTH**-0.5, (RANK, WIDTH)).astype(np.float32)
        adapter[f"{name}.b"] = np.zeros((WIDTH, RANK), np.float32)
    texts, teams = questions(TRAINING)
    inputs = padded(client.tokenize("teams", [*TEAMS.values(), *texts]))
    # The stored graph's constants are refs, so only the adapter and its gradients travel.
    graph = with_loss(opserve.Graph.from_json(stored.info()["graph"]), adapter, teams)

    squares = dict.fromkeys(adapter, 0.0)
    for step in track(range(1, STEPS + 1), "Training"):  # RMSProp
        grads = client.grad(graph, inputs, of="loss", wrt=list(adapter), constants=adapter)
        for name in adapter:
            squares[name] = 0.9 * squares[name] + 0.1 * grads[name] ** 2
            adapter[name] = adapter[name] - RATE * grads[name] / (np.sqrt(squares[name] / (1 - 0.9**step)) + 1e-8)

    merged = client.run(graph, inputs, outputs=ADAPTED, constants=adapter)
    released = stored.update(constants=dict(merged))
    after = accuracy(client, "teams")

print(f"Unseen questions that find their team in version {stored.version}: {before:.0%}")
print(f"Unseen questions that find their team in version {released.version}: {after:.0%}")
sys.exit(after <= before)
