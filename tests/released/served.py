"""The surface that a running server shows: ops, routes, metrics and error codes."""

import json
import re

from prometheus_client.parser import text_string_to_metric_families

from tests.support import wait_until

GRAPH = {
    "inputs": {"x": {"dtype": "float32", "shape": ["rows"]}},
    "nodes": [{"op": "neg", "inputs": {"x": "x"}, "outputs": ["y"]}],
    "outputs": ["y"],
}
MISTAKES = [
    ("POST", "/v1/ops/add", "{"),
    ("POST", "/v1/ops/add", "{}"),
    ("POST", "/v1/ops/sequence_mask", '{"inputs": {"lengths": [1099511627776]}}'),
    ("POST", "/v1/ops/absent", "{}"),
    ("GET", "/v1/absent", ""),
    ("DELETE", "/v1/ops", ""),
    ("DELETE", "/v1/graphs/released/versions/1", ""),
]


def _alternatives(schema, components):
    if "$ref" in schema:
        return _alternatives(components[schema["$ref"].rpartition("/")[2]], components)
    inner = schema.get("anyOf") or schema.get("oneOf")
    return [found for item in inner for found in _alternatives(item, components)] if inner else [schema]


def _choices(schema, components):
    return [json.dumps(word) for item in _alternatives(schema, components) for word in item.get("enum", [])]


def _ops(http):
    found = {}
    for op in http.get("/v1/ops").json()["ops"]:
        inputs = [spec["name"] + "[]" * spec["list"] + "=null" * spec["optional"] for spec in op["inputs"]]
        attrs = [spec["name"] + f"={json.dumps(spec['default'])}" * (not spec["required"]) for spec in op["attrs"]]
        has = [
            *(f"the input {spec['name']}" for spec in op["inputs"]),
            *(f"the input {spec['name']}" for spec in op["attrs"] if spec["as_input"]),
            *(f"the attr {spec['name']}" for spec in op["attrs"]),
            *(f"{spec['name']} {word}" for spec in op["attrs"] for word in _choices(spec["schema"], {})),
            *(f"output {i} {spec['name']}{'[]' * spec['list']}" for i, spec in enumerate(op["outputs"])),
            *["gradients"] * op["differentiable"],
        ]
        found[f"op {op['name']}"] = {"takes": ["*", *inputs, *attrs], "has": has}
    return found


def _objects(place, schemas, components, depth=0):
    """The place of each object in a body, its fields, and those of them that every form of it requires."""
    forms = [form for schema in schemas for form in _alternatives(schema, components)]
    objects, fields = [form for form in forms if "properties" in form], {}
    for form in objects:
        for name, schema in form["properties"].items():
            fields.setdefault(name, []).append(schema)
    if objects:
        yield place, fields, set.intersection(*(set(form.get("required", ())) for form in objects))
    items = [form[key] for form in forms for key in ("items", "additionalProperties") if type(form.get(key)) is dict]
    for step, inner in [("[]", items), *((f".{name}", inner) for name, inner in fields.items())]:
        if inner and depth < 8:  # A nested list's schema refers to itself.
            yield from _objects(place + step, inner, components, depth + 1)


def _json_schemas(message):
    return [form.get("schema", {}) for media, form in message.get("content", {}).items() if media == "application/json"]


def _route(name, operation, components):
    query = [
        p["name"] + "=..." * (not p.get("required")) for p in operation.get("parameters", ()) if p["in"] == "query"
    ]
    body = operation.get("requestBody", {})
    replies = [reply for status, reply in operation["responses"].items() if status.startswith("2")]
    has = [f"a body in {media}" for media in body.get("content", ())]
    for place, fields, _ in _objects("reply", [s for reply in replies for s in _json_schemas(reply)], components):
        has += [f"{place}.{field}" for field in fields]
    found = {name: {"takes": ["*", *query], "has": has}}
    for place, fields, required in _objects("body", _json_schemas(body), components):
        found[f"{name} {place}"] = {
            "takes": ["*", *(field + "=..." * (field not in required) for field in fields)],
            "has": [
                f"{field} {word}" for field, (schema, *_) in fields.items() for word in _choices(schema, components)
            ],
        }
    return found


def _routes(http):
    document = http.get("/openapi.json").json()
    found = {f"route GET {page}": {} for page in ("/docs", "/openapi.json") if http.get(page).is_success}
    for path, operations in document["paths"].items():
        if re.fullmatch(r"/v1/ops/\w+", path) and path != "/v1/ops/add":  # They differ only as their ops do.
            continue
        for method, operation in operations.items():
            name = f"route {method.upper()} {re.sub('{.*?}', '{}', path)}"
            found |= _route(name, operation, document["components"]["schemas"])
    return found


def _errors(http):
    found = {}
    for method, path, body in MISTAKES:
        reply = http.request(method, path, content=body)
        has = [f"the status {reply.status_code}", f"the code {reply.json()['code']}", *reply.json()]
        found[f"error of {method} {path} {body}".strip()] = {"has": has}
    return found


def _metrics(http):
    def families():
        listed = list(text_string_to_metric_families(http.get("/metrics").text))
        return any("released" in s.labels.values() for family in listed for s in family.samples) and listed

    return {
        f"metric {family.name}": {
            "has": [
                f"the type {family.type}",
                *sorted({f"the label {label}" for sample in family.samples for label in sample.labels}),
            ]
        }
        for family in wait_until(families)
    }


def surface(http):
    """A metric shows its labels only once it has a sample, so calls come first."""
    http.put("/v1/graphs/released", json={"graph": GRAPH, "options": {"batch": True}}).raise_for_status()
    for _ in range(2):
        http.post("/v1/ops/neg", json={"inputs": {"x": 1}}).raise_for_status()
        http.post("/v1/graphs/released/run", json={"inputs": {"x": [1]}}).raise_for_status()
    return _ops(http) | _routes(http) | _errors(http) | _metrics(http)
