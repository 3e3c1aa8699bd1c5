"""What was written against release 14a8ce5, through its import paths."""

import pytest

from tests.frontends.page.driving import IN_A_BROWSER, TOKEN_LIMIT, box, expect, launched, part, run, visiting

gr = pytest.importorskip("gradio")

# It takes names that the page's own scripts use too.
SCRIPT = """
const [part, panel, Run] = [element.querySelector(".mine"), [], props.step_name];
const output = {
  reset: () => (part.textContent = ""),
  add: ({ shout }) => part.append(shout),
  finish: () => part.append(` (${Run}s)`),
};"""


class TestInABrowser:
    pytestmark = IN_A_BROWSER

    def test_a_tab_of_ones_own_streams_through_a_gpu_function(self, browser, tmp_path, monkeypatch):
        from zerostream.text import Text
        from zerostream.ui import relay
        from zerostream.ui.tab import Tab
        from zerostream.ui.tabs import TABS
        from zerostream.worker import Worker

        (tmp_path / "mine.js").write_text(SCRIPT)

        class Shouting(Tab):
            title, verb, script, output_html = "Shout", "Go", str(tmp_path / "mine.js"), '<p class="mine"></p>'

            def form(self):
                return {"prompt": gr.Textbox(label="Words"), "max_tokens": gr.Number(5), "seed": self.seed_field()}

            def request(self, values):
                if values["prompt"] == "no":
                    raise gr.Error("Say &lt;more&gt;, <b>please</b>.")
                return super().request({**values, "seed": "1"})

            def payload(self, chunks):
                return {"shout": self.workload.join(chunks).upper()}

            def show(self, output):
                return ""

        monkeypatch.setitem(TABS, "text", Shouting)
        workloads = {"text": Text("seeded-tiny")}
        worker = Worker(workloads)
        with launched(workloads, lambda job: relay(worker, job)) as site, visiting(browser, site.url) as page:
            box(page, "Words").fill("Hello")
            run(page, "Go", TOKEN_LIMIT)
            *_, receipt = site.service.submit("text", {"prompt": "Hello", "max_tokens": 5, "seed": 1})
            assert page.locator(".mine").text_content() == receipt.details["text"].upper() + " (tokens)"
            box(page, "Words").fill("no")
            run(page, "Go", "Not started.")
            expect(part(page, "alert")).to_have_text("Say <more>, please.")


def test_the_backlog_repeats_recent_messages_and_stays_bounded(monkeypatch):
    from zerostream.frontends.page import released

    monkeypatch.setattr(released, "BACKLOG_CHARACTERS", 3500)
    backlog = released.Backlog()
    values = [backlog.add({"pcm": str(index) * 1000}) for index in range(9)]
    assert list(values[2]["messages"]) == ["m0", "m1", "m2"]
    assert (values[8]["count"], list(values[8]["messages"])) == (9, ["m5", "m6", "m7", "m8"])
