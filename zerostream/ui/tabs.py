"""Each workload's tab."""

from zerostream.ui.speech_tab import SpeechTab
from zerostream.ui.tab import Tab
from zerostream.ui.text_tab import TextTab
from zerostream.ui.video_tab import VideoTab

TABS: dict[str, type[Tab]] = {"speech": SpeechTab, "video": VideoTab, "text": TextTab}
