// The two buttons and the status line. A result stays until the next run has something to show in its place.
const part = (name) => element.querySelector(`.zs-${name}`);
const ENDINGS = {
  done: "Done.",
  stopped: "Stopped.",
  max_tokens: "Cut short: it reached the token limit.",
  max_frames: "Cut short: it reached the frame limit.",
  runaway_cap: "Cut short: the model did not end its speech, which was stopped at the cap.",
  refused: "Not started.",
  failed: "Failed.",
  abandoned: "The connection was lost for too long, so the run was stopped. What it had made is here.",
  gone: "The connection was lost, and the server no longer has the run. What had arrived is here.",
};

// Gradio reloads the page if one of its own calls finds the connection down. What is kept here outlasts that.
function remember(key, value) {
  try {
    if (value === undefined) return JSON.parse(sessionStorage.getItem(`zerostream ${props.name} ${key}`));
    sessionStorage.setItem(`zerostream ${props.name} ${key}`, JSON.stringify(value));
  } catch {
    return null; // a browser may refuse storage to an embedded page
  }
}

// `view` has reset(run), finish(), status() and a method for each type of output message, which may return a status.
// It may have press(), accept(), halt(), state(), whose value goes to the server with the form's, and repeat(state).
function panel(view) {
  let asked = null; // pressed for, and not yet accepted
  let latest = null; // accepted: the status line is about this one
  let shown = null; // the output is this one's
  let pressed = null; // the last that was asked for
  let status = part("status").textContent;
  let judged = {}; // the values that the alert is about. It stays until one of them changes.

  const fill = followForm({
    onEdit(form) {
      if (Object.keys(judged).some((name) => JSON.stringify(form[name]) !== JSON.stringify(judged[name]))) alert(null);
    },
    onSend(form) {
      judged = pressed.form = form;
      if (pressed === shown) keep(pressed);
    },
    onLoss(cause, form) {
      judged = form;
      alert(cause);
    },
  });
  const keep = ({ id, state, form }) => remember("run", { id, state, form });

  function say(text, lost = false) {
    if (!lost) status = text;
    if (part("status").textContent !== text) part("status").textContent = text;
  }
  function alert(cause) {
    [part("alert").textContent, part("alert").hidden] = [cause ?? "", !cause];
  }
  function mark() {
    const running = Boolean(latest && !latest.over);
    part("panel").classList.toggle("zs-running", running || Boolean(asked));
    part("panel").classList.toggle("zs-waiting", running && latest !== shown);
  }

  function accept(run) {
    if (run !== asked) return run.discard();
    if (latest === shown) latest?.stop();
    else latest.discard();
    [asked, latest] = [null, run];
    view.halt?.();
    view.accept?.();
    if (!run.stopped) say("Waiting for the GPU…");
  }

  function end(run, { outcome, cause }) {
    if (run === shown) view.finish();
    const unheard = run.restored && run !== shown;
    const speaks = run === asked ? !latest || latest.over : run === latest && !asked;
    if (["done", "stopped"].includes(outcome)) outcome = run.outcome ?? outcome; // a receipt knows best
    if (speaks) say(unheard ? "Ready." : ENDINGS[outcome]);
    if (cause && (run === asked || run === latest)) alert(cause);
    if (run === asked) asked = null;
  }

  // A button that puts back the form of `run`, with the `settled` values, such as the seed that was drawn.
  function repeater(run, settled) {
    const button = Object.assign(document.createElement("button"), { className: "zs-copy zs-repeat" });
    button.textContent = "Fill the form to repeat this";
    button.addEventListener("click", () => {
      fill({ ...run.form, ...settled, ...view.repeat?.(run.state) });
      alert(null);
      say(`The form is as it was for that run. Press ${part("start").textContent} to repeat it.`);
      part("start").focus();
    });
    return button;
  }

  // For an output that the user has cleared. Whatever is still on its way belongs to it.
  function abandon() {
    for (const run of [asked, latest, shown]) run?.discard();
    asked = latest = shown = null;
    remember("run", null);
    alert(null);
    say("Ready.");
    mark();
  }

  function receive(run, message) {
    if (![asked, latest, shown].includes(run)) return run.discard();
    const speaks = run === latest && !run.stopped;
    if (message.type === "accepted") accept(Object.assign(run, { steerable: message.steerable }));
    else if (message.type === "end") end(run, message);
    else if (message.type === "connection") say(message.lost ? "The connection was lost. Reconnecting…" : status, true);
    else if (message.type === "status") {
      if (speaks) say(view.status(message, run === shown));
    } else {
      if (run !== shown) {
        shown?.discard();
        shown = run;
        keep(run);
        view.reset(run);
      }
      const text = view[message.type](message, run);
      if (text && speaks) say(text);
    }
    mark();
  }

  part("start").addEventListener("click", async ({ detail: clicks }) => {
    if (asked && !asked.stopped && !asked.restored) return;
    if (clicks > 1 && latest && !latest.over && !latest.stopped) return; // a double click must not cost quota twice
    asked?.discard();
    const run = (asked = pressed = new RunReader(receive));
    run.state = view.state?.();
    view.press?.();
    alert(null);
    if (!latest || latest.over || latest.stopped) say("Starting…");
    mark();
    try {
      await run.open();
    } catch {
      return run.end("refused", "The server cannot be reached. Check the connection, and try again.");
    }
    if (run.over) return;
    if (run.stopped) return run.end("stopped");
    run.follow();
    trigger("submit", { run: run.id, state: run.state });
  });

  part("stop").addEventListener("click", () => {
    view.halt?.();
    for (const run of [asked, latest]) {
      if (!run || run.over) continue;
      run.stop();
      say("Stopping…");
    }
  });

  // Gradio itself turned the event away, and has said why in a toast.
  part("panel").addEventListener("zs-failed", () => {
    const toast = document.querySelector(".toast-message-text.error")?.textContent;
    asked?.end("refused", toast?.trim() || "The server did not take the request. Please try again.");
  });

  window.addEventListener("pagehide", () => [asked, latest].forEach((run) => run?.stop()));
  if (remember("run")) {
    asked = Object.assign(new RunReader(receive), remember("run"), { restored: true });
    asked.follow();
  }
  return { repeater, abandon, alert };
}
