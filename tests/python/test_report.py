"""`recoup report`, as a browser shows it."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

import recoup
from recoup import profiles
from recoup.profiles import Policy
from recoup.report import tensors
from recoup.settings import format_bytes
from support import small_transformer
from support.commands import PROFILE_V1, PROFILE_V2, json_of, output_of, refusal_of
from support.small_transformer import WIDTH, Transformer, tokens

TOKENS = 2**16
INPUT_BYTES = 2 * TOKENS * WIDTH * 2
MARKUP = "</text></svg></title><script>document.title='ran'</script><img src=x>&amp;{{7*7}}$x^$"
SHORT_MARKUP = "</text><img src=x>$x^$"


@pytest.fixture(scope="module")
def browser():
    driver = shutil.which("chromedriver")
    if driver is None:
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "disable-gpu"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    """Of a bf16 model whose norm is in fp32, with a budget that calls for all three fates."""
    path = tmp_path_factory.mktemp("report") / "profile.json"
    inputs = tokens(TOKENS, device="meta", dtype=torch.bfloat16, requires_grad=True)
    budget, host_budget = f"+{34 * INPUT_BYTES}B", 8 * INPUT_BYTES
    model = Transformer().bfloat16()
    recoup.estimate(model, inputs, budget=budget, host_budget=host_budget).save_profile(path)
    return path


@pytest.fixture(scope="module")
def page(profile):
    return report(profile)


def report(profile, *argv):
    page = profile.with_suffix(".html")
    output_of("report", profile, "-o", page, *argv)
    return page


def text_of(browser, selector):
    """On a busy machine the browser may still be showing the last page."""
    found = WebDriverWait(browser, 20).until(lambda b: b.find_element(By.CSS_SELECTOR, selector))
    return found.text


def line_of(code):
    lines = Path(small_transformer.__file__).read_text().splitlines()
    return f"small_transformer.py:{next(n for n, line in enumerate(lines, 1) if code in line)}"


def test_the_page_shows_the_plan(browser, profile, page):
    plan = json_of("plan", profile)
    browser.get(page.as_uri())
    assert "simulated" in text_of(browser, "body")
    assert f"+{format_bytes(plan['predicted_peak_bytes'])}" in text_of(browser, "#summary")
    for section in ("memory", "curve", "fates", "transfers"):
        size = browser.find_element(By.CSS_SELECTOR, f"#{section} svg").size
        assert size["width"] > 500 and size["height"] > 80
    for outcome in plan["policies"].values():
        assert outcome["label"] in text_of(browser, "#curve svg")
    for fate in ("kept", "recomputed", "offloaded"):
        assert plan[f"{fate}_bytes"]
        assert f"{fate} ({format_bytes(plan[f'{fate}_bytes'])})" in text_of(browser, "#fates svg")
    assert "compute waits" in text_of(browser, "#transfers svg")
    largest = text_of(browser, "#tensors tr:nth-child(2)").split()
    assert " ".join(largest[:2]) == format_bytes(4 * INPUT_BYTES)
    assert {"bfloat16", "up", "addmm", line_of("self.up(x)")} <= set(largest)
    widened = text_of(browser, "#precision tr:nth-child(2)")
    assert line_of("x.float()") in widened


def test_the_page_shows_streamed_weights(browser, tmp_path):
    count = len(json_of("plan", PROFILE_V2)["streamed_blocks"])
    browser.get(report(Path(shutil.copy(PROFILE_V2, tmp_path))).as_uri())
    assert f"{count} of 12 blocks are streamed" in text_of(browser, "#weights")
    assert "weights" in text_of(browser, "#transfers svg")
    assert "weights streamed" in text_of(browser, "#fates svg")


def test_the_page_fetches_nothing(browser, page):
    browser.get_log("performance")
    browser.get(page.as_uri())
    messages = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    sent = [m["params"] for m in messages if m["method"] == "Network.requestWillBeSent"]
    assert {each["request"]["url"] for each in sent} - {"data:,"} == {page.as_uri()}
    assert browser.get_log("browser") == []


def test_a_narrow_window_does_not_scroll_sideways(browser, page):
    metrics = {"width": 400, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get(page.as_uri())
    width = browser.execute_script("return document.documentElement.scrollWidth")
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert width <= 400


def test_names_stay_text(browser, profile, tmp_path):
    data = json.loads(profile.read_text())
    data["about"] |= dict.fromkeys(("model", "device", "recoup", "torch"), MARKUP)
    data["links"][0]["name"] = SHORT_MARKUP
    data["calls"]["name"] = [SHORT_MARKUP, MARKUP, "\u5757\u202e", "\ud800"]
    for values in (graph["values"] for graph in data["graphs"]):
        for column in ("shape", "operator", "module", "line"):
            values[column] = [MARKUP] * len(values["bytes"])
    (tmp_path / "profile.json").write_text(json.dumps(data))
    browser.get(report(tmp_path / "profile.json").as_uri())
    assert browser.title == f"recoup: {MARKUP}"
    assert browser.find_elements(By.CSS_SELECTOR, "script, img") == []
    assert all(MARKUP in text_of(browser, part) for part in ("h1", "#tensors", "#precision"))
    assert all(SHORT_MARKUP in text_of(browser, f"#{part} svg") for part in ("fates", "transfers"))


def test_float32_is_counted_as_saved_and_as_recomputed(profile):
    loaded = profiles.load(profile)
    plain, full = (tensors.find_widened(loaded, loaded.plan(Policy(n))) for n in ("none", "full"))
    # The norm's input, its mean and deviation, and a sum for each of attention's two heads.
    saved_bytes = 2 * INPUT_BYTES + 4 * (2 * TOKENS * 4)
    assert (plain.saved_bytes, plain.replayed_bytes) == (saved_bytes, 0)
    # Replay passes through the norm's result too.
    assert (full.saved_bytes, full.replayed_bytes) == (saved_bytes, saved_bytes + 2 * INPUT_BYTES)


def test_float32_is_found_under_autocast_in_a_measured_step(tmp_path):
    model = Transformer(2)
    handle = recoup.apply(model, policy="full")
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(tokens(8, 1)).sum()
    loss.backward()
    handle.save_profile(tmp_path / "profile.json")
    handle.remove()
    loaded = profiles.load(tmp_path / "profile.json")
    found = tensors.find_widened(loaded, loaded.plan(Policy("full")))
    assert found.compute_dtype == "bfloat16"
    assert line_of("x.float()") in [each.line for each in found.lines if each.replayed_bytes]


def test_attention_s_own_statistics_are_not_pointed_out(tmp_path):
    class Attention(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    inputs = torch.empty(1, 2, 512, 128, device="meta", dtype=torch.bfloat16, requires_grad=True)
    recoup.estimate(Attention(), inputs).save_profile(tmp_path / "profile.json")
    loaded = profiles.load(tmp_path / "profile.json")
    assert "float32" in loaded.graphs[0]["values"]["dtype"]
    assert tensors.find_widened(loaded, loaded.plan(Policy("full"))) is None


def test_a_measured_float32_step_has_no_warning_and_no_transfers(tmp_path):
    text = report(Path(shutil.copy(PROFILE_V1, tmp_path)), "--no-offload").read_text()
    assert re.search(r"a step that took 0\.15 s and added 4\.5 MiB", text)
    assert "offloads nothing" in text and 'id="precision"' not in text


def test_the_profile_is_not_overwritten(profile):
    assert "would overwrite" in refusal_of("report", profile, "-o", profile)


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "recoup.report.page", raising=False)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert "pip install" in refusal_of("report", PROFILE_V1, "-o", tmp_path / "page.html")
