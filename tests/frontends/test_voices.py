"""Voices and long text from the command line, the API and the page."""

import json
import shutil
import wave
from types import SimpleNamespace

import pytest

from tests.workloads.speech.recordings import AUSTEN, AUSTEN_WORDS
from zerostream.core.errors import DownloadError
from zerostream.frontends.cli import main
from zerostream.serving.catalogue import load_catalogue
from zerostream.serving.service import Service
from zerostream.workloads.speech.cloning.voice import read_voice
from zerostream.workloads.speech.config import SEEDED
from zerostream.workloads.speech.loader import FAMILY

pytest.importorskip("av")
ui = pytest.importorskip("zerostream.frontends.page")
gradio_client = pytest.importorskip("gradio_client")

LONG = "The keeper counted the ships each night.\r\n" * 15


def test_a_voice_is_cloned_saved_and_used_again_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "long.txt").write_bytes(LONG.encode("utf-8-sig"))
    tiny, words = ["--model", "seeded-tiny"], ["--reference-text", AUSTEN_WORDS]

    def speak(out, *given):
        flags = ["--out", out, "--max-frames", "3", "--seed", "1", "--use", "none", "--json"]
        assert main(["speech", "--file", "long.txt", *given, *tiny, *flags]) == 0
        printed = capsys.readouterr()
        assert "Speaking segment 1 of 2" in printed.err
        return json.loads(printed.out.splitlines()[-1])["model"], (tmp_path / out).read_bytes()

    assert main(["voice", str(AUSTEN), *words, "--out", "my voice.safetensors", *tiny]) == 0
    cloned = speak("a.wav", "--reference", str(AUSTEN), *words)
    assert cloned[0] == "seeded-tiny-base"
    assert speak("b.wav", "--voice", "my voice.safetensors") == cloned != speak("c.wav", "--reference", str(AUSTEN))
    assert speak("d.wav", "--instruct", "Low.")[0] == "seeded-tiny-design"
    assert speak("e.wav", "--instruct", "Low.", "--speaker", "ryan")[0] == "seeded-tiny"


@pytest.fixture(scope="module")
def site(tiny_checkpoints, voice_checkpoints, tmp_path_factory):
    """Presets and cloning count as trained, and voice design cannot be downloaded."""

    def refuse(*args, **kwargs):
        raise DownloadError("403 Forbidden")

    models = [tiny_checkpoints["0b6"], f"{FAMILY}1.7B-VoiceDesign", voice_checkpoints["base"]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.snapshot_download", refuse)
        patch.setitem(SEEDED, "seeded-1.7b-design", SEEDED["seeded-tiny-design"])
        catalogue = load_catalogue({"speech": ",".join(map(str, models))})
    worker = Service(catalogue.workloads)
    app = ui.launch(catalogue, lambda job: ui.relay(worker, job), prevent_thread_lock=True, quiet=True)
    client = gradio_client.Client(app.local_url, verbose=False, download_files=tmp_path_factory.mktemp("downloads"))
    yield SimpleNamespace(url=app.local_url, client=client, base=voice_checkpoints["base"])
    app.close()


def test_the_api_clones_saves_and_reads_files(site, tmp_path):
    upload, predict = gradio_client.handle_file, site.client.predict
    (tmp_path / "long.txt").write_text(LONG)
    recorded = {"reference": upload(AUSTEN), "reference_text": AUSTEN_WORDS}
    usual = {"seed": 1, "max_frames": 3, "use": "none", "api_name": "/speech"}
    saved = predict(**recorded, api_name="/speech_voice")
    direct, _ = predict(file=upload(tmp_path / "long.txt"), **recorded, **usual)
    again, receipt = predict(file=upload(tmp_path / "long.txt"), voice=upload(saved), **usual)
    assert (receipt["segments"], receipt["weights"]) == (2, "trained")
    with wave.open(direct) as one, wave.open(again) as other:
        assert one.readframes(10**6) == other.readframes(10**6)
    assert predict("Hi.", instruct="Low.", model="1.7B-VoiceDesign", **usual)[1]["weights"] == "seeded"


def test_the_api_transcribes(site, whisper):
    assert "rather selfish" in site.client.predict(gradio_client.handle_file(AUSTEN), api_name="/speech_transcribe")


def test_an_api_client_cannot_name_a_path(site, tmp_path):
    (tmp_path / "mine.txt").write_text("Hello.")
    for given, cause in [
        ({"file": str(tmp_path / "mine.txt")}, "must be uploaded"),
        ({"text": "Hi.", "reference": str(AUSTEN)}, "must be uploaded"),
        ({"text": "Hi.", "voice": {"path": str(AUSTEN)}}, "must be uploaded|not in the cache"),
        ({"text": "Hi.", "model": str(site.base)}, "Unknown model"),
    ]:
        with pytest.raises(gradio_client.exceptions.AppError, match=cause):
            site.client.predict(**given, api_name="/speech")


@pytest.mark.browser
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_clones_saves_and_designs(site, whisper, tmp_path):
    from tests.frontends.page.driving import FRAME_LIMIT, chromium, click, expect, fill, visiting

    def speak(receipt):
        page.evaluate("window.scheduled = []")
        click(page, "Speak")
        expect(page.locator("#speech-receipt")).to_contain_text(receipt)
        expect(page.locator("#speech-live .zs-status")).to_have_text(FRAME_LIMIT)
        return page.evaluate("window.scheduled.length")

    with chromium() as browser, visiting(browser, site.url) as page:
        fill(page.get_by_role("textbox", name="Text"), LONG)
        page.get_by_role("button", name="Sampling and length").click()
        fill(page.get_by_label("Frame limit"), "3")

        page.get_by_role("radio", name="Clone", exact=True).check()
        expect(page.get_by_text("voices that you have the right to use")).to_be_visible()
        page.locator("#speech-reference input[type=file]").set_input_files(AUSTEN)
        expect(page.locator("#speech-reference").get_by_label("Play", exact=True)).to_be_visible()
        click(page, "Fill in with Whisper")
        expect(page.get_by_label("Transcript")).not_to_have_value("")
        page.get_by_label("Transcript").fill(AUSTEN_WORDS)
        assert speak("in segment 1 of 2") == 2
        click(page, "Save this voice")
        with page.expect_download() as saving:
            click(page, "Download the voice")
        saving.value.save_as(tmp_path / "voice.safetensors")
        assert read_voice(tmp_path / "voice.safetensors").transcript == AUSTEN_WORDS

        page.get_by_role("radio", name="A saved voice").check()
        page.locator("#speech-voice input[type=file]").set_input_files(tmp_path / "voice.safetensors")
        expect(page.locator("#speech-voice").get_by_role("link")).to_be_visible()
        fill(page.get_by_label("Frame limit"), "4")
        assert speak("limit of 4 frames") == 3

        page.get_by_role("radio", name="Design").check()
        expect(page.locator(".zs-model-notice")).to_contain_text("could not be downloaded: 403")
        click(page, "Old sailor")
        expect(page.get_by_label("Description of the voice")).not_to_have_value("")
        assert speak("seeded weights") == 0
