// Shows each segment beside its time, always as plain text, and saves them as text or as subtitles.
const transcript = part("transcript");
transcript.tabIndex = 0;
const waiting = transcript.dataset.empty;
let segments = [];

function saver(label, download, written) {
  const button = make("button", { className: "zs-copy", textContent: label, disabled: true });
  button.addEventListener("click", () => {
    const href = URL.createObjectURL(new Blob([segments.map(written).join("").trimStart()]));
    make("a", { href, download }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
  return button;
}

const savers = [
  saver("Save the text", "transcript.txt", (segment) => segment.text),
  saver("Save as subtitles", "transcript.srt", (segment) => segment.cue),
];
const row = make("div", { className: "zs-tools" });
row.append(...savers);
transcript.after(row);

let heard = false;
const output = {
  reset() {
    [segments, heard, transcript.dataset.empty] = [[], false, waiting];
    transcript.replaceChildren();
    for (const button of savers) button.disabled = true;
  },
  add(chunk) {
    const following = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
    heard = true;
    for (const segment of chunk.segments) {
      const line = make("p", {}, transcript);
      make("time", { textContent: minutes(segment.start) }, line);
      make("span", { textContent: segment.text.trim(), dir: "auto" }, line);
      segments.push(segment);
    }
    for (const button of savers) button.disabled = !segments.length;
    if (following) transcript.scrollTop = transcript.scrollHeight;
  },
  finish() {
    if (heard) transcript.dataset.empty = "No words were heard.";
  },
};
