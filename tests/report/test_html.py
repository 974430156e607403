"""The memory page, in a real browser where one is installed."""

import html
import json
import re
import shutil
import subprocess

import pytest
from torch import nn

import metatensor as mt
from metatensor.report.html import memory_page
from metatensor.torch import train_step

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=alert(1)>"
PROBE = """<script>document.title = JSON.stringify({
  areas: [...document.querySelectorAll("#timeline polygon")].filter(each => each.getBBox().width > 100).length,
  budget: document.querySelector("#growth .budget").getBoundingClientRect().width,
  clipped: [...document.querySelectorAll("svg text")].map(each => each.getBBox())
    .filter(box => box.x < 0 || box.x + box.width > 880).length,
  overflows: document.documentElement.scrollWidth > innerWidth,
  fetched: performance.getEntriesByType("resource").length + document.images.length,
  text: document.body.innerText,
})</script>"""


@pytest.fixture(scope="module")
def memory():
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU())
    model.add_module(MARKUP, nn.Linear(256, 64))
    return mt.estimate_memory(train_step(model), mt.spec("f32[batch, 64]"))


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")
def test_the_page_draws_its_charts_and_fetches_nothing(memory, tmp_path):
    (page := tmp_path / "page.html").write_text(memory_page(memory, memory.at(batch=500), budget=4 << 20) + PROBE)
    flags = "--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path}", "--dump-dom"
    shown = subprocess.run([BROWSER, *flags, page.as_uri()], capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", shown)[1]))
    assert (seen["areas"], seen["clipped"], seen["overflows"], seen["fetched"]) == (6, 0, False, 0)
    assert seen["budget"] > 300 and MARKUP in seen["text"]


def test_names_stay_text_in_the_page_and_in_notebook_tables(memory):
    report = mt.check(lambda x: {MARKUP: x}, mt.spec("f32[n]"))
    for markup in memory_page(memory, memory.at(batch=2)), report._repr_html_(), report.program._repr_html_():
        assert MARKUP not in markup and html.escape(MARKUP) in markup
    assert all("<table>" in each._repr_html_() for each in (memory, memory.at(batch=2)))


def test_the_page_leads_with_the_answer_and_the_terminal_keeps_tables_for_verbose(cli, tmp_path):
    blocks = "nn.Sequential(nn.Sequential(*[nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(12)]))"
    (tmp_path / "deep.py").write_text(f"from torch import nn\ndef net(): return {blocks}")
    command = "memory", "deep.py:net", "--input", "f32[4096, 512]", "--train", "--gpu", "t4"
    short, long = cli(*command, "--html", "page.html").stdout, cli(*command, "--verbose").stdout
    page = html.unescape((tmp_path / "page.html").read_text())
    lead = page[page.index("<h1>") : page.index("<svg")]
    assert lead.startswith(f"<h1>{short.splitlines()[0]}</h1>") and "time of a step" in lead
    assert all(words in page for words in ("0.* (12)", "<title>backward</title>", "<title>optimizer</title>"))
    assert len(short.splitlines()) <= 24 and "largest tensors" not in short and "largest tensors" in long
