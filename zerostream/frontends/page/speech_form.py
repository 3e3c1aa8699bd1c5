"""The speech tab's inputs. Which of them show depends on the chosen model."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from typing import Any

import gradio as gr

from optim.moved import renamed
from zerostream.frontends.page import refusals
from zerostream.frontends.page.files import served
from zerostream.frontends.page.script_view import script_html
from zerostream.frontends.page.speech_api import VOICE_FILE, recording, uploaded
from zerostream.frontends.page.tab import Fields, examples
from zerostream.media.direction import read_cast
from zerostream.media.documents import READERS, read_document
from zerostream.media.script import write_script
from zerostream.media.text import MAX_CHARACTERS
from zerostream.workloads.speech import transcription
from zerostream.workloads.speech.cloning.clip import MAX_SECONDS, MIN_SECONDS, read_clip
from zerostream.workloads.speech.config import CLONE, DESIGN, PRESET
from zerostream.workloads.speech.parameters import SpeechParameters
from zerostream.workloads.speech.router import Router

MODES = {PRESET: "Preset", DESIGN: "Design", CLONE: "Clone"}
RECORDED, SAVED = "A recording", "A saved voice"
CONSENT = '<p class="zs-consent">Clone only voices that you have the right to use.</p>'
PRIVATE: dict[str, Any] = {"api_visibility": "private"}
FORGET_TRANSCRIPT = """(file, words) => {
  const before = window.zsRecording;
  window.zsRecording = file?.path;
  const putBack = file && window.zsFilled?.reference?.path === file.path && window.zsFilled.reference_text === words;
  return before && before !== file?.path && !putBack ? "" : words;
}"""
"""In the browser, so that no press can come between. Words typed ahead of a recording are meant for it, and stay."""

EXAMPLES = {
    "Greeting": ["Hello! You are hearing this sentence while the rest of it is still being made.", "aiden", "english"],
    "Story": [
        "The lighthouse keeper counted the ships each night. One evening there was one too many, "
        "and it carried no lights at all.",
        "ryan",
        "english",
    ],
    "中文": ["今天天气很好，我们一起去公园散步吧。", "vivian", "chinese"],
    "日本語": ["おはようございます。今日も一日がんばりましょう。", "ono_anna", "japanese"],
    "Français": ["Bonjour à tous, le train pour Lyon partira dans cinq minutes.", "serena", "french"],
}
DESIGNS = {
    "Old sailor": [
        "Mind the rocks, lad. They have sunk better ships.",
        "A hoarse old man, slow and amused.",
        "english",
    ],
    "Newsreader": ["Good evening. Here are tonight's headlines.", "A clear, brisk woman in her thirties.", "english"],
}


@renamed(picker="router")
def build(router: Router) -> Fields:
    names = {router.label(name): name for name in router.names}
    models = {label: router.open(name) for label, name in names.items()}
    first = next(iter(models))
    presets = next((speech for speech in models.values() if speech.config.mode == PRESET), models[first])
    modes = [(title, mode) for mode, title in MODES.items() if any(m.config.mode == mode for m in models.values())]

    def looks(label: str) -> list[dict[str, Any]]:
        """For a model, the settings of `changing` below."""
        speech, config = models[label], models[label].config
        # When no model is trained, the whole tab already says so.
        noted = speech.weights == "seeded" and router.weights == "trained"
        return [
            {"value": config.mode},
            {"value": _timing_only(router.causes.get(names[label])), "visible": noted},
            {"visible": config.mode == PRESET},
            {"visible": config.mode == PRESET and config.takes_instructions},
            *({"visible": config.mode == mode} for mode in (PRESET, DESIGN, DESIGN, CLONE)),
        ]

    start = looks(first)
    hint = f"What to say, in up to {MAX_CHARACTERS:,} characters"
    text = gr.Textbox(label="Text", lines=3, max_lines=8, placeholder=hint, elem_id="speech-text")
    speakers, languages = _titled(presets.config.speakers), _titled(["auto", *presets.config.languages])
    speaker = gr.Dropdown(speakers, value=presets.default_speaker or None, label="Speaker", render=False)
    language = gr.Dropdown(languages, value="auto", label="Language", render=False)
    hint = "A warm, low voice, unhurried"
    described = gr.Textbox(label="Description of the voice", lines=2, placeholder=hint, render=False)
    file = gr.File(label=f"Or a document: {', '.join(READERS)}", height=64, elem_id="speech-document", render=False)
    # An example resets the inputs that it fills to their first looks, so it is the columns that hide.
    with gr.Column(elem_classes="zs-lead", **start[4]) as preset_examples:
        offered = {label: row for label, row in EXAMPLES.items() if row[1] in presets.config.speakers}
        examples(offered, [text, speaker, language], clearing=file)
    with gr.Column(elem_classes="zs-lead", **start[5]) as design_examples:
        examples(DESIGNS, [text, described, language], clearing=file)
    _document(router, file, text)
    with gr.Group(visible=len(models) > 1):
        mode = gr.Radio(modes, label="Voice", **start[0])
        choices = [(name + " · timing only" * (speech.weights == "seeded"), name) for name, speech in models.items()]
        model = gr.Dropdown(choices, value=first, label="Model", filterable=False)
    notice = gr.HTML(apply_default_css=False, **start[1])
    with gr.Row():
        with gr.Column(min_width=140, **start[2]) as speaker_part:
            speaker.render()
        with gr.Column(min_width=140):
            language.render()
    instruct = gr.Textbox(label="Instruction", placeholder="Whisper it, slowly", **start[3])
    with gr.Column(**start[6]) as design_part:
        described.render()
    with gr.Column(**start[7]) as clone_part:
        cloning = _cloning(router, model)
    narrating = _narration(router, text, file, language)

    def first_of(chosen: str) -> str:
        return next(label for label, speech in models.items() if speech.config.mode == chosen)

    changing = [mode, notice, speaker_part, instruct, preset_examples, design_examples, design_part, clone_part]
    quiet = {"show_progress": "hidden", "queue": False, **PRIVATE}
    mode.input(first_of, mode, model, **quiet)
    model.change(lambda label: [gr.update(**look) for look in looks(label)], model, changing, **quiet)
    fields: Fields = {"model": model, "text": text, "speaker": speaker, "language": language, "instruct": instruct}
    return {**fields, "description": described, "file": file, **cloning, **narrating}


def _cloning(router: Router, model: gr.Dropdown) -> Fields:
    gr.HTML(CONSENT, apply_default_css=False)
    source = gr.Radio([RECORDED, SAVED], value=RECORDED, label="Clone from")
    with gr.Column() as recorded:
        reference = gr.Audio(
            sources=["upload", "microphone"],
            type="filepath",
            buttons=["download"],
            label=f"Recording, {MIN_SECONDS} to {MAX_SECONDS} seconds",
            elem_id="speech-reference",
        )
        about = "Optional. The exact words make the clone closer. It is cleared when the recording changes."
        words = gr.Textbox(label="Transcript", lines=2, info=about, elem_classes="zs-transient")
        with gr.Row():
            listen = gr.Button("Fill in with Whisper", size="sm", min_width=120)
            keep = gr.Button("Save this voice", size="sm", min_width=120)
        alert = refusals.alert()
        download = gr.DownloadButton("Download the voice", size="sm", variant="primary", visible=False)
    voice = gr.File(label="Saved voice", visible=False, elem_id="speech-voice")

    def transcribe(file: str | None) -> str:
        return transcription.transcribe(read_clip(recording(file)))

    def save(file: str | None, transcript: str, label: str) -> gr.DownloadButton:
        content = router.clone(recording(file), transcript, label).dumps()
        return gr.DownloadButton(value=served(content, VOICE_FILE), visible=True)

    def show(chosen: str) -> list[Any]:
        return [gr.update(visible=chosen == RECORDED), gr.update(visible=chosen == SAVED)]

    quiet = {"show_progress": "hidden", "queue": False, **PRIVATE}
    source.change(show, source, [recorded, voice], **quiet)
    listening = refusals.listen(listen.click, transcribe, reference, [words], alert, concurrency_limit=1)
    saving = refusals.listen(keep.click, save, [reference, words, model], [download], alert, concurrency_limit=1)
    reference.change(None, [reference, words], words, js=FORGET_TRANSCRIPT, cancels=[listening, saving], **PRIVATE)
    # The file on offer is of the inputs as they were.
    gr.on([reference.change, words.change, model.change], lambda: gr.update(visible=False), None, download, **quiet)
    return {"source": source, "reference": reference, "reference_text": words, "voice": voice}


def _document(router: Router, file: gr.File, text: gr.Textbox) -> None:
    def check(document: str | None) -> dict[str, Any]:
        """At once, so that one that cannot be read is refused under its own box."""
        if path := uploaded(document):
            write_script(read_document(path, router.max_document))
        return gr.skip()

    def set_aside(document: str | None) -> dict[str, Any]:
        return gr.update(interactive=not document, info="The document is read in its place." if document else "")

    file.render()
    refusals.listen(file.upload, check, file, [text], refusals.alert(), show_progress="hidden")
    file.change(set_aside, file, text, show_progress="hidden", queue=False, trigger_mode="always_last", **PRIVATE)


def _narration(router: Router, text: gr.Textbox, file: gr.File, language: gr.Dropdown) -> Fields:
    with gr.Accordion("Cast, pronunciations and pace", open=False):
        about = "A preset voice for the lines that begin with each name."
        cast = gr.Textbox(label="Cast", lines=2, placeholder="ANNA=serena\nBEN=ryan", info=about)
        say = gr.Textbox(label="Pronunciations", lines=2, placeholder="Mott=Mot")
        speed = gr.Slider(0.5, 2, 1, step=0.05, label="Pace", info="At the same pitch")
    show = gr.Button("Preview who says what", size="sm")
    alert, preview = refusals.alert(), gr.HTML(apply_default_css=False, elem_classes="zs-preview")

    def rehearse(words: str, document: str | None, roles: str, sounds: str, pace: float, language: str) -> str:
        source = {"file": uploaded(document)} if document else {"text": words}
        given = SpeechParameters(**source, cast=roles, say=sounds, speed=pace, language=language)
        return script_html(router.rehearse(given), read_cast(roles))

    inputs: list[Any] = [text, file, cast, say, speed, language]
    refusals.listen(show.click, rehearse, inputs, [preview], alert)
    gr.on([each.change for each in inputs], None, None, preview, js="() => ''", show_progress="hidden", **PRIVATE)
    return {"speed": speed, "cast": cast, "say": say}


def _timing_only(cause: str | None) -> str:
    return (
        f'<p class="zs-model-notice"><b>Timing only.</b> {escape(cause or "")} This model runs on seeded random '
        "weights: the speed is real, the output is noise.</p>"
    )


def _titled(names: Iterable[str]) -> list[tuple[str, str]]:
    return [(name.replace("_", " ").title(), name) for name in names]
