// Feeds a stream's messages to `output`, which the workload's own script defines, and keeps the figures current.
const live = part("live");
const show = (name, text) => (part(name).textContent = text);
const duration = (ms) => (ms >= 1000 ? `${(ms / 1000).toFixed(1)} s` : `${Math.round(ms)} ms`);
const receiptBox = () => document.getElementById(`${props.workload}-receipt`);
let streaming = "Streaming…";

function showProgress(steps, ms) {
  const rate = (steps / ms) * 1000;
  show("made", `${steps.toLocaleString("en")} ${props.step_name}${steps === 1 ? "" : "s"}`);
  if (!steps) return;
  if (props.step_seconds) show("speed", `${Number((rate * props.step_seconds).toPrecision(3))}× real time`);
  else show("speed", `${rate.toFixed(rate < 100 ? 1 : 0)} ${props.step_name}s/s`);
}

function clearFigures() {
  for (const name of ["first", "speed", "made", "setup"]) show(name, "–");
  receiptBox()?.replaceChildren();
}

// For an output that the user has cleared.
function forget() {
  clearFigures();
  controls.abandon();
}

const controls = panel({
  press: () => output.press?.(),
  state: () => output.state?.(),
  repeat: (state) => output.repeat?.(state),
  halt: () => output.pause?.(),
  accept: () => (streaming = "Streaming…"),
  reset(run) {
    clearFigures();
    output.reset(run);
  },
  // The GPU is far ahead of the listener, so its place in the text is given only as a share.
  status({ message, done }) {
    return done === null ? message : (streaming = `Streaming… ${Math.floor(100 * done)}% made`);
  },
  chunk(chunk) {
    if (part("first").textContent === "–") show("first", duration(chunk.elapsed_ms));
    showProgress(chunk.steps, chunk.elapsed_ms);
    output.add(chunk);
    return chunk.status ?? streaming;
  },
  receipt({ receipt, html, settled }, run) {
    const reason = receipt.stop_reason === "cancelled" ? "stopped" : receipt.stop_reason;
    run.outcome = reason in ENDINGS ? reason : "done";
    showProgress(receipt.steps, receipt.run_ms);
    show("setup", duration(receipt.setup_ms));
    receiptBox().innerHTML = html;
    receiptBox().querySelector("details").before(controls.repeater(run, settled));
  },
  finish: () => output.finish(),
});

// Ctrl+Enter in the form presses the main button of the panel in view.
const workspace = element.closest(".zs-workspace");
workspace.querySelector(".zs-form").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  [...workspace.querySelectorAll(".zs-start")].find((button) => button.offsetParent)?.click();
});
