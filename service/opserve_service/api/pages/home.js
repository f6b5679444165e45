// Shows /v1/overview, and a form for the chosen model's task.

const REFRESH_MS = 2000;
const RATE_MS = 10_000; // rates are taken over this long

let readings = [];
let refreshes = 0;
const trials = new Map(); // by name and task, so that a chat is still there after another model was tried

const count = (number) => number.toLocaleString("en", {maximumFractionDigits: 1});
const score = (number) => number.toFixed(4);

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
  return `${count(bytes / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

async function answered(reply) {
  if (reply.ok) return reply;
  const {error} = await reply.json();
  throw new Error(error.message ?? error);
}

async function post(url, body, signal) {
  const headers = body instanceof FormData ? {} : {"content-type": JSON_TYPE};
  return answered(await request(url, {method: "POST", headers, body, signal}));
}

// The models and their load

const facts = (named) =>
  Object.entries(named).map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value)));

/** Leaves what has not changed alone, so that text can be selected and a screen reader keeps its place. */
function update(parent, children) {
  if (parent.children.length !== children.length) return parent.replaceChildren(...children);
  children.forEach((child, at) => child.isEqualNode(parent.children[at]) || parent.children[at].replaceWith(child));
}

function counted({name, load}, counter) {
  const before = readings[0].models.find((model) => model.name === name)?.load?.[counter] ?? 0;
  const seconds = (readings.at(-1).time - readings[0].time) / 1000;
  const rate = load[counter] > before && ` (${count((load[counter] - before) / seconds)}/s)`;
  return [count(load[counter]), rate && element("small", {}, rate)];
}

function showModel(model) {
  const {name, version, task, precision, disk_bytes, memory_bytes, load} = model;
  const known = {
    Precision: precision ?? "no weights",
    "On disk": size(disk_bytes ?? 0),
    "In memory": memory_bytes === null ? "not loaded" : size(memory_bytes),
    ...(load && {Requests: counted(model, "requests")}),
    ...(load && task && {"Tokens read": counted(model, "input_tokens")}),
    ...(load && ["generate", "transcribe"].includes(task) && {"Tokens written": counted(model, "output_tokens")}),
  };
  const title = [element("b", {}, name), " ", element("small", {}, `${task ?? "graph"} · version ${version}`)];
  return element("li", {}, title, element("dl", {}, facts(known)));
}

function show({version, devices, load, models}) {
  byId("version").textContent = `${version} · ${devices.join(", ")}`;
  update(byId("load"), facts(!load ? {Load: "Only an admin key shows it."} : {
    "Requests now": count(load.requests_in_flight),
    "Texts being written": `${load.sequences_running}, and ${load.sequences_waiting} waiting`,
    "KV cache": `${size(load.kv_cache_used_bytes)} of ${size(load.kv_cache_budget_bytes)}`,
    Memory: size(load.memory_resident_bytes),
  }));
  update(byId("models"), models.map(showModel));
  const chosen = byId("chosen").value || models.find(({task}) => task === "generate")?.name;
  update(byId("chosen"), models.map(({name, task}) => new Option(`${name} (${task ?? "graph"})`, name)));
  if (models.some(({name}) => name === chosen)) byId("chosen").value = chosen;
  byId("empty").hidden = models.length > 0;
  byId("try").hidden = !models.length;
  byId("data").hidden = false;
  if (models.length) showTrial();
}

function showTrial() {
  const model = readings.at(-1).models.find(({name}) => name === byId("chosen").value);
  const id = `${model.name} ${model.task} ${Object.keys(model.inputs)}`;
  const trial = model.task && model.inputs.pixels ? imageTrial : TRIALS[model.task?.split("_")[0]] ?? graphTrial;
  if (!trials.has(id)) trials.set(id, element("div", {}, trial(model)));
  if (!trials.get(id).isConnected) byId("trial").replaceChildren(trials.get(id));
}

/** It goes on until the key is refused, or a newer key starts its own round. */
async function keepRefreshing() {
  const round = ++refreshes;
  readings = [];
  for (; round === refreshes; await new Promise((resolve) => setTimeout(resolve, REFRESH_MS))) {
    if (document.hidden && readings.length) continue;
    try {
      const reply = await request("v1/overview");
      if (round !== refreshes) return;
      if (reply.status === 401) return forget();
      const reading = {...(await (await answered(reply)).json()), time: performance.now()};
      readings = [...readings.filter(({time}) => time > reading.time - RATE_MS), reading];
      show(reading);
      say("");
    } catch (error) {
      say(`The server's state cannot be read: ${error.message}`, "failed");
    }
  }
}

function forget() {
  trials.clear();
  for (const id of ["version", "load", "models", "chosen", "trial"]) byId(id).replaceChildren();
  byId("data").hidden = true;
  askForKey();
}

// Trying a generator

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let piece, rest = ""; !(piece = await reader.read()).done; ) {
    const whole = (rest + piece.value).split("\n\n");
    rest = whole.pop();
    for (const event of whole.filter((event) => event.startsWith("data: {"))) {
      const data = JSON.parse(event.slice("data: ".length));
      if (data.error) throw new Error(data.error.message);
      yield data;
    }
  }
}

