// One run on the server. Its messages are numbered, so after any break the page asks for those that it has not had.
const RUNS = `${window.gradio_config.root.replace(/\/$/, "")}/zerostream/runs`;
const SILENCE_MS = 10_000; // the server sends a heartbeat three times as often
const RETRY_MS = 500;
const SLICE_MS = 30; // the longest that catching up holds the page

// Lets the browser draw and take input. Unlike a timer, it is not slowed in a background tab.
function breathe() {
  const { port1, port2 } = new MessageChannel();
  port2.postMessage(0);
  return new Promise((resolve) => (port1.onmessage = resolve)).then(() => port1.close());
}

async function* linesOf(response, heard) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let line = "";
  for (let read; !(read = await reader.read()).done; ) {
    heard();
    const [first, ...others] = read.value.split("\n");
    line += first;
    for (const next of others) {
      yield line;
      line = next;
    }
  }
}

class RunReader {
  id = null;
  stopped = false;
  over = false;
  #count = 0;
  #connection = null;

  // Besides the server's messages, `receive` gets { type: "connection", lost }.
  constructor(receive) {
    this.receive = (message) => receive(this, message);
  }

  get url() {
    return `${RUNS}/${this.id}`;
  }

  async open() {
    const response = await fetch(RUNS, { method: "POST", signal: AbortSignal.timeout(SILENCE_MS) });
    if (!response.ok) throw new Error(response.statusText);
    this.id = (await response.json()).id;
  }

  stop() {
    this.stopped = true;
    if (this.id && !this.over) fetch(`${this.url}/stop`, { method: "POST", keepalive: true }).catch(() => {});
  }

  // Gives the cause, if the run would not take it.
  async send(message) {
    try {
      const response = await fetch(`${this.url}/send`, { method: "POST", body: JSON.stringify(message) });
      return response.ok ? null : ((await response.json()).cause ?? response.statusText);
    } catch {
      return "The server cannot be reached. Check the connection, and try again.";
    }
  }

  discard() {
    this.stop();
    this.over = true;
    this.#connection?.abort();
  }

  end(outcome, cause) {
    this.discard();
    this.receive({ type: "end", outcome, cause });
  }

  async follow() {
    while (!this.over) {
      const connection = (this.#connection = new AbortController());
      let watchdog;
      const heard = () => {
        clearTimeout(watchdog);
        watchdog = setTimeout(() => connection.abort(), SILENCE_MS);
      };
      heard();
      await this.#read(connection.signal, heard).catch(() => connection.abort());
      clearTimeout(watchdog);
      if (this.over) return;
      this.receive({ type: "connection", lost: true });
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      if (this.stopped) this.stop();
    }
  }

  async #read(signal, heard) {
    const response = await fetch(`${this.url}?from=${this.#count}`, { signal });
    if (response.status === 404) return this.end("gone");
    if (!response.ok) return;
    this.receive({ type: "connection", lost: false });
    let rested = performance.now();
    for await (const line of linesOf(response, heard)) {
      if (this.over) return;
      if (!line.startsWith("data: ")) continue;
      const message = JSON.parse(line.slice(6));
      this.#count++;
      this.over = message.type === "end";
      try {
        this.receive(message);
      } catch (error) {
        reportError(error);
        this.end("failed", `The page could not show the output (${error.message}).`);
      }
      if (performance.now() - rested < SLICE_MS) continue;
      await breathe();
      rested = performance.now();
    }
  }
}
