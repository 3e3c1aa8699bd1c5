"""From a recording to a voice. It all runs on the host in float32, so it costs no GPU time."""