function chatTrial({name}) {
  let messages = [];
  const log = element("div", {role: "log", ariaLabel: "The chat"});
  const box = element("textarea", {required: true, rows: 2, onkeydown: sendOnEnter});
  const isPlain = element("input", {type: "checkbox"});
  const turn = (role, ...content) => element("div", {className: `turn ${role}`}, element("small", {}, role), content);

  function sendOnEnter(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    box.form.requestSubmit();
  }

  async function call(signal, status) {
    const [history, content] = [messages, box.value];
    const [url, prompt] = isPlain.checked
      ? ["v1/completions", {prompt: content}]
      : ["v1/chat/completions", {messages: [...history, {role: "user", content}]}];
    const body = {model: name, ...prompt, stream: true, stream_options: {include_usage: true}};
    const reply = await post(url, JSON.stringify(body), signal); // a message that is refused stays in its box
    const [started, thought, said] = [performance.now(), new Text(), new Text()];
    const reasoning = element("details", {hidden: true}, element("summary", {}, "Reasoning"), thought);
    const answer = turn("assistant", reasoning, said);
    log.append(turn("user", content), answer);
    if (box.value === content) box.value = "";
    status.textContent = "Writing…";
    answer.ariaBusy = "true"; // a screen reader then says it once, when it is whole
    let cut = "";
    try {
      for await (const {choices: [choice], usage} of events(reply)) {
        const isFollowing = status.getBoundingClientRect().bottom <= innerHeight + 1;
        said.appendData(choice?.delta?.content ?? choice?.text ?? "");
        thought.appendData(choice?.delta?.reasoning_content ?? "");
        reasoning.hidden = !thought.length;
        if (choice?.finish_reason === "length") cut = " · cut at the length limit";
        if (usage) {
          const rate = count((1000 * usage.completion_tokens) / (performance.now() - started));
          status.textContent = `${count(usage.completion_tokens)} tokens · ${rate} a second${cut}`;
        }
        if (isFollowing) status.scrollIntoView({block: "nearest"});
      }
    } finally {
      answer.ariaBusy = "false";
      if (prompt.messages) history.push({role: "user", content}, {role: "assistant", content: said.data});
    }
  }

  function startAgain() {
    messages = [];
    log.replaceChildren();
    box.focus();
  }

  const fields = [
    element("label", {}, "Message ", element("small", {}, "Enter sends, and Shift+Enter starts a line."), box),
    element("label", {}, isPlain, "Continue it as plain text, for a model that has no chat template"),
  ];
  return [log, callForm(fields, "Send", call, element("button", {type: "button", onclick: startAgain}, "New chat"))];
}

// Trying speech

function clock(seconds) {
  const [hours, ...rest] = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map(Math.floor);
  return (hours ? `${hours}:` : "") + rest.map((part) => String(part).padStart(2, "0")).join(":");
}

function speechTrial({name}) {
  const file = element("input", {type: "file", name: "file", accept: "audio/*,video/*", required: true});
  const language = element("input", {name: "language", autocomplete: "off", placeholder: "Detected"});
  const translates = element("input", {type: "checkbox"});
  const output = element("div", {role: "region", ariaLabel: "Result"});

  async function call(signal, status) {
    const [form, started, shown] = [new FormData(file.form), performance.now(), table(["Time", "Text"], [])];
    Object.entries({model: name, response_format: "verbose_json", stream: true}).forEach((field) => form.set(...field));
    output.replaceChildren();
    const reply = await post(`v1/audio/${translates.checked ? "translations" : "transcriptions"}`, form, signal);
    output.append(shown);
    status.textContent = "Writing…";
    for await (const event of events(reply)) {
      if (event.type === "transcript.text.delta") {
        shown.tBodies[0].append(...(event.segments ?? []).map(({start, text}) => row("td", [clock(start), text.trim()])));
        continue;
      }
      if (!event.text) output.replaceChildren("No speech was found.");
      const took = `${count(event.duration)} s in ${count((performance.now() - started) / 1000)} s`;
      status.textContent = event.text ? `${event.language} · ${took}` : took;
    }
  }

  const fields = [
    element("label", {}, "Audio or video file", file),
    element("label", {}, "Language ", element("small", {}, "such as en or German"), language),
    element("label", {}, translates, "Translate it into English"),
  ];
  return [callForm(fields, "Transcribe", call), output];
}

// Trying the other tasks

const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));

function table(heads, rows) {
  return element("table", {}, element("thead", {}, row("th", heads)), element("tbody", {}, rows.map((cells) => row("td", cells))));
}

/** `examples` has a box or its text, by its label. `run` is given a way to post, and what the boxes then hold. */
function boxTrial(examples, run, className = "") {
  const boxes = Object.values(examples).map((value) => {
    if (value instanceof Element) return value;
    return element("textarea", {className, value, required: true, rows: Math.min(value.split("\n").length + 1, 10)});
  });
  const output = element("div", {role: "region", ariaLabel: "Result"});

  async function call(signal, status) {
    const started = performance.now();
    output.replaceChildren();
    output.append(await run((url, body) => post(url, body, signal), ...boxes.map(({files, value}) => (files ? [...files] : value))));
    status.textContent = `${count(performance.now() - started)} ms`;
  }

  return [callForm(Object.keys(examples).map((label, at) => element("label", {}, label, boxes[at])), "Run", call), output];
}

