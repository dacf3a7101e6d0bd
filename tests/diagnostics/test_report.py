import collections
import html.parser
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.cli import main

SAMPLE = Path(__file__).with_name("trace_v1.json")
MARKUP = "</td><script>document.title = 1</script><img src=x> $x^2$ &amp; 粒子"


class Page(html.parser.HTMLParser):
    """The elements' names, and the pieces of text under each heading."""

    def __init__(self, text):
        super().__init__()
        self.elements, self.sections, self.heading = [], collections.defaultdict(list), ""
        self.feed(text)

    def handle_starttag(self, name, attributes):
        self.elements.append(name)

    def handle_data(self, text):
        if text.strip() and self.elements[-1] == "h2":
            self.heading = text
        elif text.strip():
            self.sections[self.heading].append(text)


def report_of(trace, folder):
    assert main(["report", str(trace), "-o", str(folder / "page.html")]) == 0
    return folder / "page.html"


def chromium(page, *flags):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    quiet += ["--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={page.parent / 'profile'}"]
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [browser, "--headless", "--disable-gpu", *quiet, *as_root, *flags, page.as_uri()]
    return subprocess.run(command, capture_output=True, check=True, timeout=120, encoding="utf-8").stdout


def test_the_page_shows_the_trace_and_needs_no_other_file(tmp_path):
    text = report_of(SAMPLE, tmp_path).read_text()
    sections = Page(text).sections
    assert sections["Advice"][0] == 'pa.configure("4MiB", staging="128MiB")'
    assert sections["Memory over time, by tag"][:2] == ["grid", "halo"]
    assert sections["Holders at the peak"][5:10] == ["grid", "default", "sim.py:4", "2 MiB", "66.7%"]
    assert sections["Growth"][-3:] == ["sim.py:7", "0.2000 s", "2 MiB"]
    assert sections["Waits"][4:] == ["to_host", "sim.py:9", "3", "12.500 ms"]
    assert not re.search(r"""(src|href)=["'](?!#)|url\((?!#)|@import""", text)


def test_the_users_matplotlib_settings_neither_change_the_page_nor_are_changed(tmp_path):
    import matplotlib

    plain = report_of(SAMPLE, tmp_path).read_text()
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        assert report_of(SAMPLE, tmp_path).read_text() == plain
        assert matplotlib.rcParams["axes.facecolor"] == "black"


def test_an_empty_recording_has_a_page(pool, tmp_path):
    with pool.record() as recording:
        pass
    recording.save(tmp_path / "trace.json")
    assert Page(report_of(tmp_path / "trace.json", tmp_path).read_text()).sections["Growth"] == [
        "The pool did not grow."
    ]


def test_a_browser_shows_names_as_text(pool, tmp_path):
    code = compile("kept = pa.empty(1 << 20, 'u1')", "<b>sim.py", "exec")
    with pool.record(lines=True) as recording, pa.Stream("<u>\udc80"), pa.tag(MARKUP):
        exec(code, {"pa": pa})
    recording.save(tmp_path / "<s>.json")
    page = Page(chromium(report_of(tmp_path / "<s>.json", tmp_path), "--dump-dom"))
    assert not {"script", "img", "b", "u", "s"}.intersection(page.elements)
    assert "<s>.json" in page.sections[""]
    assert page.sections["Memory over time, by tag"][0] == MARKUP
    assert page.sections["Holders at the peak"][5:8] == [MARKUP, "<u>\\udc80", "<b>sim.py:1"]


def test_a_browser_draws_each_tag_to_scale(tmp_path):
    from matplotlib.image import imread

    chromium(report_of(SAMPLE, tmp_path), f"--screenshot={tmp_path / 'page.png'}", "--window-size=1000,800")
    pixels = np.round(imread(tmp_path / "page.png")[..., :3] * 255)
    grid, halo = ((pixels == color).all(axis=2).sum() for color in ((0x44, 0x77, 0xAA), (0xEE, 0x66, 0x77)))
    assert halo > 10_000
    assert grid / halo == pytest.approx((2 * 0.4) / (1 * 0.2), rel=0.1)  # MiB times seconds.


def test_without_matplotlib_the_error_gives_the_install_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["report", str(SAMPLE), "-o", str(tmp_path / "page.html")]) == 1
    assert 'pip install ".[report]"' in capsys.readouterr().err
    assert not (tmp_path / "page.html").exists()
