"""The pages at / and /docs, and a page of another origin, used as a person would use them."""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

import opserve
from tests.generation.helpers import push_llama
from tests.support import Server, wait_until
from tests.support.models import write_bert

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module")
def other_origins(tmp_path_factory):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("site"))
    sites = [HTTPServer(("127.0.0.1", 0), handler) for _ in range(2)]
    for site in sites:
        threading.Thread(target=site.serve_forever, daemon=True).start()
    return [f"http://127.0.0.1:{site.server_port}" for site in sites]


@pytest.fixture(scope="module")
def served(tmp_path_factory, other_origins):
    root = tmp_path_factory.mktemp("pages")
    (root / "keys").write_text("app infer app-key\n")
    flags = "--api-key", "admin-key", "--key-file", root / "keys", "--allowed-origins", other_origins[0]
    with Server(*flags, data_dir=root / "store") as server, opserve.Client(server.url, api_key="admin-key") as client:
        push_llama(
            client, root, precision="int8", generation={"do_sample": False, "eos_token_id": [*range(1, 256, 16)]}
        )
        for task in "embed", "rerank", "classify", "tag":
            client.register(task, opserve.from_pretrained(write_bert(root / task, task)))
        graph = opserve.Graph()
        graph.output("y", graph.input("x", "float32", ["rows", 2]) * np.float32([3, 5]))
        client.register("scale", graph)
        yield server


class Page:
    def __init__(self, browser, url, key=None):
        self.browser = browser
        browser.get(url)
        if key:
            self.wait_for("needs an API key")
            self.press(key, Keys.ENTER)  # the box has the focus

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)"
        return self.browser.execute_script(script, selector)

    def text(self):
        return self.all("body")[0].text

    def wait_for(self, text):
        wait_until(lambda: text in self.text(), 20)

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def run(self, model, *texts):
        self.wait_for("Try a model")
        Select(self.all("#chosen")[0]).select_by_value(model)
        for box, text in zip(self.all("#trial textarea"), texts, strict=False):
            box.clear()
            box.send_keys(text)
        self.all("#trial button")[0].click()
        wait_until(lambda: self.texts("#trial [role=status]")[0] not in ("", "Waiting…", "Writing…"), 20)
        return self.texts("#trial td")


@pytest.fixture(autouse=True)
def no_script_fails(browser):
    yield
    assert [line for line in browser.get_log("browser") if line["source"] != "network"] == []


def test_a_server_with_no_key_and_no_model_says_what_to_do(browser, server):
    page = Page(browser, server.url)
    page.wait_for("There are none yet")
    assert "API key" not in page.text()


def test_nothing_is_shown_but_what_the_key_allows(browser, served):
    page = Page(browser, served.url, "wrong")
    page.wait_for("not one of this server's keys")
    assert "llama" not in browser.page_source

    def use(key):
        page.all("#key")[0].clear()
        page.all("#key")[0].send_keys(key, Keys.ENTER)

    use("app-key")
    page.wait_for("Only an admin key")
    assert page.texts("#models b") == ["classify", "embed", "llama", "rerank", "tag"]
    assert "Requests" not in page.text()
    use("admin-key")
    page.wait_for("KV cache")
    assert "scale" in page.texts("#models b")
    assert page.texts("#models li:nth-child(3) dd")[0] == "int8"
    use("wrong")
    page.wait_for("not one of this server's keys")
    assert "llama" not in browser.page_source


def test_a_chat_by_keyboard_alone_keeps_its_turns_and_moves_the_load(browser, served):
    page, messages = Page(browser, served.url, "admin-key"), []
    page.wait_for("Try a model")
    page.press(Keys.TAB * 3)
    for content in MARKUP, "again":
        page.press(content, Keys.ENTER)
        messages.append({"role": "user", "content": content})
        wait_until(lambda: len(page.all(".user")) > len(messages) // 2 and not page.all("[aria-busy=true]"), 20)
        reply = served.http.post("/v1/chat/completions", json={"messages": messages}).json()
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    shown = [text.replace("Reasoning", "", 1) for text in page.texts(".turn")]
    assert shown == [message["role"] + message["content"] for message in messages]
    assert all(message["content"] for message in messages)
    assert not page.all("#trial img, #trial b")
    written = served.metric("opserve_output_tokens_total", graph="llama")
    wait_until(lambda: page.texts("#models li:nth-child(3) dd")[-1].split()[0] == f"{written:,.0f}", 20)


def test_each_task_shows_the_servers_own_result_as_text(browser, served):
    page, texts = Page(browser, served.url, "admin-key"), ["the cat", MARKUP]

    def post(route, **body):
        return served.http.post(f"/v1/{route}", json=body).json()

    a, b = (np.array(each["embedding"]) for each in post("embeddings", input=texts)["data"])
    cosine = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
    assert page.run("embed", "\n".join(texts)) == [texts[0], "32", "1.0000", MARKUP, "32", f"{cosine:.4f}"]
    ranks = post("rerank", query="cat", documents=texts)["results"]
    cells = [cell for rank in ranks for cell in (texts[rank["index"]], f"{rank['relevance_score']:.4f}")]
    assert page.run("rerank", "cat", "\n".join(texts)) == cells
    labels = post("classify", model="classify", input="the cat")["data"][0]["labels"]
    assert page.run("classify", "the cat")[::2] == [each["label"] for each in labels]
    entities = post("classify", model="tag", input=MARKUP)["data"][0]["entities"]
    assert page.run("tag", MARKUP)[::3] == [each["text"] for each in entities] != []
    assert not page.all("#trial img, #trial b")
    page.run("scale")
    assert '"data": [3.0, 5.0]' in page.text()
    page.run("classify", "cat " * 100)
    assert "truncate" in page.texts("#trial .failed")[0]


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_a_page_fits_a_phone(browser, served, path):
    phone = {"width": 320, "height": 640, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    page = Page(browser, served.url + path, "admin-key")
    page.run("embed", "x" * 200) if path == "/" else page.wait_for(" routes")
    width = browser.execute_script("return document.documentElement.scrollWidth")
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert width == 320


def test_the_docs_page_sends_a_call(browser, served):
    page = Page(browser, f"{served.url}/docs", "admin-key")
    page.wait_for(" routes")
    page.all("#filter")[0].send_keys("GET /v1/info")
    page.all(".route:not([hidden]) > summary")[0].click()
    wait_until(lambda: page.all(".route button"), 20)[0].click()
    page.wait_for('"max_body_bytes"')


def test_only_a_page_of_an_allowed_origin_can_stream_a_chat(browser, served, other_origins):
    script = """
        const body = JSON.stringify({messages: [{role: "user", content: "hi"}], max_tokens: 2, stream: true});
        const headers = {authorization: "Bearer app-key", "content-type": "application/json", "x-request-id": "mine"};
        const read = async (reply) => `${reply.headers.get("x-request-id")} ${(await reply.text()).trim().slice(-6)}`;
        return fetch(arguments[0], {method: "POST", headers, body}).then(read, String);
    """
    results = []
    for origin in other_origins:
        browser.get(origin)
        results.append(browser.execute_script(script, f"{served.url}/v1/chat/completions"))
    browser.get_log("browser")  # it has the refusal
    assert results == ["mine [DONE]", "TypeError: Failed to fetch"]
