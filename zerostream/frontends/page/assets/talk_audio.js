// The microphone and the loudspeaker, both as 16-bit samples at 24 kHz.
const RATE = 24000;
const CUSHION = 0.04; // seconds of head start for an answer's first chunk

// It runs at the device's own rate, as Firefox joins a microphone to no other. Each sample out is the mean of its span.
const CAPTURE = `registerProcessor("capture", class extends AudioWorkletProcessor {
  piece = new Int16Array(768); filled = 0; sum = 0; covered = 0;
  process([[input = []] = []]) {
    const share = ${RATE} / sampleRate;
    for (const sample of input) {
      for (let left = share; left > 1e-9; ) {
        const taken = Math.min(left, 1 - this.covered);
        this.sum += taken * sample;
        left -= taken;
        if ((this.covered += taken) < 1 - 1e-9) continue;
        this.piece[this.filled++] = 32767 * Math.max(-1, Math.min(1, this.sum));
        this.sum = this.covered = 0;
        if (this.filled === this.piece.length) this.port.postMessage(this.piece.slice(0, this.filled)), (this.filled = 0);
      }
    }
    return true;
  }
});`;

// Returns a function that closes it. Call it from a gesture.
async function openMicrophone(onPiece, onLost) {
  if (!navigator.mediaDevices) throw new DOMException("", "InsecureError");
  const context = new AudioContext();
  try {
    const audio = { echoCancellation: true, noiseSuppression: true, autoGainControl: true, channelCount: 1 };
    const stream = await navigator.mediaDevices.getUserMedia({ audio });
    await context.audioWorklet.addModule(URL.createObjectURL(new Blob([CAPTURE], { type: "text/javascript" })));
    const capture = new AudioWorkletNode(context, "capture", { channelCount: 1, channelCountMode: "explicit" });
    capture.port.onmessage = ({ data }) => onPiece(data);
    context.createMediaStreamSource(stream).connect(capture).connect(context.destination);
    stream.getTracks()[0].onended = onLost;
    context.resume();
    return () => {
      for (const track of stream.getTracks()) track.stop();
      context.close();
    };
  } catch (error) {
    context.close();
    throw error;
  }
}

function microphoneAdvice({ name }) {
  const advice = {
    NotAllowedError: "The microphone was refused. Allow it in the site settings beside the address, and start again.",
    NotFoundError: "No microphone was found. Plug one in, and start again.",
    InsecureError: "A browser offers the microphone only over https or on localhost. Open the page that way.",
  };
  return `${advice[name] ?? "The microphone could not be opened. Another program may have it."} You can type instead.`;
}

class Loudspeaker {
  constructor(muted, onQuiet) {
    this.context = new AudioContext({ sampleRate: RATE });
    this.out = new GainNode(this.context, { gain: muted ? 0 : 1 });
    this.out.connect(this.context.destination);
    this.context.resume();
    Object.assign(this, { onQuiet, waiting: [], until: 0 });
  }

  play(item, samples) {
    const { context } = this;
    const buffer = context.createBuffer(1, samples.length, RATE);
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    if (item !== this.item) {
      [this.item, this.seconds] = [item, 0];
      element.dispatchEvent(new Event("play")); // the page's other players pause
    }
    const at = this.until > context.currentTime ? this.until : context.currentTime + CUSHION;
    const piece = { item, at, before: this.seconds, source: new AudioBufferSourceNode(context, { buffer }) };
    [this.until, this.seconds] = [at + buffer.duration, this.seconds + buffer.duration];
    piece.source.connect(this.out);
    piece.source.start(at);
    piece.source.onended = () => {
      this.waiting = this.waiting.filter((other) => other !== piece);
      if (!this.waiting.length) this.onQuiet();
    };
    this.waiting.push(piece);
  }

  // Returns the item that was cut short, if any, and how much of it was heard.
  stop() {
    const [first] = this.waiting;
    for (const { source } of this.waiting.splice(0)) (source.onended = null), source.stop();
    this.until = 0;
    return first && { item: first.item, seconds: first.before + Math.max(0, this.context.currentTime - first.at) };
  }
}
