"""The text tab's conversation, in Chromium."""

import threading

import pytest

from tests.frontends.page.driving import (
    HOSTILE,
    IN_A_BROWSER,
    REPEAT,
    TOKEN_LIMIT,
    box,
    click,
    expect,
    launched,
    part,
    receipt_of,
    run,
    shown,
    slide,
    unfold,
    visiting,
)
from tests.helpers import eventually
from zerostream.frontends.http import Settings
from zerostream.workloads.text import Text

pytestmark = IN_A_BROWSER


@pytest.fixture(scope="module")
def site():
    with launched({"text": Text("seeded-tiny")}) as running:
        yield running


@pytest.fixture
def asked(site, monkeypatch):
    """The conversations that went to the model."""
    seen, check = [], site.text.check

    def noting(given):
        seen.append([*(message["content"] for message in given.messages or ()), given.prompt])
        return check(given)

    monkeypatch.setattr(site.text, "check", noting)
    return seen


def keep_it_short(page):
    unfold(page, "Sampling and length")
    slide(page, "Token limit", 6)


def ask(page, prompt=None, button="Generate"):
    if prompt:
        box(page, "Prompt").fill(prompt)
    run(page, button, TOKEN_LIMIT)
    return part(page, "reply").text_content()


def test_sending_always_adds_a_turn_and_answering_again_replaces_one(page, asked):
    keep_it_short(page)
    first, second, _ = ask(page, HOSTILE), ask(page, "Go on."), ask(page)
    so_far = [HOSTILE, first, "Go on.", second, "Go on."]
    box(page, "Prompt").fill(" ")
    run(page, "Generate", "Not started.")
    expect(part(page, "alert")).to_have_text("The prompt is empty.")
    third = ask(page, button="Answer again")
    assert asked == [so_far[:1], so_far[:3], so_far, so_far]
    assert part(page, "thread").text_content() == "".join([*so_far, third])

    seed = receipt_of(page)["seed"]
    click(page, REPEAT)
    expect(box(page, "Seed")).to_have_value(str(seed))
    assert (ask(page), asked[-1]) == (third, so_far)


def test_a_new_conversation_before_the_first_token_stays_new(page, site, asked, monkeypatch):
    keep_it_short(page)
    ask(page, "Old.")
    release, start = threading.Event(), site.service.start
    monkeypatch.setattr(site.service, "start", lambda *job: release.wait(120) and start(*job))
    click(page, "Generate")
    eventually(lambda: page.evaluate("true") and len(asked) == 2)
    click(page, "New conversation")
    release.set()
    expect(part(page, "status")).to_have_text("Ready.")
    reply = ask(page, "New.")
    assert (asked[-1], part(page, "thread").text_content()) == (["New."], f"New.{reply}")


@pytest.mark.slow
def test_a_server_that_was_started_again_asks_for_its_key_and_the_conversation_goes_on(browser, site, line, asked):
    def sign_in():
        page.get_by_label("API key").fill("secret")
        click(page, "Sign in")

    with launched({"text": site.text}, settings=Settings(api_key="secret")) as before:
        line.lead_to(before.url)
        with visiting(browser, line.url) as page:
            assert page.request.post(f"{line.url}zerostream/runs").status == 401
            sign_in()
            keep_it_short(page)
            unfold(page, "Instructions")
            box(page, "System message").fill("Be brief.")
            first = ask(page, "Hello")
            box(page, "Prompt").fill("And?")
            with launched({"text": site.text}, settings=Settings(api_key="secret")) as after:
                line.lead_to(after.url)
                click(page, "Generate")
                sign_in()
                expect(part(page, "thread")).to_have_text(f"Hello{first}")
                expect(box(page, "Prompt")).to_have_value("And?")
                ask(page)
                assert (asked[-1], receipt_of(page)["steps"]) == (["Be brief.", "Hello", first, "And?"], 6)
                unfold(page, "Sampling and length")
                expect(shown(page.get_by_label("number input for Token limit"))).to_have_value("6")
