// Plays MP4 fragments as they arrive. They go into one media source, so the browser's own clock paces the frames, and a
// late fragment only holds the picture where it is. That source has little room, so it gets only what is about to play.
const TYPE = 'video/mp4; codecs="avc1.64001f"';
const FPS = 16;
const BLOCK = 12 / FPS; // seconds
const AHEAD = 15; // seconds
const KEY_FRAMES = 4; // seconds within which there is always one
const Source = window.MediaSource ?? window.ManagedMediaSource;
const screen = part("screen");

let run = null;
let source = null;
let buffer = null;
let fragments = []; // each has its bytes, and the time at which it starts
let total = 0; // seconds received
let next = 0; // the fragment to append
let playing = false; // what the user wants; the element also pauses to gather its reserve
let reserve = 0; // seconds to gather before going on. It grows each time the model falls behind.
let finished = true;

function feed() {
  if (!buffer || buffer.updating || source.readyState === "closed") return;
  if (next < fragments.length) {
    if (fragments[next].start > screen.currentTime + AHEAD) return;
    try {
      buffer.appendBuffer(fragments[next].bytes);
      next++;
    } catch (error) {
      if (error.name !== "QuotaExceededError") throw error; // there will be room once more has played
    }
  } else if (finished && next && source.readyState === "open") source.endOfStream();
}

function advance() {
  feed();
  const ahead = total - screen.currentTime;
  if (playing && screen.paused && !screen.ended && ahead > 0 && (finished || ahead >= reserve)) screen.play().catch(refused);
  const position = screen.ended ? total : Math.min(total, screen.currentTime);
  update({ position, total, playing, starved: playing && !finished && screen.paused });
}

function refused(error) {
  if (error.name === "NotAllowedError") pause(); // anything else is a pause or a new stream that came first
}

function play() {
  if (screen.ended) seek(0);
  [playing, reserve] = [true, 0];
  advance();
}

function pause() {
  playing = false;
  screen.pause();
  advance();
}

function seek(seconds) {
  if (!screen.readyState) return;
  next = Math.max(0, fragments.findLastIndex(({ start }) => start <= seconds - KEY_FRAMES));
  [screen.currentTime, reserve] = [seconds, 0];
  advance();
}

// The server adds the index. Without a connection there are still the fragments, which are an MP4 too.
async function mp4() {
  const arrived = fragments.map(({ bytes }) => bytes);
  try {
    const response = await fetch(`${run.url}/file`);
    if (response.ok) return await response.blob();
  } catch {}
  part("status").textContent = "The server could not add an index, so some players will not seek in this MP4.";
  return new Blob(arrived, { type: "video/mp4" });
}

const update = transport({ toggle: () => (playing ? pause() : play()), seek, file: mp4 });

const steering = make("form", { className: "zs-steering" });
const steered = make("input", { type: "checkbox" });
make("label", {}, steering).append(steered, "Steer live");
const direction = make("input", { ariaLabel: "Next prompt", placeholder: "What happens next", disabled: true }, steering);
const [steer, cut] = ["Steer", "Cut"].map((textContent) => make("button", { textContent, disabled: true }, steering));
part("controls").after(steering);
const allowSteering = (allowed) => [direction, steer, cut].forEach((control) => (control.disabled = !allowed));

const confirmation = make("p", { className: "zs-quiet zs-steered", role: "status" });
steering.after(confirmation);
let sent = []; // prompts that the server has taken, and that no block has yet begun with
const quoted = (prompts) => prompts.map((prompt) => `“${prompt}”`).join(" and ");

steered.checked = Boolean(remember("live"));
steered.addEventListener("change", () => remember("live", steered.checked));
direction.addEventListener("input", () => controls.alert(null));
steering.addEventListener("submit", async (event) => {
  event.preventDefault();
  const prompt = direction.value.trim().replace(/\s+/g, " ");
  sent.push(prompt); // its block may arrive before the answer does
  confirmation.textContent = `Sending ${quoted([prompt])}…`;
  const cause = await run.send({ prompt, cut: event.submitter === cut });
  if (finished) return;
  controls.alert(cause);
  if (cause) return void ([sent, confirmation.textContent] = [sent.filter((each) => each !== prompt), ""]);
  direction.value = "";
  if (total - screen.currentTime > 2 * BLOCK) seek(total - BLOCK); // a viewer who is behind would not see it happen
});

function confirm({ prompt, cut }, start) {
  const replaced = sent.splice(0, sent.indexOf(prompt) + 1).slice(0, -1);
  const instead = replaced.length ? `, in place of ${quoted(replaced)}` : "";
  confirmation.textContent = `${cut ? "Cut" : "Steered"} at ${minutes(start)} to ${quoted([prompt])}${instead}.`;
}

const enlarge = make("button", { className: "zs-copy zs-enlarge", textContent: "Full screen" });
part("download").before(enlarge);
const fullScreen = () => (screen.requestFullscreen ?? screen.webkitEnterFullscreen).call(screen);
enlarge.hidden = !document.fullscreenEnabled && !screen.webkitEnterFullscreen;
enlarge.disabled = true;
enlarge.addEventListener("click", fullScreen);
screen.addEventListener("loadedmetadata", () => {
  screen.style.aspectRatio = `${screen.videoWidth} / ${screen.videoHeight}`;
  screen.classList.toggle("zs-tall", screen.videoHeight >= screen.videoWidth);
  enlarge.disabled = false;
});
// In full screen the browser shows controls of its own.
for (const type of ["play", "pause"]) {
  screen.addEventListener(type, () => document.fullscreenElement && (finished || !reserve) && (playing = type === "play"));
}

const output = {
  state: () => (steered.checked ? "live" : null),
  repeat: () => remember("live", (steered.checked = false)), // the timeline now has what was steered
  reset(begun) {
    allowSteering(begun.steerable);
    [sent, confirmation.textContent] = [[], ""];
    URL.revokeObjectURL(screen.src);
    [run, buffer, fragments, total, next, reserve, finished] = [begun, null, [], 0, 0, 0, false];
    playing = props.autoplay && !run.stopped && !run.restored;
    const opening = (source = new Source());
    const open = () => {
      if (source !== opening) return;
      buffer = source.addSourceBuffer(TYPE);
      source.duration = 24 * 3600; // until the end is known: otherwise only what is buffered could be sought
      buffer.addEventListener("updateend", advance);
      advance();
    };
    source.addEventListener("sourceopen", open, { once: true });
    screen.src = URL.createObjectURL(source);
    advance();
  },
  add({ mp4, frames, steered: taken }) {
    if (taken) confirm(taken, total);
    fragments.push({ bytes: decode(mp4), start: total });
    total += frames / FPS;
    advance();
  },
  finish() {
    finished = true;
    allowSteering(false);
    if (sent.length) {
      controls.alert(`${quoted(sent)} came too late: the video had no block left to begin with it.`);
      [direction.value, sent, confirmation.textContent] = [sent.at(-1), [], ""];
    }
    if (!fragments.length) playing = false;
    advance();
  },
  pause,
};

// Starting has a wait of its own. The clock cannot tell it apart, as it may have moved by the time the event comes.
let started = false;
for (const type of ["play", "playing"]) screen.addEventListener(type, () => (started = type === "playing"));
screen.addEventListener("waiting", () => {
  if (finished || screen.seeking || !started || next < fragments.length) return;
  reserve = run.steerable ? BLOCK / 2 : Math.min(6, Math.max(1, 2 * reserve));
  screen.pause();
  advance();
});
screen.addEventListener("timeupdate", advance);
screen.addEventListener("ended", pause);
advance();
