import json
import os
import shutil
import signal
import threading
import urllib.error
import urllib.request

import pytest

from skerry.cli import main
from skerry.report import page
from skerry.report.history import read_history
from skerry.report.serve import ReportServer
from tests.command import wait_for
from tests.diloco.fleet import Fleet, slow_steps


def write_steps(folder, losses, tail=""):
    folder.mkdir(exist_ok=True)
    line = {"event": "step", "tokens": 1, "tokens_per_s": 1, "peak_mib": 1}
    lines = (json.dumps(line | {"time": step, "step": step, "loss": loss}) + "\n" for step, loss in losses)
    (folder / "metrics.jsonl").write_text("".join(lines) + tail)
    return folder


def test_a_replayed_step_counts_once_and_a_cut_line_not_at_all(tmp_path):
    write_steps(tmp_path, [(1, 9.0), (2, 8.0), (3, 7.0), (4, 6.0), (2, 5.0), (3, None)], '{"event": "step", "st')
    history = read_history(tmp_path, "run")
    assert history.column("step").tolist() == [1, 2, 3]
    assert history.column("loss")[:2].tolist() == [9, 5]
    assert main(["report", str(tmp_path)]) == 0
    assert main(["report", str(tmp_path / "nothing")]) == 2


@pytest.mark.parametrize(("validated_at", "shown"), [(0, "5.5000 (at step 0)"), (2, "5.5000")])
def test_a_validation_loss_from_an_earlier_step_says_so(tmp_path, validated_at, shown):
    validation = {"event": "eval", "time": 3, "step": validated_at, "val_loss": 5.5}
    write_steps(tmp_path, [(1, 9.0), (2, 8.0)], json.dumps(validation) + "\n")
    (run,) = json.loads(page.page_data(page.read_runs([tmp_path])))["runs"]
    assert run["facts"]["validation loss"] == shown


def test_a_spike_in_a_long_run_survives_thinning(tmp_path):
    write_steps(tmp_path, [(step, 50.0 if step == 31_337 else 2.0) for step in range(1, 50_001)])
    loss = json.loads(page.page_data(page.read_runs([tmp_path])))["runs"][0]["series"]["loss"]
    assert len(loss["y"]) <= 2002
    assert loss["step"][loss["y"].index(50)] == 31_337


def test_waiting_is_set_apart_from_merging_across_a_restart(tmp_path):
    line = {"event": "step", "time": 1, "tokens": 1, "tokens_per_s": 1, "peak_mib": 1, "merge_s": 0.3, "forward_s": 0.7}
    lines = [line | {"step": step, "waited_s": waited} for step, waited in [(10, 0), (20, 2), (21, 0), (31, 2)]]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (run,) = json.loads(page.page_data(page.read_runs([tmp_path])))["runs"]
    assert (run["split"]["waiting"], run["split"]["merge"]) == pytest.approx((0.2, 0.1))
    assert run["facts"]["waiting"] == "20.0%"


def test_a_served_report_follows_the_run_and_only_on_loopback(tmp_path):
    with ReportServer([write_steps(tmp_path, [(1, 9.0)])], 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, fetch = (
            f"http://127.0.0.1:{server.server_port}/data.json",
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open,
        )
        write_steps(tmp_path, [(1, 9.0), (2, 8.0)])
        assert json.load(fetch(url))["runs"][0]["series"]["loss"]["y"] == [9, 8]
        with pytest.raises(urllib.error.HTTPError, match="403"):
            fetch(urllib.request.Request(url, headers={"Host": "elsewhere.example"}))
        server.shutdown()


@pytest.mark.slow
def test_chromium_draws_the_report_of_a_run_with_a_killed_and_rejoined_island(tmp_path):
    from playwright.sync_api import sync_playwright

    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")
    name = "</script><img src=x onerror=alert(1)>"
    settings = {"run.steps": 10**6, "log.project": name, "profile.sections": True, "checkpoint.every": 20}
    settings |= {"data.tokenizer": "bytes", "log.prompts": ["<i>Ahoy"], "log.sample_tokens": 2}
    with Fleet(
        tmp_path, settings | {"log.diagnostics": ["layers", "histograms"], "log.diagnostics_every": 10}
    ) as fleet:
        fleet.start("a", before=slow_steps)
        wait_for((tmp_path / "coordinator" / "run").exists)  # Only an island that is not the founder is warned.
        fleet.start("<b>", before=slow_steps)
        wait_for(lambda: len(fleet.rounds("<b>")) > 6)
        fleet.signal("<b>", signal.SIGKILL)
        fleet.await_round("a")
        fleet.start("<b>", {"optim.lr": 1e-3}, before=slow_steps)
        fleet.await_round("a", "<b>")
    assert main(["report", str(tmp_path)]) == 0
    threads = {
        e["args"]["name"] for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "M"
    }
    assert {"a rank-0", "<b> rank-0", "training", "skerry-exchange"} <= threads

    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=quiet) as browser:
        tab, problems, requests = browser.new_page(), [], []
        tab.on("console", lambda message: message.type == "error" and problems.append(message.text))
        tab.on("pageerror", problems.append)
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(url := (tmp_path / "report.html").as_uri())
        tab.wait_for_selector("body[data-drawn]", timeout=120_000)
        tab.select_option("#axis", "tokens")
        tab.wait_for_function("Loss.layout.xaxis.title.text == 'tokens'")
        assert tab.locator("#Loss .scatterlayer path.js-line").count() >= 2
        assert {"joined", "left", "healed", "failed", "checkpoint"} <= set(
            tab.locator("#Islands .legendtext").all_text_contents()
        )
        assert "<b>" in tab.locator("#Islands .ytick").all_text_contents()
        assert {"MFU", "Time in a step", "Histograms: a", "Rounds, frame by frame"} <= set(
            tab.locator("h2").all_text_contents()
        )
        assert "<i>Ahoy" in tab.locator("#samples").text_content()
        assert "diloco.island" in tab.locator("#config").text_content()
        assert name not in tab.locator("#config").text_content()
        tab.get_by_text("Config", exact=True).click()
        tab.check("#alike")
        assert name in tab.locator("#config").text_content()

        assert "waiting" in tab.locator("[id='Time in a step'] .legendtext").all_text_contents()
        assert "optim.lr is 0.001 here" in tab.locator("#warnings").inner_text()
        tab.check("#log")
        tab.wait_for_function("Loss.layout.yaxis.type == 'log'")
        raw = tab.evaluate("Loss.data.at(-1).y")
        tab.locator("#smoothing").fill("0.5")
        tab.wait_for_function(f"Loss.data.at(-1).y[1] != {raw[1]}")
        assert tab.evaluate("Loss.data.at(-1).y[1]") == pytest.approx((0.5 * raw[0] + raw[1]) / 1.5)
    assert not problems
    assert [request for request in requests if not request.startswith(("data:", "blob:"))] == [url]
