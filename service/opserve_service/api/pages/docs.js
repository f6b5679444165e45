// Shows openapi.json, and sends the calls that its reader tries.

const RULES = {
  minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<", pattern: "matches",
  minItems: "length ≥", maxItems: "length ≤", minLength: "length ≥", maxLength: "length ≤",
};

let schemas = {};
let topics = [];

/** Its content is made when it is first opened, since there are hundreds and a schema may contain itself. */
function disclosure(className, title, content) {
  const details = element("details", {className}, element("summary", {}, title));
  details.addEventListener("toggle", () => details.append(element("div", {}, content())), {once: true});
  return details;
}

function prose(text = "") {
  const withCode = (words) => words.split("`").map((piece, at) => (at % 2 ? element("code", {}, piece) : piece));
  return text.split("\n\n").filter(Boolean).map((words) => element("p", {}, withCode(words)));
}

// Schemas

const nameOf = (schema) => schema.$ref?.split("/").pop();
const resolved = (schema) => schemas[nameOf(schema)] ?? schema;
const choicesOf = (schema) => schema.anyOf ?? schema.oneOf;
const memberOf = (schema) => [schema.items, schema.additionalProperties].find((part) => part instanceof Object);

function typeOf(schema) {
  const values = "const" in schema ? [schema.const] : schema.enum;
  const choices = values?.map((value) => JSON.stringify(value)) ?? choicesOf(schema)?.map(typeOf);
  if (choices) return choices.join(" | ");
  if (schema.prefixItems) return `[${schema.prefixItems.map(typeOf).join(", ")}]`;
  const member = memberOf(schema);
  if (member) return schema.items ? `list<${typeOf(member)}>` : `map<${typeOf(member)}>`;
  return nameOf(schema) ?? [schema.type ?? "any"].flat().join(" | ");
}

function rulesOf(schema) {
  const rules = Object.keys(RULES).filter((rule) => rule in schema).map((rule) => `${RULES[rule]} ${schema[rule]}`);
  if (schema.default != null) rules.unshift(`default ${JSON.stringify(schema.default)}`);
  return [...rules, ...(choicesOf(schema) ?? []).flatMap(rulesOf)];
}

/** The types within a schema that have more to show. */
function partsOf(schema) {
  if (schema.$ref || schema.properties) return [schema];
  return (choicesOf(schema) ?? [memberOf(schema)].filter(Boolean)).flatMap(partsOf);
}

function showParts(schema) {
  const parts = new Map(partsOf(schema).map((part) => [nameOf(part) ?? part, part]));
  return [...parts.values()].map((part) => disclosure("part", nameOf(part) ?? "Fields", () => showSchema(part)));
}

function showSchema(given) {
  const schema = resolved(given);
  if (!schema.properties) return [element("p", {}, element("small", {}, typeOf(schema))), showParts(schema)];
  const fields = Object.entries(schema.properties).map(([name, field]) => {
    const facts = [typeOf(field), schema.required?.includes(name) && "required", ...rulesOf(field)].filter(Boolean);
    return [
      element("dt", {}, element("code", {}, name), " ", element("small", {}, facts.join(" · "))),
      element("dd", {}, prose(field.description), showParts(field)),
    ];
  });
  return [prose(schema.description), fields.length ? element("dl", {}, fields) : element("p", {}, "No fields.")];
}

/** Its own example, or else a value with just what it requires. */
function exampleOf(given) {
  const schema = resolved(given);
  const stated = schema.examples?.[0] ?? schema.const ?? schema.default ?? schema.enum?.[0];
  if (stated !== undefined) return stated;
  if (choicesOf(schema)) return exampleOf(choicesOf(schema)[0]);
  if (schema.type === "array") return schema.items ? [exampleOf(schema.items)] : [];
  if (schema.type !== "object") return {string: "text", boolean: false}[schema.type] ?? schema.minimum ?? 1;
  return Object.fromEntries((schema.required ?? []).map((name) => [name, exampleOf(schema.properties[name])]));
}

// Calls

/** Shows a reply as it arrives, so that a stream of events can be watched. */
async function showReply(reply, status, output) {
  const type = reply.headers.get("content-type") ?? "";
  const facts = [reply.status, type, reply.headers.get("x-request-id"), reply.headers.get("server-timing")];
  status.textContent = facts.filter(Boolean).join(" · ");
  status.classList.toggle("failed", !reply.ok);
  if (!reply.body || !/^text\/|json/.test(type)) {
    status.append(reply.body ? " · not text, so not shown" : "");
    return reply.body?.cancel();
  }
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const shown = piece.value.slice(0, MOST_SHOWN - text.length);
    text += shown;
    output.hidden = false;
    output.append(shown);
    if (shown !== piece.value) {
      status.append(` · cut at ${MOST_SHOWN.toLocaleString("en")} characters`);
      return reader.cancel();
    }
  }
  if (type.includes("json")) output.textContent = indented(text);
}

function urlOf(path, parameters) {
  const query = new URLSearchParams();
  for (const {name, in: place, input} of parameters) {
    if (place === "path") path = path.replace(`{${name}}`, encodeURIComponent(input.value));
    else if (input.value) query.set(name, input.value);
  }
  return `.${path}?${query}`.replace(/\?$/, "");
}

