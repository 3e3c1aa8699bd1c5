// Plays 16-bit chunks as they arrive. Each is scheduled on the audio clock to start exactly where the last one ends.
const RATE = 24000;
const CUSHION = 0.15; // seconds of head start, for the jitter between the first few chunks
const canvas = element.querySelector(".zs-wave");
const playButton = element.querySelector(".zs-play");
const clock = element.querySelector(".zs-clock");
const download = element.querySelector(".zs-download");

let context = null;
let chunks = []; // each has its samples, and the index of the first of them in the whole
let peaks = []; // one for each 10 ms
let total = 0; // samples received
let queued = 0; // samples handed to the audio clock
let origin = null; // the clock's time, in samples, at which sample 0 plays; null while nothing is scheduled
let reserve = 0; // samples to gather before going on. It grows each time the model falls behind.
const sources = new Set();
let playing = false;
let finished = true;

function wake() {
  context ??= new AudioContext({ sampleRate: RATE });
  context.resume();
}
// Browsers allow sound only from a gesture, and the first chunk comes long after the click.
if (props.autoplay) document.addEventListener("click", wake, { capture: true, once: true });

const now = () => context.currentTime * RATE;
const heard = () => (origin === null ? queued : Math.max(0, Math.min(queued, Math.floor(now() - origin))));

function schedule() {
  if (!playing || queued === total) return;
  if (origin !== null && origin + queued < now()) [origin, reserve] = [null, Math.max(RATE, 2 * reserve)];
  if (origin === null) {
    if (!finished && total - queued < reserve) return;
    origin = Math.ceil(now() + CUSHION * RATE) - queued;
  }
  for (const { samples, start } of chunks) {
    if (start + samples.length <= queued) continue;
    const rest = Float32Array.from(samples.subarray(queued - start), (sample) => sample / 32768);
    const buffer = context.createBuffer(1, rest.length, RATE);
    buffer.copyToChannel(rest, 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    source.start((origin + queued) / RATE);
    source.onended = () => sources.delete(source); // a long text would otherwise hold all its buffers
    sources.add(source);
    queued += rest.length;
  }
}

function play() {
  wake();
  if (finished && queued === total) queued = 0;
  [playing, reserve] = [true, 0];
  schedule();
  animate();
}

function pause() {
  [queued, origin, playing] = [heard(), null, false];
  for (const source of sources) source.stop();
  sources.clear();
  draw();
}

let frame = 0;
function animate() {
  cancelAnimationFrame(frame);
  if (playing && finished && heard() === total) pause();
  draw();
  if (playing) frame = requestAnimationFrame(animate);
}

function draw() {
  const position = heard();
  const starved = playing && !finished && total > 0 && (origin === null || position === total);
  playButton.textContent = playing ? "Pause" : "Play";
  playButton.disabled = total === 0;
  clock.textContent = `${(position / RATE).toFixed(1)} / ${(total / RATE).toFixed(1)} s${starved ? " · buffering" : ""}`;

  const width = (canvas.width = canvas.clientWidth * devicePixelRatio);
  const height = (canvas.height = canvas.clientHeight * devicePixelRatio);
  const pen = canvas.getContext("2d");
  const pitch = 4 * devicePixelRatio;
  const span = Math.max(peaks.length, finished ? 1 : 400) / (width / pitch);
  const loudest = peaks.reduce((most, peak) => Math.max(most, peak), 3000);
  for (let bar = 0; bar * pitch < width; bar++) {
    const first = Math.floor(bar * span);
    const peak = Math.max(0, ...peaks.slice(first, Math.max(first + 1, (bar + 1) * span)));
    const size = Math.max(devicePixelRatio, (peak / loudest) * height);
    pen.fillStyle = (first * RATE) / 100 < position ? "#14b8a6" : "#94a3b8";
    pen.fillRect(bar * pitch, (height - size) / 2, pitch * 0.6, size);
  }
}

// Made here rather than on the server, so that a stream that was stopped can be saved too.
function wav() {
  const words = (...values) => new Uint32Array(values);
  const format = words(16, 0x00010001, RATE, 2 * RATE, 0x00100002); // PCM, mono, 16 bits
  const parts = ["RIFF", words(36 + 2 * total), "WAVEfmt ", format, "data", words(2 * total)];
  return new Blob([...parts, ...chunks.map(({ samples }) => samples)], { type: "audio/wav" });
}

const output = {
  reset() {
    pause();
    [chunks, peaks, total, queued, finished, download.hidden] = [[], [], 0, 0, false, true];
    URL.revokeObjectURL(download.href);
    if (props.autoplay) play();
    else draw();
  },
  add({ pcm, timing_only: noise }) {
    if (noise && total === 0) pause(); // one model of several may be on random weights
    const samples = new Int16Array(Uint8Array.from(atob(pcm), (character) => character.charCodeAt(0)).buffer);
    chunks.push({ samples, start: total });
    total += samples.length;
    schedule();
    for (let at = 0; at < samples.length; at += RATE / 100) {
      peaks.push(samples.subarray(at, at + RATE / 100).reduce((most, sample) => Math.max(most, Math.abs(sample)), 0));
    }
    draw();
  },
  finish() {
    finished = true;
    schedule();
    [download.href, download.hidden] = [URL.createObjectURL(wav()), total === 0];
    draw();
  },
  pause,
};

playButton.addEventListener("click", () => (playing ? pause() : play()));
new ResizeObserver(draw).observe(canvas);
