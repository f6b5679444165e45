// What both pages need. Every URL is relative, so any path prefix works.

const JSON_TYPE = "application/json";
const MOST_SHOWN = 200_000; // characters of a reply

let key = ""; // as it was last submitted, so that no call sends half of one

const byId = (id) => document.getElementById(id);

/** `append` makes text of a string, so nothing that the server sends can become markup. */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat(Infinity).filter(Boolean));
  return made;
}

/** A line for each field. It works on the text, as parsing would round large integers. */
function indented(json) {
  const open = [];
  const newLine = () => "\n" + "  ".repeat(open.filter((bracket) => bracket === "{").length);
  return json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|\{\}|[{}[\],:]/g, (token) => {
    if (token === "{" || token === "[") open.push(token);
    if (token === "}" || token === "]") open.pop();
    if (token === "{" || (token === "," && open.at(-1) === "{")) return token + newLine();
    if (token === "," || token === ":") return token + " ";
    return token === "}" ? newLine() + token : token;
  });
}

function request(url, {headers, ...options} = {}) {
  if (key) headers = {...headers, authorization: `Bearer ${key}`};
  return fetch(url, {...options, headers, cache: "no-store"});
}

function say(textContent, className = "") {
  if (byId("status").textContent !== textContent) Object.assign(byId("status"), {textContent, className});
}

function askForKey() {
  byId("unlock").hidden = false;
  byId("key").focus();
  say(key ? "That is not one of this server's keys." : "This server needs an API key.", "failed");
}

/** A browser cannot send a key for a page itself, so a page is open to all, and loads its data now and with each key. */
function withEachKey(load) {
  byId("unlock").addEventListener("submit", (event) => {
    event.preventDefault();
    key = byId("key").value.trim();
    load();
  });
  addEventListener("pagehide", () => { // or Back would bring the page again, with its key
    byId("unlock").reset();
    key = "";
  });
  load();
}

/** A form that makes one call at a time, which can be stopped. `call` may write in the line of status. */
function callForm(fields, action, call, ...buttons) {
  const send = element("button", {}, action);
  const stop = element("button", {type: "button", hidden: true}, "Stop");
  const status = element("p", {role: "status"});

  async function onsubmit(event) {
    event.preventDefault();
    if (!stop.hidden) return;
    const running = new AbortController();
    Object.assign(stop, {hidden: false, onclick: () => running.abort()});
    Object.assign(status, {className: "", textContent: "Waiting…"});
    try {
      await call(running.signal, status);
    } catch (error) {
      const failure = {className: "failed", textContent: `The call failed: ${error.message}`};
      Object.assign(status, running.signal.aborted ? {textContent: "Stopped."} : failure);
    }
    if (document.activeElement === stop) send.focus();
    stop.hidden = true;
  }

  return element("form", {onsubmit}, fields, element("div", {className: "row"}, send, stop, buttons), status);
}