const FORM_TYPE = "multipart/form-data";

const formInputs = (schema, typed) =>
  Object.entries(resolved(schema).properties).map(([name, {format}]) =>
    element("input", {name, ...(format === "binary" ? {type: "file", required: true} : typed)}));

function trial({method, path, operation}) {
  const typed = {autocomplete: "off", autocapitalize: "none", spellcheck: false};
  const parameters = operation.parameters.map((each) => ({
    ...each,
    input: element("input", {...typed, required: Boolean(each.required)}),
  }));
  const content = operation.requestBody?.content ?? {};
  const example = content[JSON_TYPE] && indented(JSON.stringify(exampleOf(content[JSON_TYPE].schema)));
  const json = example && element("textarea", {...typed, value: example, rows: 10});
  const fileType = Object.keys(content).find((type) => !content[type].schema);
  const file = fileType && element("input", {type: "file", required: !json});
  const parts = content[FORM_TYPE] ? formInputs(content[FORM_TYPE].schema, typed) : [];
  const output = element("pre", {hidden: true, tabIndex: 0, role: "region", ariaLabel: "Reply"});

  async function call(signal, status) {
    const [type, given] = file?.files.length ? [fileType, file.files[0]] : [JSON_TYPE, json?.value];
    const body = parts.length ? new FormData(parts[0].form) : given; // the browser gives a form its type
    const headers = {accept: JSON_TYPE, ...(given && {"content-type": type})};
    Object.assign(output, {hidden: true, textContent: ""});
    await showReply(await request(urlOf(path, parameters), {method, headers, body, signal}), status, output);
  }

  const fields = [
    parameters.map((each) => element("label", {}, `${each.name} `, element("small", {}, `in the ${each.in}`), each.input)),
    parts.map((input) => element("label", {}, input.name, input)),
    json && element("label", {}, "Body ", element("small", {}, JSON_TYPE), json),
    file && element("label", {}, json ? "Or a file " : "File ", element("small", {}, fileType), file),
  ];
  return [callForm(fields, `Send ${method}`, call), output];
}

// Routes

function showContent(title, content = {}) {
  const types = Object.keys(content);
  const schema = (content[JSON_TYPE] ?? content[FORM_TYPE])?.schema;
  if (!types.length) return [];
  return [element("h3", {}, `${title} `, element("small", {}, types.join(", "))), schema && showSchema(schema)];
}

function showRoute(route) {
  const {method, path, operation} = route;
  const {description, summary, parameters, requestBody, responses} = operation;
  const title = [
    element("b", {className: `method ${method.toLowerCase()}`}, method), " ",
    element("code", {}, path), " ",
    element("small", {}, summary),
  ];
  const fields = {
    properties: Object.fromEntries(parameters.map(({name, schema}) => [name, schema])),
    required: parameters.filter(({required}) => required).map(({name}) => name),
  };
  return disclosure("route", title, () => [
    prose(description),
    element("h3", {}, "Try it"),
    trial(route),
    parameters.length && [element("h3", {}, "Parameters"), showSchema(fields)],
    showContent("Body", requestBody?.content),
    showContent("Reply", responses[200].content),
    showContent("Error", responses.default.content),
  ]);
}

function topicsOf(paths) {
  const byTag = new Map();
  for (const [path, operations] of Object.entries(paths)) {
    for (const [method, operation] of Object.entries(operations)) {
      const [tag] = operation.tags;
      const view = showRoute({method: method.toUpperCase(), path, operation});
      const text = [method, path, tag, operation.summary, operation.description].join(" ").toLowerCase();
      byTag.set(tag, [...(byTag.get(tag) ?? []), {view, text}]);
    }
  }
  return [...byTag].map(([tag, routes]) => {
    const count = element("small", {});
    const title = element("summary", {}, element("h2", {}, tag), " ", count);
    return {routes, count, view: element("details", {className: "topic"}, title, routes.map(({view}) => view))};
  });
}

function filter() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  let total = 0;
  for (const {routes, count, view} of topics) {
    for (const route of routes) route.view.hidden = !words.every((word) => route.text.includes(word));
    const found = routes.filter((route) => !route.view.hidden).length;
    Object.assign(view, {hidden: !found, open: words.length > 0});
    count.textContent = found;
    total += found;
  }
  say(total === 1 ? "1 route" : `${total} routes`);
}

async function load() {
  say("Loading…");
  try {
    const reply = await request("openapi.json");
    if (reply.status === 401) return askForKey();
    const found = await reply.json();
    if (!reply.ok) throw new Error(found.error ?? reply.status);
    byId("version").textContent = found.info.version;
    byId("about").textContent = found.info.description;
    byId("search").hidden = false;
    if (!topics.length) { // a change of key leaves the calls that were typed as they are
      schemas = found.components.schemas;
      topics = topicsOf(found.paths);
      byId("routes").append(...topics.map(({view}) => view));
      return filter();
    }
    say(key ? "Calls now send this key." : "Calls now send no key.");
  } catch (error) {
    say(`The routes cannot be read: ${error.message}`, "failed");
  }
}

byId("filter").addEventListener("input", filter);
withEachKey(load);
