"""The pages' boxes for recordings and images."""

import json

import pytest
from selenium.webdriver.support.select import Select

import opserve
from tests.browser.test_pages import Page, no_script_fails  # noqa: F401
from tests.speech.scripted import COMMAND
from tests.support import Server, wait_until
from tests.support.images import picture, write_clip, write_vit
from tests.support.recordings import babble, wav
from tests.support.whisper import write_whisper


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    models = write_whisper(root / "whisper"), write_vit(root / "labels"), write_vit(root / "vectors", "embed")
    flags = [word for model in (*models, write_clip(root / "clip")) for word in ("--model", model)]
    with (
        Server(*flags, data_dir=root / "store", command=COMMAND) as server,
        opserve.Client(server.url) as server.client,
    ):
        yield server


def run(page, model, *files):
    page.wait_for("Try a model")
    Select(page.all("#chosen")[0]).select_by_value(model)
    page.all("#trial [type=file]")[0].send_keys("\n".join(map(str, files)))
    return page.run(model)


def test_a_recording_is_shown_with_its_times(browser, served, tmp_path):
    (note := tmp_path / "note.wav").write_bytes(wav(babble(4)))
    page = Page(browser, served.url)
    time, asked = run(page, "whisper", note)
    assert (time, json.loads(asked)["translate"]) == ("00:00", False)
    page.wait_for("german · 4 s in")
    page.all("#trial [name=language]")[0].send_keys("<b>")
    page.all("#trial [type=checkbox]")[0].click()
    assert {"translate": True, "language": "<b>"}.items() <= json.loads(page.run("whisper")[1]).items()
    note.write_text("no audio")
    run(page, "whisper", note)
    assert "cannot be read as audio" in page.texts("#trial .failed")[0]


def test_images_get_labels_or_are_compared(browser, served, tmp_path):
    files, page = [tmp_path / "a.jpg", tmp_path / "<b>.png"], Page(browser, served.url)
    for seed, file in enumerate(files):
        picture(seed).save(file)
    [labels] = served.client.classify("labels", files[:1])
    assert run(page, "labels", files[0])[::2] == [each["label"] for each in labels]
    assert sorted(run(page, "clip", files[0])[::2]) == ["car", "cat", "dog", "landscape"]
    assert run(page, "vectors", *files)[::3] == ["a.jpg", "<b>.png"]


def test_the_docs_page_sends_a_form(browser, served, tmp_path):
    (note := tmp_path / "note.wav").write_bytes(wav(babble(4)))
    page = Page(browser, f"{served.url}/docs")
    page.wait_for(" routes")
    page.all("#filter")[0].send_keys("/v1/audio/transcriptions")
    page.all(".route:not([hidden]) > summary")[0].click()
    wait_until(lambda: page.all(".route [name=file]"), 20)[0].send_keys(str(note))
    page.all(".route button")[0].click()
    page.wait_for('"seconds": 4')
