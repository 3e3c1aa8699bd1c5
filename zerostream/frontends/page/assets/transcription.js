// Shows each segment beside its time, always as plain text, plays the recording from it, and saves them as text or as subtitles.
const transcript = part("transcript");
transcript.tabIndex = 0;
const waiting = transcript.dataset.empty;
let segments = [];

function saver(label, download, written) {
  const button = make("button", { className: "zs-copy", textContent: label, disabled: true });
  button.addEventListener("click", () => {
    const href = URL.createObjectURL(new Blob([written().join("").trimStart()]));
    make("a", { href, download }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
  return button;
}

const savers = [
  saver("Save the text", "transcript.txt", () => segments.map((each) => each.text)),
  saver("Save as subtitles", "transcript.srt", () => segments.flatMap((each) => each.cues).map((cue, at) => at + 1 + cue)),
];
const row = make("div", { className: "zs-tools" });
row.append(...savers);
const player = make("audio", { controls: true, hidden: true, preload: "none", className: "zs-recording" });
const remark = make("p", { className: "zs-quiet", role: "status" });
transcript.after(player, remark, row);

let chosen = {}; // the form's recording, as { url, track }
let pressed = null; // that of the last run to be asked for
let heard = null; // that of the transcript
let wanted = null; // where to play from, once the player has something that it can play

// A browser plays only the first track, and knows few formats. For the rest, the server makes an MP3.
function convert() {
  remark.textContent = "Preparing the recording for this browser…";
  document.getElementById("transcription-convert").click();
}

function playFrom(seconds) {
  wanted = seconds;
  if (!player.src && heard.track > 1) return convert();
  if (!player.src) player.src = heard.url;
  [player.hidden, player.currentTime] = [false, seconds];
  player.play().catch(() => {});
}

player.addEventListener("error", () => {
  if (player.src === heard?.url) convert();
  else if (player.src) remark.textContent = "The recording cannot be played.";
});
player.addEventListener("timeupdate", () => {
  const line = transcript.children[segments.findLastIndex((each) => each.start <= player.currentTime + 0.05)];
  if (line?.ariaCurrent) return;
  transcript.querySelector("[aria-current]")?.removeAttribute("aria-current");
  if (line) line.ariaCurrent = "true";
});
window.addEventListener("zs-playable", ({ detail: url }) => {
  if (wanted === null) return;
  remark.textContent = url ? "" : "The recording cannot be played.";
  if (!url) return;
  player.src = url;
  playFrom(wanted);
});
window.addEventListener("zs-recording", ({ detail }) => {
  chosen = detail;
  const about = pressed ?? heard;
  if (!about || (about.url === chosen.url && about.track === chosen.track)) return;
  pressed = null;
  output.reset({});
  forget();
});

let answered = false;
let position = 0;
const output = {
  state: () => (pressed = chosen),
  pause: () => player.pause(),
  reset(run) {
    [segments, heard, wanted, answered, position] = [[], run.state, null, false, 0];
    [transcript.dataset.empty, remark.textContent, player.hidden] = [waiting, "", true];
    transcript.replaceChildren();
    player.removeAttribute("src");
    player.load();
    for (const button of savers) button.disabled = true;
  },
  add(chunk) {
    const following = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
    [answered, position] = [true, Math.max(position, chunk.position)];
    if (position) chunk.status = `Streaming… ${minutes(position).slice(0, -2)} heard`;
    for (const segment of chunk.segments) {
      const line = make("p", {}, transcript);
      make("time", { textContent: minutes(segment.start) }, make("button", { title: "Play from here" }, line));
      make("span", { textContent: segment.text.trim(), dir: "auto" }, line);
      line.addEventListener("click", () => getSelection().isCollapsed && playFrom(segment.start));
      segments.push(segment);
    }
    for (const button of savers) button.disabled = !segments.length;
    if (following && player.paused) transcript.scrollTop = transcript.scrollHeight;
  },
  finish() {
    if (answered) transcript.dataset.empty = "No words were heard.";
  },
};
