"""report.html, as a browser shows it."""

import html
import json
import re
import shutil
import subprocess

import pytest
from support import fedsieve, leaky

from fedsieve.report.page import write_report

pytestmark = pytest.mark.usefixtures("fewer_resamples")

# The page itself forbids scripts, so it is measured from a frame around it.
PROBE = """<iframe src="report.html" style="width: %dpx" onload="
  const page = contentDocument;
  document.body.textContent = JSON.stringify({
    first: page.body.innerText.trim().split('\\n')[0], text: page.body.textContent,
    images: [...page.images].map(image => image.naturalWidth),
    injected: page.querySelectorAll('script, b').length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    height: page.documentElement.scrollHeight,
  })"></iframe>"""


def in_chromium(folder, width):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    (folder / "probe.html").write_text(PROBE % width)
    flags = [
        *("--headless", "--no-sandbox", "--allow-file-access-from-files", "--dump-dom"),
        *("--disable-background-networking", "--disable-component-update", "--no-first-run"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder / 'profile'}"),
    ]
    command = [browser, *flags, (folder / "probe.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", page, re.S)[1]))


@pytest.mark.parametrize(("clients", "width"), [(3, 400), (200, 1000)])
def test_it_reads_well_and_names_stay_text(tmp_path, clients, width):
    run = leaky(tmp_path, clients=3, audit={"cycles": 2})
    run.run()
    summary = json.loads((run.out / "summary.json").read_text())
    names = ["<script>alert(1)</script>$\\x$", *(f"site-{i}" for i in range(clients - 1))]
    summary["clients"] = dict.fromkeys(names, summary["clients"]["client-1"])
    classes = summary["audits"][0]["classes"]
    classes["<b>bold</b>"] = classes.pop("0")
    (run.out / "summary.json").write_text(json.dumps(summary))
    write_report(run.out)

    page = in_chromium(run.out, width)
    assert page["first"].startswith("The model gives away who was in its training data")
    assert len(page["images"]) == 2
    assert all(page["images"])
    assert all(name in page["text"] for name in [*names, "<b>bold</b>", "withdrew"])
    assert (page["injected"], page["overflow"]) == (0, 0)
    assert page["height"] < 4500


def test_it_is_available_during_a_run(tmp_path):
    run, seen = leaky(tmp_path, audit={"cycles": 2}), []

    def on_event(event):
        if (event.cycle, getattr(event, "round", None)) == (1, 30):
            seen.append(fedsieve("report", run.out).stdout)
            seen.append((run.out / "report.html").read_text())

    run.run(on_event=on_event)
    assert all("It has done 150 rounds and 1 audits" in text for text in seen)
    assert seen[1].count("<img") == 2
