// Shows each segment beside its time, always as plain text, and saves them as text or as subtitles.
const transcript = part("transcript");
Object.assign(transcript, { tabIndex: 0 });
const waiting = transcript.dataset.empty;
const clock = (seconds) => `${Math.floor(seconds / 60)}:${(seconds % 60).toFixed(1).padStart(4, "0")}`;
let segments = [];

function saver(label, download, written) {
  const button = make("button", { className: "zs-copy", textContent: label, disabled: true });
  button.addEventListener("click", () => {
    const href = URL.createObjectURL(new Blob([segments.map(written).join("").trimStart()]));
    make("a", { href, download }).click();
    URL.revokeObjectURL(href);
  });
  return button;
}

const savers = [
  saver("Save the text", "transcript.txt", (segment) => segment.text),
  saver("Save as subtitles", "transcript.srt", (segment) => segment.cue),
];
const row = make("div", { className: "zs-savers" });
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
      const line = make("p", {});
      line.append(make("time", { textContent: clock(segment.start) }));
      line.append(make("span", { textContent: segment.text.trim(), dir: "auto" }));
      transcript.append(line);
      segments.push(segment);
    }
    for (const button of savers) button.disabled = !segments.length;
    if (following) transcript.scrollTop = transcript.scrollHeight;
  },
  finish() {
    if (heard) transcript.dataset.empty = "No words were heard.";
  },
};
