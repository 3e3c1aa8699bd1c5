// Feeds a stream's messages to `output`, which the workload's own script defines, and keeps the figures current.
const live = element.querySelector(".zs-live");
const show = (name, text) => (live.querySelector(`.zs-${name}`).textContent = text);
const duration = (ms) => (ms >= 1000 ? `${(ms / 1000).toFixed(1)} s` : `${Math.round(ms)} ms`);
let run = null;
let handled = 0;
let running = false;

function showProgress(steps, ms) {
  const rate = (steps / ms) * 1000;
  show("made", `${steps} ${props.step_name}${steps === 1 ? "" : "s"}`);
  if (props.step_seconds) show("speed", `${(rate * props.step_seconds).toPrecision(3)}× real time`);
  else show("speed", `${rate.toFixed(rate < 100 ? 1 : 0)} ${props.step_name}s/s`);
}

function end(status) {
  if (!running) return;
  running = false;
  output.finish();
  show("status", status);
}

const handlers = {
  status: ({ message }) => show("status", message),
  chunk(chunk) {
    if (live.querySelector(".zs-first").textContent === "–") show("first", duration(chunk.elapsed_ms));
    showProgress(chunk.steps, chunk.elapsed_ms);
    show("status", chunk.status ?? "Streaming…");
    output.add(chunk);
  },
  receipt({ receipt }) {
    showProgress(receipt.steps, receipt.run_ms);
    show("setup", duration(receipt.setup_ms));
    end("Done.");
  },
};

watch("value", () => {
  const { run: current, count, messages } = props.value ?? {};
  if (!messages) return;
  if (current !== run) {
    [run, handled, running] = [current, 0, true];
    for (const name of ["first", "speed", "made", "setup"]) show(name, "–");
    output.reset();
  }
  for (; running && handled < count; handled++) {
    const message = messages[`m${handled}`];
    if (message) handlers[message.type](message);
    else end("This page fell too far behind the stream, and the output ends early. Run it again with the page in view.");
  }
});

live.addEventListener("zs-failed", () => end("Failed."));
live.addEventListener("zs-stop", () => {
  output.pause?.();
  end("Stopped.");
});
