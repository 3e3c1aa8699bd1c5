"""A spoken conversation: Whisper hears each turn, a chat model answers it, and speech says the answer."""