const textTrial = (url, examples, bodyOf, showResult) => ({name}) =>
  boxTrial(examples, async (send, ...texts) => {
    const body = bodyOf(...texts);
    return showResult(await (await send(url, JSON.stringify({model: name, ...body}))).json(), body);
  });

const lines = (text) => text.split("\n").filter((line) => line.trim());

/** A dense or a sparse vector, as its values by their index. */
const entries = (vector) => new Map(vector.indices?.map((index, at) => [index, vector.values[at]]) ?? vector.entries());
const dot = (a, b) => [...a].reduce((sum, [index, value]) => sum + value * (b.get(index) ?? 0), 0);
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b) || 1);

function showEmbeddings({data}, {input}, kind = "Text") {
  const texts = data.map(({embedding}) => (Array.isArray(embedding[0]) ? embedding : [embedding]).map(entries));
  // With a vector for each token, each of the first text's takes its best match.
  const likeness = (text) => texts[0].reduce((sum, a) => sum + Math.max(...text.map((b) => cosine(a, b))), 0) / texts[0].length;
  const shape = (text) => (text.length > 1 ? `${text.length} × ` : "") + text[0].size;
  return table([kind, "Values", "Similarity to the first"], texts.map((text, at) => [input[at], shape(text), score(likeness(text))]));
}

const showLabels = ({data: [{labels}]}) => table(["Label", "Score"], labels.map((each) => [each.label, score(each.score)]));

const asImage = (file) => new Promise((resolve, reject) => {
  const reader = Object.assign(new FileReader(), {onload: () => resolve({image: reader.result}), onerror: () => reject(reader.error)});
  reader.readAsDataURL(file);
});

/** A model that also reads text, as CLIP does, scores labels of the reader's own. */
function imageTrial({name, task, inputs}) {
  const compares = task !== "classify" && !inputs.input_ids;
  const boxes = {
    [compares ? "Images, to compare with the first" : "Image"]: element("input", {type: "file", accept: "image/*", required: true, multiple: compares}),
    ...(inputs.input_ids && {"Labels, one on each line": "cat\ndog\ncar\nlandscape"}),
  };
  return boxTrial(boxes, async (send, files, labels) => {
    const input = await Promise.all(files.map(asImage));
    const body = {model: name, input, ...(!compares && {top_k: 10, candidate_labels: labels && lines(labels)})};
    const reply = await (await send(compares ? "v1/embeddings" : "v1/classify", JSON.stringify(body))).json();
    return compares ? showEmbeddings(reply, {input: files.map((file) => file.name)}, "Image") : showLabels(reply);
  });
}

function graphTrial({name, inputs}) {
  const tensors = Object.entries(inputs).map(([input, {dtype, shape: sizes}]) => {
    const shape = (sizes ?? []).map((size) => (Number.isInteger(size) ? size : 1));
    const data = Array(Math.min(shape.reduce((a, b) => a * b, 1), MOST_SHOWN)).fill(dtype === "bool" || 1);
    return [input, {dtype, shape, data}];
  });
  const example = indented(JSON.stringify({inputs: Object.fromEntries(tensors)}));
  return boxTrial({"Body, as JSON": example}, async (send, body) => {
    const text = await (await send(`v1/graphs/${name}/run`, body)).text();
    return element("pre", {tabIndex: 0}, indented(text.slice(0, MOST_SHOWN)), text.length > MOST_SHOWN && "…");
  }, "json");
}

// By the first word of a task, so that embed_sparse is tried as embed is.
const TRIALS = {
  generate: chatTrial,
  transcribe: speechTrial,
  embed: textTrial(
    "v1/embeddings",
    {"Texts, one on each line": "A cat sleeps on the sofa.\nThe kitten naps on a couch.\nInterest rates rose in May."},
    (texts) => ({input: lines(texts)}),
    showEmbeddings,
  ),
  rerank: textTrial(
    "v1/rerank",
    {Query: "How do bees make honey?", "Documents, one on each line": "Bees live in hives.\nHoney is nectar that bees have dried.\nThe bus leaves at nine."},
    (query, documents) => ({query, documents: lines(documents)}),
    ({results}, {documents}) => table(["Document", "Score"], results.map((rank) => [documents[rank.index], score(rank.relevance_score)])),
  ),
  classify: textTrial(
    "v1/classify",
    {Text: "I did not expect to enjoy this film so much."},
    (input) => ({input, top_k: 10}),
    showLabels,
  ),
  tag: textTrial(
    "v1/classify",
    {Text: "Marie Curie moved from Warsaw to Paris."},
    (input) => ({input}),
    ({data: [{entities}]}) => entities.length
      ? table(["Text", "Label", "Score"], entities.map((each) => [each.text, each.label, score(each.score)]))
      : "No entity was found.",
  ),
};

byId("chosen").addEventListener("change", showTrial);
withEachKey(keepRefreshing);
