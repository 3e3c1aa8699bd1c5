// A conversation, which the browser keeps. Sending adds a turn, and "Answer again" replaces the last reply.
const reply = part("reply");
const [thread, turns] = [make("div", { className: "zs-thread" }), make("div", {})];
reply.before(thread);
thread.append(turns, reply);
const text = plainText(reply, thread);
const [restart, again] = ["New conversation", "Answer again"].map((textContent) =>
  make("button", { className: "zs-copy", textContent }),
);
part("tools").prepend(restart, again);
let messages = []; // before the last prompt
let prompt = null; // the last, which the reply answers
let repeating = false;

const promptBox = () => element.closest(".zs-workspace").querySelector(".zs-form textarea");
const prompted = () => (prompt === null ? messages : [...messages, { role: "user", content: prompt }]);
const keep = () => remember("conversation", { messages, prompt, reply: reply.textContent });

function begin(state) {
  ({ messages = [], prompt = null } = state);
  text.reset();
  if (state.reply) text.add({ text: state.reply });
  [restart.disabled, again.disabled] = [!prompted().length, prompt === null];
  const turn = ({ role, content }) => make("p", { className: `zs-${role}`, textContent: content, dir: "auto" });
  turns.replaceChildren(...prompted().map(turn));
  thread.scrollTop = thread.scrollHeight;
  keep();
}

restart.addEventListener("click", () => {
  forget();
  begin({});
  promptBox().focus();
});
again.addEventListener("click", ({ detail }) => {
  repeating = true;
  part("start").dispatchEvent(new MouseEvent("click", { detail }));
  repeating = false;
});
window.addEventListener("pagehide", keep);
begin(remember("conversation") ?? {});

const output = {
  state() {
    if (repeating) return { messages, prompt, again: true };
    const answered = prompt === null ? [] : [{ role: "assistant", content: reply.textContent }];
    return { messages: [...prompted(), ...answered], prompt: promptBox().value };
  },
  press: () => (restart.disabled = false),
  reset: (run) => begin(run.state),
  add: text.add,
  finish: keep,
  // Back to just before the prompt was sent.
  repeat(state) {
    forget();
    begin({ messages: state.messages });
    return { prompt: state.prompt };
  },
};
