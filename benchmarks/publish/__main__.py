from benchmarks.publish import pages

for page, content in pages().items():
    page.write_text(content, "utf-8")
