"""Narration: a document's script, spoken a segment to a session, and put together as a finished recording."""
