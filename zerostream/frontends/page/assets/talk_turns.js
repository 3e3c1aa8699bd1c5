// Both sides' words, and under each answer a bar of where its time went. All bars have one scale.
const part = (name) => element.querySelector(`.zs-${name}`);
const make = (tag, fields) => Object.assign(document.createElement(tag), fields);
const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);

const turns = {
  byItem: new Map(),
  longest: 1,

  // Keeps the latest in view, unless the reader has scrolled back.
  change(edit) {
    const log = part("turns");
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    edit(log);
    if (following) log.scrollTop = log.scrollHeight;
  },

  write(item, role, text, whole = false) {
    this.change((log) => {
      if (!this.byItem.has(item)) this.byItem.set(item, log.appendChild(make("p", { className: `zs-${role}`, dir: "auto" })));
      const turn = this.byItem.get(item);
      turn.textContent = whole ? text : turn.textContent + text;
      if (whole && !text) turn.remove();
    });
  },

  cut(item, heard) {
    const turn = this.byItem.get(item);
    const unheard = turn?.textContent.slice(heard.length);
    if (unheard) turn.replaceChildren(heard, make("del", { textContent: unheard, title: "Interrupted before this" }));
  },

  time(item, receipt) {
    if (receipt.answered_ms === null || !this.byItem.has(item)) return;
    const lanes = make("div", { className: "zs-lanes", role: "img" });
    const stages = [
      ["detect", "end of turn", receipt.detection_ms],
      ["hear", "transcript", receipt.transcription_ms],
      ["think", "first token", receipt.first_token_ms],
      ["say", "first sound", receipt.first_sound_ms],
    ].filter(([, , ms]) => ms);
    let at = receipt.work_ms;
    for (const [stage, name, ms] of stages) {
      const bar = lanes.appendChild(make("i", { className: `zs-${stage}`, title: `${name}: ${duration(ms)}` }));
      const share = (part) => `calc(${part} / var(--longest) * 100%)`;
      Object.assign(bar.style, { left: share(stage === "detect" ? 0 : at), width: share(ms) });
      if (stage !== "detect") at += ms;
    }
    const parts = stages.map(([, name, ms]) => `${name} ${duration(ms)}`).join(", ");
    lanes.ariaLabel = parts;
    const receipts = Object.values(receipt.receipts);
    const engaged = [...new Set(receipts.flatMap((each) => each.engaged))];
    const skipped = new Map(receipts.flatMap((each) => Object.entries(each.skipped)));
    const setup = receipts.reduce((sum, each) => sum + each.setup_ms, 0);
    const caption = make("p", { className: "zs-quiet" });
    caption.append(make("b", { textContent: `Answered in ${duration(receipt.answered_ms)}` }), `: ${parts}. `);
    if (setup >= 20) caption.append(`That includes set-up, which is paid once. `);
    const chip = (kind, textContent, title = "") => make("span", { className: `zs-chip ${kind}`, textContent, title });
    caption.append(...engaged.map((name) => chip("zs-ship", name)));
    for (const [name, why] of skipped) if (!engaged.includes(name)) caption.append(chip("zs-skip", `${name} skipped`, why));
    if (receipt.receipts.text && !engaged.length && !skipped.size) caption.append(chip("", "all off"));
    this.change((log) => {
      log.style.setProperty("--longest", (this.longest = Math.max(this.longest, receipt.answered_ms, at)));
      this.byItem.get(item).after(make("div", { className: "zs-timing" }));
      this.byItem.get(item).nextSibling.append(lanes, caption);
    });
  },

  clear() {
    this.byItem.clear();
    this.longest = 1;
    part("turns").replaceChildren();
  },
};
