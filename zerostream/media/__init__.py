"""Audio in and out, subtitles, documents and scripts. Nothing here needs a model or a GPU."""
