// Plays MP4 fragments as they arrive. They all go into one media source, so the browser's own clock paces the frames,
// and a late fragment only holds the picture where it is.
const TYPE = 'video/mp4; codecs="avc1.64001f"';
const Source = window.MediaSource ?? window.ManagedMediaSource;
const screen = element.querySelector(".zs-screen");
const playButton = element.querySelector(".zs-play");
const clock = element.querySelector(".zs-clock");
const download = element.querySelector(".zs-download");

let source = null;
let buffer = null;
let fragments = [];
let appended = 0;
let playing = false; // what the user wants; the element also pauses to gather its reserve
let reserve = 0; // seconds to gather before going on. It grows each time the model falls behind.
let finished = true;

const received = () => (screen.buffered.length ? screen.buffered.end(screen.buffered.length - 1) : 0);

function advance() {
  if (buffer && !buffer.updating && source.readyState === "open") {
    if (appended < fragments.length) buffer.appendBuffer(fragments[appended++]);
    else if (finished && appended) source.endOfStream();
  }
  const ahead = received() - screen.currentTime;
  if (playing && screen.paused && ahead > 0 && (finished || ahead >= reserve)) screen.play().catch(refused);
  draw();
}

function refused(error) {
  if (error.name === "NotAllowedError") pause(); // anything else is a pause or a new stream that came first
}

function play() {
  if (screen.ended) screen.currentTime = 0;
  [playing, reserve] = [true, 0];
  advance();
}

function pause() {
  playing = false;
  screen.pause();
  draw();
}

function draw() {
  const starved = playing && !finished && screen.paused && received() > 0;
  playButton.textContent = playing ? "Pause" : "Play";
  playButton.disabled = received() === 0;
  clock.textContent = `${screen.currentTime.toFixed(1)} / ${received().toFixed(1)} s${starved ? " · buffering" : ""}`;
}

const output = {
  reset() {
    for (const url of [screen.src, download.href]) URL.revokeObjectURL(url);
    [buffer, fragments, appended, playing, reserve, finished, download.hidden] = [null, [], 0, true, 0, false, true];
    const opening = (source = new Source());
    const open = () => {
      if (source !== opening) return;
      buffer = source.addSourceBuffer(TYPE);
      buffer.addEventListener("updateend", advance);
      advance();
    };
    source.addEventListener("sourceopen", open, { once: true });
    screen.src = URL.createObjectURL(source);
    draw();
  },
  add({ mp4 }) {
    fragments.push(Uint8Array.from(atob(mp4), (character) => character.charCodeAt(0)));
    advance();
  },
  finish() {
    finished = true;
    if (!fragments.length) playing = false;
    // Made here rather than on the server, so that a stream that was stopped can be saved too.
    download.href = URL.createObjectURL(new Blob(fragments, { type: "video/mp4" }));
    download.hidden = !fragments.length;
    advance();
  },
  pause,
};

screen.addEventListener("waiting", () => {
  if (finished || screen.currentTime === 0) return;
  reserve = Math.min(6, Math.max(1, 2 * reserve));
  screen.pause();
  advance();
});
screen.addEventListener("timeupdate", draw);
screen.addEventListener("ended", pause);
playButton.addEventListener("click", () => (playing ? pause() : play()));
