// Plays 16-bit chunks as they arrive. Each is scheduled on the audio clock to start exactly where the last one ends.
const RATE = 24000;
const CUSHION = 0.15; // seconds of head start, for the jitter between the first few chunks
const AHEAD = 20 * RATE; // the audio thread visits every source that waits, so only so much is handed to it
const PEAKS = 2048; // the most that are kept, so that drawing costs the same at any length
const canvas = part("wave");

let context = null;
let chunks = []; // each has its samples, the index of the first of them in the whole, and its words
let peaks = [];
let stride = RATE / 100; // samples to a peak
let loudest = 0;
let total = 0; // samples received
let queued = 0; // samples handed to the audio clock
let origin = null; // the clock's time, in samples, at which sample 0 plays; null while nothing is scheduled
let reserve = 0; // samples to gather before going on. It grows each time the model falls behind.
const sources = new Set();
let playing = false;
let finished = true;
let wanted = () => true; // whether this run may start to play by itself

const now = () => context.currentTime * RATE;
let from = 0; // where the present stretch of playing began
const heard = () => (origin === null ? queued : Math.max(from, Math.min(queued, Math.floor(now() - origin))));

function wake() {
  context ??= new AudioContext({ sampleRate: RATE });
  context.resume();
}

function chunkAt(sample) {
  let [low, high] = [0, chunks.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (chunks[middle].start <= sample) low = middle;
    else high = middle - 1;
  }
  return chunks[low];
}

function schedule() {
  if (!playing || queued === total) return;
  if (origin !== null && origin + queued < now()) [origin, reserve] = [null, Math.max(RATE, 2 * reserve)];
  if (origin === null) {
    if (!finished && total - queued < reserve) return;
    [origin, from] = [Math.ceil(now() + CUSHION * RATE) - queued, queued];
  }
  while (queued < total && queued - heard() < AHEAD) {
    const { samples, start } = chunkAt(queued);
    const rest = samples.subarray(queued - start);
    const buffer = context.createBuffer(1, rest.length, RATE);
    const channel = buffer.getChannelData(0);
    for (let at = 0; at < rest.length; at++) channel[at] = rest[at] / 32768;
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    source.start((origin + queued) / RATE);
    // This is what keeps a background tab playing, where timers and frames stop.
    source.onended = () => sources.delete(source) && schedule();
    sources.add(source);
    queued += rest.length;
  }
}

function play() {
  wake();
  canvas.dispatchEvent(new Event("play"));
  if (finished && queued === total) queued = 0;
  [playing, reserve] = [true, 0];
  schedule();
  draw();
}

function silence() {
  [queued, origin] = [heard(), null];
  for (const source of sources) source.stop();
  sources.clear();
}

function pause() {
  silence();
  playing = false;
  draw();
}

function seek(seconds) {
  silence();
  [queued, reserve] = [Math.min(total, Math.round(seconds * RATE)), 0];
  schedule();
  draw();
}

function measure(samples) {
  for (let at = 0; at < samples.length; ) {
    if (total + at >= PEAKS * stride) {
      peaks = Array.from({ length: PEAKS / 2 }, (_, index) => Math.max(peaks[2 * index], peaks[2 * index + 1]));
      stride *= 2;
    }
    const index = Math.floor((total + at) / stride);
    let peak = peaks[index] ?? 0;
    for (const end = Math.min(samples.length, (index + 1) * stride - total); at < end; at++) {
      peak = Math.max(peak, Math.abs(samples[at]));
    }
    [peaks[index], loudest] = [peak, Math.max(loudest, peak)];
  }
}

let timer = null;
const drawSoon = () => (timer ??= setTimeout(draw, 100));

function draw() {
  clearTimeout(timer);
  timer = null;
  const position = heard();
  if (playing && finished && position === total) return pause();
  const span = Math.max(total, finished ? 1 : 4 * RATE);
  const starved = playing && !finished && (origin === null || position === total);
  update({ position: position / RATE, total: total / RATE, span: span / RATE, playing, starved });
  drawWave(position, span);
  const said = chunkAt(position)?.words ?? "";
  if (words.textContent !== said) words.textContent = said;
  if (playing) drawSoon();
}

let drawn = "";
function drawWave(position, span) {
  const { width, height } = canvas;
  const pitch = 4 * devicePixelRatio;
  const bars = width / pitch;
  const played = Math.ceil((position / span) * bars);
  if (drawn === (drawn = [width, height, total, span, played].join())) return;
  const pen = canvas.getContext("2d");
  const each = span / stride / bars;
  pen.clearRect(0, 0, width, height);
  for (let bar = 0; bar < bars; bar++) {
    const first = Math.floor(bar * each);
    const peak = Math.max(0, ...peaks.slice(first, Math.max(first + 1, (bar + 1) * each)));
    const size = Math.max(devicePixelRatio, (peak / Math.max(3000, loudest)) * height);
    pen.fillStyle = bar < played ? "#14b8a6" : "#94a3b8";
    pen.fillRect(bar * pitch, (height - size) / 2, pitch * 0.6, size);
  }
}

// Made here rather than on the server, so that it needs no connection.
async function wav() {
  const numbers = (...values) => new Uint32Array(values);
  const format = numbers(16, 0x00010001, RATE, 2 * RATE, 0x00100002); // PCM, mono, 16 bits
  const parts = ["RIFF", numbers(36 + 2 * total), "WAVEfmt ", format, "data", numbers(2 * total)];
  for (const left = chunks.map(({ samples }) => samples); left.length; await breathe()) {
    parts.push(new Blob(left.splice(0, 64))); // a blob copies its parts, and hours of them would freeze the page
  }
  return new Blob(parts, { type: "audio/wav" });
}

const update = transport({ toggle: () => (playing ? pause() : play()), seek, file: wav });
const words = make("p", { className: "zs-words", dir: "auto" });
part("controls").after(words);

document.addEventListener("play", ({ target }) => target !== canvas && !target.muted && playing && pause(), true);

const output = {
  press: wake, // browsers allow sound only from a gesture, and the first chunk comes long after it
  reset(run) {
    silence();
    [chunks, peaks, stride, loudest, total, queued] = [[], [], RATE / 100, 0, 0, 0];
    [playing, finished, drawn, wanted] = [false, false, "", () => !run?.stopped && !run?.restored];
    draw();
  },
  add({ pcm, timing_only: noise = !props.autoplay, words: said }) {
    const samples = new Int16Array(decode(pcm).buffer);
    const first = total === 0;
    chunks.push({ samples, start: total, words: said });
    measure(samples);
    total += samples.length;
    if (first && !noise && wanted()) play();
    schedule();
    drawSoon();
  },
  finish() {
    finished = true;
    schedule();
    draw();
  },
  pause,
};

new ResizeObserver(() => {
  [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, canvas.clientHeight * devicePixelRatio];
  drawn = "";
  draw();
}).observe(canvas);
