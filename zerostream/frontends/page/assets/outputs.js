// What the tabs' scripts share.
function decode(base64) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(base64);
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

function make(tag, properties, parent) {
  const made = Object.assign(document.createElement(tag), properties);
  parent?.append(made);
  return made;
}

function minutes(seconds) {
  const tenths = Math.floor(seconds * 10 + 1e-6);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

// Wires Play, the seek bar and Download to `player`, and returns the function that brings them up to date.
function transport(player) {
  const [button, clock, download] = ["play", "clock", "download"].map(part);
  const bar = make("input", { type: "range", className: "zs-seek", ariaLabel: "Position", max: 0, step: "any" });
  part("controls").before(bar);
  const put = (node, text) => node.textContent !== text && (node.textContent = text);
  let dragging = false;
  let length = 0;

  button.addEventListener("click", player.toggle);
  bar.addEventListener("input", () => player.seek(bar.valueAsNumber));
  bar.addEventListener("pointerdown", () => (dragging = true));
  for (const name of ["pointerup", "pointercancel"]) window.addEventListener(name, () => (dragging = false));
  bar.addEventListener("keydown", (event) => {
    const direction = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 }[event.key];
    if (!direction) return;
    event.preventDefault();
    player.seek(Math.max(0, Math.min(length, bar.valueAsNumber + direction * Math.min(5, length / 10))));
  });
  download.href = "#";
  download.addEventListener("click", async (event) => {
    event.preventDefault();
    const href = URL.createObjectURL(await player.file());
    make("a", { href, download: download.download }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });

  return ({ position, total, span = total, playing, starved }) => {
    length = total;
    put(button, playing ? "Pause" : "Play");
    put(clock, `${minutes(position)} / ${minutes(total)}${starved ? " · buffering" : ""}`);
    button.disabled = bar.disabled = download.hidden = total === 0;
    if (!dragging) [bar.max, bar.value, bar.ariaValueText] = [span, position, minutes(position)];
  };
}

// An output that shows text as it arrives, always as plain text. `scroller` is what follows its end.
function plainText(reply, scroller = reply) {
  const copy = make("button", { className: "zs-copy", textContent: "Copy", disabled: true });
  const tools = make("div", { className: "zs-tools" });
  tools.append(copy);
  scroller.after(tools);
  [scroller.tabIndex, reply.dir] = [0, "auto"];
  copy.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(reply.textContent);
    } catch {
      // There is no clipboard API over plain HTTP, which is how a server on the local network is reached.
      getSelection().selectAllChildren(reply);
      if (!document.execCommand("copy")) return;
    }
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  });
  return {
    reset() {
      reply.replaceChildren();
      copy.disabled = true;
    },
    add({ text }) {
      const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
      reply.append(text);
      copy.disabled = false;
      if (following) scroller.scrollTop = scroller.scrollHeight;
    },
    finish() {},
  };
}
