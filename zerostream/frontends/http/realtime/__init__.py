"""`/v1/realtime`: conversations, transcription sessions, and text that is read aloud."""
