"""Compare, Ablate and Results in Chromium, on real tiny models."""

import json
import re

import pytest

from tests.frontends.page.driving import (
    HOSTILE,
    IN_A_BROWSER,
    REPEAT,
    box,
    click,
    downloaded,
    expect,
    fill,
    launched,
    part,
    run,
    shown,
    slide,
    upload,
)
from zerostream.compare.recorded import recorded
from zerostream.frontends.page import files
from zerostream.workloads.speech import Speech

pytestmark = IN_A_BROWSER


@pytest.fixture(scope="module")
def site():
    with launched({"speech": Speech("seeded-tiny")}) as running:
        yield running


def choose_example(page, frames):
    shown(page.get_by_role("button", name="Sampling and length")).click()
    fill(page.get_by_label("Frame limit"), str(frames))
    click(page, "Greeting")
    expect(box(page, "Text")).not_to_have_value("")
    expect(page.get_by_label("Frame limit")).to_have_value(str(frames))


def test_a_blind_comparison_shows_no_figure_until_reveal_and_its_report_opens_again_as_text(page, tmp_path):
    choose_example(page, 4)
    click(page, "Compare", "tab")
    shown(page.get_by_label("aoti")).nth(1).uncheck()
    shown(page.get_by_label("Blind")).check()
    run(page, "Run comparison")
    result = part(page, "result")
    page.wait_for_function("[...document.querySelectorAll('#speech-compare audio')].every((a) => a.duration === 0.32)")
    cut = "These samples were cut short at the frame limit."
    assert result.text_content() == f"Sample 1Sample 2{cut}Reveal which is which"
    paused = result.locator("audio").evaluate_all(
        """async (samples) => {
          for (const each of samples) await Object.assign(each, { loop: true }).play();
          return samples.map((each) => each.paused);
        }"""
    )
    assert paused == [True, False]
    click(page, "Reveal which is which")
    expect(result.locator("h2")).to_contain_text("95% interval")
    expect(part(page, "decision")).to_contain_text("times BF16's own error, with the same top token")
    expect(part(page, "decision")).to_contain_text("rounds of 4 frames")
    expect(shown(result.locator("svg")).locator("path")).to_have_count(2)

    report = json.loads(downloaded(page, "Download JSON"))
    shown(page.get_by_label("Blind")).uncheck()
    click(page, REPEAT)
    expect(box(page, "Seed")).to_have_value(str(report["context"]["seed"]))
    expect(shown(page.get_by_label("Blind"))).to_be_checked()
    report["context"]["model"] = report["arms"][1]["switches"] = report["context"]["step_name"] = HOSTILE
    (tmp_path / "saved.json").write_text(json.dumps(report))
    click(page, "Results", "tab")
    upload(page, "Open a saved report", tmp_path / "saved.json")
    expect(page.locator("#results")).to_contain_text(f"From a file, not live{HOSTILE}")


@pytest.mark.slow
def test_an_ablation_can_be_stopped_and_run_again_for_a_chart_verdicts_and_code(page, site):
    choose_example(page, 3)
    click(page, "Ablate", "tab")
    expect(part(page, "cpu")).to_contain_text("steady_graph and predictor_graph cannot engage")
    for name in ("aoti", "fusion", "predictor_graph"):
        shown(page.get_by_label(name)).uncheck()
    click(page, "Run ablation")
    run(page, "Stop", "Stopped.")
    assert site.service.running == 0
    shown(page.get_by_label("int8")).check()
    expect(shown(page.get_by_label("fp8"))).not_to_be_checked()
    slide(page, "Budget", 5)
    slide(page, "Streams", 2)
    run(page, "Run ablation")
    result = part(page, "result")
    expect(result).to_contain_text("2 streams ran at once")
    expect(result.locator("h2")).to_contain_text("Winning set:")
    expect(shown(result.locator("svg")).locator("circle")).to_have_count(2)  # only int8 ran
    expect(result).to_contain_text("It did not run: CUDA graphs need a GPU.")
    expect(result.locator("pre")).to_contain_text("import optim")


def test_results_tell_two_comparisons_of_one_model_apart(page):
    click(page, "Results", "tab")
    for arms, name in (("all against none", "video"), ("all,fp8_attention against all", "video-attention")):
        page.get_by_role("radio", name=re.compile(rf"Video comparison.*\({arms}\)")).check()
        expect(page.locator("#results")).to_contain_text(str(recorded("comparison")[name].arms[1].speedup))


def test_results_name_their_models_and_outlast_a_bad_file_and_the_clean_up(page, tmp_path, monkeypatch):
    click(page, "Results", "tab")
    for name in ("Qwen3-TTS 0.6B", "Causal Wan 2.1 1.3B", "SmolLM2 135M"):
        page.get_by_role("radio", name=f"ablation: {name} on NVIDIA H100").check()
        expect(page.locator("#results")).to_contain_text(re.compile(f"{name} with seeded random weights.* NVIDIA H100"))
    before = page.locator("#results").inner_text()
    for name, content, cause in (
        ("a.json", "[]", "is not a zerostream report"),
        ("b.png", "\x89PNG", "not valid JSON"),
    ):
        (tmp_path / name).write_text(content)
        upload(page, "Open a saved report", tmp_path / name)
        expect(part(page, "alert")).to_contain_text(cause)
        assert page.locator("#results").inner_text() == before
        assert shown(page.get_by_text("Error", exact=True)).count() == 0
    monkeypatch.setattr(files, "KEEP_SECONDS", 0)
    files.sweep(files.own_cache(), ())
    assert not any(path.is_file() for path in files.own_cache().rglob("*"))
    assert downloaded(page, "Download JSON").decode() == recorded()["text"].dumps()
    assert b"SmolLM2 135M" in downloaded(page, "Download Markdown")
    page.get_by_role("radio", name="comparison: Qwen3-TTS").check()
    expect(part(page, "alert")).to_have_count(0)
