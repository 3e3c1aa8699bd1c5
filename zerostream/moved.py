"""Released import paths and names, which go on working from where the code now lives."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec

# Each released module, and the modules that now hold its names.
MODULES = {
    "catalogue": "serving.catalogue",
    "checkpoints": "weights.checkpoints weights.hub",
    "cli": "frontends.cli",
    "cli.arguments": "frontends.cli.arguments frontends.cli.flags frontends.cli.study",
    "cli.commands": "frontends.cli.stream frontends.cli.study frontends.cli.serve",
    "errors": "core.errors",
    "fidelity": "core.fidelity",
    "kind": "core.spec core.progress",
    "kinds": "workloads.registry",
    "packages": "serving.packages",
    "precompile": "serving.precompile",
    "prefill": "workloads.prefill",
    "readback": "workloads.readback",
    "receipt": "core.receipt",
    "runner": "serving.runner core.events",
    "seeded": "weights.seeded",
    "speech": "workloads.speech",
    "speech.audio": "workloads.speech.audio",
    "speech.check": "frontends.cli.check",
    "speech.cloning": "workloads.speech.cloning",
    "speech.cloning.clip": "workloads.speech.cloning.clip",
    "speech.cloning.code_encoder": "workloads.speech.cloning.code_encoder",
    "speech.cloning.speaker_encoder": "workloads.speech.cloning.speaker_encoder",
    "speech.cloning.voice": "workloads.speech.cloning.voice",
    "speech.codec": "workloads.speech.codec",
    "speech.codec_layers": "workloads.speech.codec_layers",
    "speech.config": "workloads.speech.config",
    "speech.engine": "workloads.speech.engine workloads.speech.script",
    "speech.files": "workloads.speech.files",
    "speech.frames": "workloads.speech.frames",
    "speech.fused_codec": "workloads.speech.fused_codec",
    "speech.kind": "workloads.speech.spec",
    "speech.listener": "workloads.speech.transcription",
    "speech.loader": "workloads.speech.loader",
    "speech.model": "workloads.speech.model",
    "speech.picker": "workloads.speech.router",
    "speech.prompt": "workloads.speech.prompt",
    "speech.request": "workloads.speech.request",
    "speech.shared_codec": "workloads.speech.shared_codec",
    "speech.text": "workloads.speech.text",
    "speech.vocoder": "workloads.speech.vocoder",
    "speech.workload": "workloads.speech.workload",
    "text": "workloads.text",
    "text.chat": "workloads.text.chat",
    "text.engine": "workloads.text.engine workloads.text.reply",
    "text.kind": "workloads.text.spec",
    "text.loader": "workloads.text.loader",
    "text.model": "workloads.text.model",
    "text.workload": "workloads.text.workload",
    "ui": "frontends.page",
    "ui.api": "frontends.page.api",
    "ui.bridge": "frontends.page.gpu_call",
    "ui.files": "frontends.page.files",
    "ui.page": "frontends.page.page",
    "ui.results_tab": "frontends.page.results_tab",
    "ui.speech_api": "frontends.page.speech_api",
    "ui.speech_form": "frontends.page.speech_form",
    "ui.speech_tab": "frontends.page.speech_tab",
    "ui.stream_panel": "frontends.page.stream_panel",
    "ui.streaming": "frontends.page.streaming frontends.page.released",
    "ui.study_panels": "frontends.page.study_panels frontends.page.released",
    "ui.tab": "frontends.page.tab",
    "ui.tabs": "frontends.page.tabs",
    "ui.text_tab": "frontends.page.text_tab",
    "ui.video_tab": "frontends.page.video_tab",
    "ui.views": "frontends.page.views frontends.page.released",
    "upload": "weights.upload",
    "video": "workloads.video",
    "video.config": "workloads.video.config",
    "video.decoders": "workloads.video.decoders",
    "video.engine": "workloads.video.engine",
    "video.fused": "workloads.video.fused workloads.video.attention",
    "video.fused_taehv": "workloads.video.fused_taehv",
    "video.kind": "workloads.video.spec",
    "video.loader": "workloads.video.loader",
    "video.model": "workloads.video.model",
    "video.mp4": "workloads.video.mp4",
    "video.parts": "workloads.video.weights",
    "video.passes": "workloads.video.denoiser",
    "video.request": "workloads.video.request",
    "video.window": "workloads.video.window",
    "video.workload": "workloads.video.workload",
    "worker": "serving.service serving.jobs serving.tasks core.events",
    "workload": "core.workload core.requests core.events core.engine",
}
NAMES = {
    "CheckpointParts": "CheckpointWeights",
    "KINDS": "WORKLOADS",
    "Kind": "WorkloadSpec",
    "Parts": "VideoWeights",
    "Passes": "Denoiser",
    "Picker": "Router",
    "SHARES": "KV_SPLITS",
    "SeededParts": "SeededWeights",
    "SpeechKind": "SpeechSpec",
    "TextKind": "TextSpec",
    "VideoKind": "VideoSpec",
}


class _Finder:
    """Hands over to `optim`'s hook only when a released path is asked for, as importing `optim` imports torch."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "zerostream" or module not in MODULES:
            return None
        from optim.moved import Moved

        return Moved(package, MODULES, NAMES).find_spec(name)


sys.meta_path.append(_Finder())
