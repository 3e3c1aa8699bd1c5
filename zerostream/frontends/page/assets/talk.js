// The call: one button, the socket, and the settings that go down it.
const SHORT_CALL = 20; // seconds, for a visitor whose quota has no room for a whole one
const KEPT = "zerostream talk";
let call = null;

const say = (text) => (part("status").textContent = text);
const alert = (cause) => ([part("alert").textContent, part("alert").hidden] = [cause ?? "", !cause]);

function form() {
  const on = [...part("flips").querySelectorAll(":checked")].map(({ name }) => name);
  return { voice: part("voice").value, instructions: part("instructions").value, on };
}

function session() {
  const { voice, instructions, on } = form();
  const audio = { input: { turn_detection: { type: "semantic_vad" } }, output: voice ? { voice } : {} };
  return { type: "realtime", instructions, audio, use: on.join() || "none" };
}

class Call {
  constructor() {
    this.speaker = new Loudspeaker(props.muted, () => this.rest());
    this.unsent = [];
    turns.clear();
    alert(null);
    part("talk").classList.add("zs-calling");
    part("dial").textContent = "Hang up";
  }

  // The microphone comes first, so that no quota is spent while the browser asks for it.
  async listen() {
    say("Waiting for the microphone…");
    try {
      const lost = () => alert("The microphone was disconnected. You can type instead.");
      this.closeMicrophone = await openMicrophone((piece) => this.hear(piece), lost);
    } catch (error) {
      return call === this && !this.socket ? this.end(microphoneAdvice(error)) : alert(microphoneAdvice(error));
    }
    if (call !== this) this.closeMicrophone();
    else if (!this.socket) this.connect();
  }

  connect(seconds) {
    const address = new URL(`v1/realtime?intent=conversation${seconds ? `&seconds=${seconds}` : ""}`, location.href);
    address.protocol = address.protocol.replace("http", "ws");
    const socket = (this.socket = new WebSocket(address));
    Object.assign(this, { short: Boolean(seconds), started: false, failure: null });
    say("Waiting for the GPU…");
    socket.onopen = () => this.update();
    socket.onmessage = ({ data }) => this.take(JSON.parse(data));
    socket.onclose = ({ reason }) => {
      if (this.failure?.code === "insufficient_quota" && !this.short) return this.connect(SHORT_CALL);
      const lost = `The connection was lost. If the server has been restarted, reload the page.`;
      this.end(this.failure?.message ?? (reason || lost));
    };
  }

  send(type, fields) {
    const message = JSON.stringify({ type, ...fields });
    if (this.started || type === "session.update") this.socket?.readyState === WebSocket.OPEN && this.socket.send(message);
    else this.unsent.push(message);
  }

  update() {
    this.send("session.update", { session: session() });
  }

  hear(piece) {
    const loudest = piece.reduce((most, sample) => Math.max(most, Math.abs(sample)), 0);
    part("level").value = Math.max(0.85 * part("level").value, Math.sqrt(loudest / 32768));
    if (this.started) this.send("input_audio_buffer.append", { audio: btoa(String.fromCharCode(...new Uint8Array(piece.buffer))) });
  }

  type(text) {
    if (this.answering) this.send("response.cancel");
    this.dropped = this.answering;
    this.cut();
    const item = { id: `typed_${turns.byItem.size}`, type: "message", role: "user", content: [{ type: "input_text", text }] };
    turns.write(item.id, "user", text);
    this.send("conversation.item.create", { item });
    this.send("response.create");
  }

  cut() {
    const { item, seconds } = this.speaker.stop() ?? {};
    if (item) this.send("conversation.item.truncate", { item_id: item, content_index: 0, audio_end_ms: Math.round(1000 * seconds) });
  }

  rest() {
    if (!this.answering) say(this.closeMicrophone ? "Listening…" : "Type your turn.");
  }

  begin(seconds) {
    const endsAt = performance.now() + 1000 * seconds;
    const tick = () => {
      const left = Math.max(0, Math.round((endsAt - performance.now()) / 1000));
      part("left").textContent = left < 600 ? `${Math.floor(left / 60)}:${String(left % 60).padStart(2, "0")} left` : "";
    };
    [this.started, this.timer] = [true, setInterval(tick, 500)];
    tick();
    this.rest();
    for (const message of this.unsent.splice(0)) this.socket.send(message);
  }

  take({ type, item_id: item, delta, transcript, response, response_id: answer, session, error }) {
    if (type === "session.updated") {
      part("remark").textContent = session.notes ? "A turn ends after half a second of silence." : "";
      if (session.seconds_left && !this.started) this.begin(session.seconds_left);
    } else if (type === "input_audio_buffer.speech_started") {
      this.cut();
      turns.write(item, "user", "");
      say("Hearing you…");
    } else if (type.endsWith("transcription.completed")) {
      turns.write(item, "user", transcript, true);
      if (!transcript) this.rest();
    } else if (type === "response.created") {
      this.answering = response.id;
      alert(null);
      say("Thinking…");
    } else if (type === "response.output_audio_transcript.delta") turns.write(item, "assistant", delta);
    else if (type === "response.output_audio.delta" && answer !== this.dropped) {
      this.speaker.play(item, new Int16Array(Uint8Array.from(atob(delta), (letter) => letter.charCodeAt(0)).buffer));
      say("Speaking…");
    } else if (type === "conversation.item.truncated") turns.cut(item, transcript ?? "");
    else if (type === "response.done") {
      this.answering = null;
      turns.time(response.output[0]?.id, response.receipt);
      if (response.status === "failed") alert(response.status_details.error.message);
      if (!this.speaker.waiting.length && response.status !== "cancelled") this.rest();
    } else if (error && error.code !== "response_cancel_not_active") {
      if (!this.started) return (this.failure = error), this.socket.close();
      this.failure = ["session_expired", "shutting_down", "output_unread"].includes(error.code) ? error : null;
      alert(error.message);
    }
  }

  end(cause) {
    if (this.socket) (this.socket.onclose = this.socket.onmessage = null), this.socket.close();
    this.closeMicrophone?.();
    this.speaker.stop();
    this.speaker.context.close();
    clearInterval(this.timer);
    call = null;
    part("talk").classList.remove("zs-calling");
    [part("dial").textContent, part("level").value, part("left").textContent] = ["Start talking", 0, ""];
    say(this.started ? "The call has ended." : "Not started.");
    alert(cause);
  }
}

part("dial").addEventListener("click", () => (call ? call.end() : (call = new Call()).listen()));
part("typing").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = part("typed").value.trim().toWellFormed?.() ?? part("typed").value.trim();
  if (!text) return;
  call ??= new Call();
  if (!call.socket) call.connect();
  call.type(text);
  part("typed").value = "";
});
part("options").addEventListener("change", () => {
  call?.update();
  try {
    sessionStorage.setItem(KEPT, JSON.stringify(form()));
  } catch {} // a browser may refuse storage to an embedded page
});
window.addEventListener("pagehide", () => call?.end());

let kept = null;
try {
  kept = JSON.parse(sessionStorage.getItem(KEPT));
} catch {}
part("voice").append(...props.voices.map((name) => make("option", { textContent: name, value: name, selected: name === kept?.voice })));
Object.assign(part("instructions"), { placeholder: props.instructions, value: kept?.instructions ?? "" });
for (const [name, on] of Object.entries(props.switches)) {
  const box = make("input", { type: "checkbox", name, checked: kept ? kept.on.includes(name) : on });
  part("flips").appendChild(make("label")).append(box, name);
}
