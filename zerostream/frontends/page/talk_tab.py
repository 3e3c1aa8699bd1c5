"""The Talk tab. Its script is a client of `/v1/realtime`, so it has no events of Gradio's."""

from __future__ import annotations

from collections.abc import Mapping

import gradio as gr

from optim import SWITCHES
from zerostream.core.workload import Workload
from zerostream.frontends.http.voices import DESIGNED, Voices
from zerostream.frontends.page.tab import Presets, asset
from zerostream.pipelines.conversation.settings import INSTRUCTIONS
from zerostream.serving.runner import default_options


def build(workloads: Mapping[str, Workload], voices: Voices, presets: Presets) -> None:
    if seeded := [name for name, workload in workloads.items() if workload.weights == "seeded"]:
        muted = " The sound would be noise, and is muted." * ("speech" in seeded)
        notice = f"<b>Random weights</b> for {' and '.join(seeded)}: the timing is real, and no more.{muted}"
        gr.HTML(f'<p class="zs-notice">{notice}</p>', apply_default_css=False)
    use = presets.use or default_options(workloads["speech"])
    gr.HTML(
        html_template=asset("talk.html"),
        js_on_load="".join(map(asset, ("talk_audio.js", "talk_turns.js", "talk.js"))),
        elem_id="talk",
        apply_default_css=False,
        voices=[name for name in voices.names if name != DESIGNED],
        switches={name: name in use.names for name in SWITCHES},
        instructions=INSTRUCTIONS,
        muted="speech" in seeded,
    )
