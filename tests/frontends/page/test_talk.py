"""The Talk tab, with a recording for its microphone."""

import re
import wave
from contextlib import contextmanager

import pytest

from tests.calls import chat_server, spoken, trained_whisper
from tests.frontends.page.driving import HOSTILE, IN_A_BROWSER, PHONE, chromium, click, expect, launched, part, visiting
from tests.helpers import eventually
from zerostream.frontends.http import Settings
from zerostream.pipelines.conversation.thinking import ChatServer
from zerostream.workloads.speech.router import Router
from zerostream.workloads.transcription import smart_turn

pytestmark = IN_A_BROWSER


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with chat_server() as chat, pytest.MonkeyPatch.context() as patch:
        patch.setenv(smart_turn.SETTING, str(tmp_path_factory.mktemp("none")))
        settings = Settings(api_key=None, chat_server=ChatServer(chat.url, silent_seconds=300))
        with launched({"speech": Router("seeded-tiny"), "transcription": trained_whisper()}, settings=settings) as site:
            site.chat = chat
            yield site


@contextmanager
def talking(url, folder, *parts, **looks):
    """With no `parts`, the microphone is refused."""
    flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream" + "=deny" * (not parts)]
    if parts:
        with wave.open(str(folder / "microphone.wav"), "wb") as file:
            file.setparams((1, 2, 24_000, 0, "NONE", ""))
            file.writeframes(spoken(*parts))
        flags.append(f"--use-file-for-fake-audio-capture={folder / 'microphone.wav'}%noloop")
    with chromium(*flags) as browser, visiting(browser, url, **looks) as page:
        click(page, "Talk", "tab")
        yield page


@pytest.mark.slow
def test_a_call_is_heard_interrupted_and_timed_and_its_switches_flip(site, tmp_path):
    with talking(site.url, tmp_path, 3, "story", 12, "recall", 1) as page:
        page.get_by_label("Instructions").first.fill("Be brief.")
        click(page, "Start talking")
        page.wait_for_function("document.querySelector('.zs-level').value > 0.2")
        expect(part(page, "user")).to_have_text([re.compile("long story"), re.compile("my name")])
        expect(part(page, "assistant")).to_have_text([re.compile("^Once upon"), "Fine."])
        timed = re.compile("Answered in .* end of turn .* transcript .* first sound")
        expect(part(page, "timing")).to_have_text([timed, timed])  # typing sooner would cut the second answer short
        part(page, "flips").get_by_label("fusion").check()
        page.get_by_label("Type a turn").fill(HOSTILE)
        click(page, "Send")
        expect(part(page, "user").last).to_have_text(HOSTILE)
        expect(part(page, "timing").last.locator(".zs-ship")).to_have_text(["fusion"])
        assert part(page, "timing").nth(1).locator(".zs-ship").count() == 0
        page.screenshot(path=tmp_path / "talk.png")
        click(page, "Hang up")
        eventually(lambda: not site.service.running)
    system, _, story, *_ = (message["content"] for message in site.chat.bodies[-1]["messages"])
    assert (system, story.startswith("Once"), story.endswith("…")) == ("Be brief.", True, True)


def test_on_a_phone_whose_microphone_is_refused_it_says_what_to_do_and_takes_typing(site, tmp_path):
    with talking(site.url, tmp_path, viewport=PHONE) as page:
        click(page, "Start talking")
        expect(part(page, "alert")).to_contain_text("Allow it in the site settings")
        assert not site.service.running
        page.get_by_label("Type a turn").fill("Break.")
        click(page, "Send")
        expect(part(page, "alert")).to_contain_text("status 500")
        page.get_by_label("Type a turn").fill("Hello.")
        click(page, "Send")
        expect(part(page, "timing")).to_be_in_viewport()
        page.screenshot(path=tmp_path / "talk.png")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    eventually(lambda: not site.service.running)
