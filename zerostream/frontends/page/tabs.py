"""Each workload's tab."""

from zerostream.frontends.page.speech_tab import SpeechTab
from zerostream.frontends.page.tab import Tab
from zerostream.frontends.page.text_tab import TextTab
from zerostream.frontends.page.transcription_tab import TranscriptionTab
from zerostream.frontends.page.video_tab import VideoTab

TABS: dict[str, type[Tab]] = {
    "speech": SpeechTab,
    "video": VideoTab,
    "text": TextTab,
    "transcription": TranscriptionTab,
}
