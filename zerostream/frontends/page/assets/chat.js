// A conversation, which the browser keeps. A new prompt follows the last reply; the same prompt again replaces it.
const reply = part("reply");
const [thread, turns] = [make("div", { className: "zs-thread" }), make("div", {})];
reply.before(thread);
thread.append(turns, reply);
const text = plainText(reply, thread);
const restart = make("button", { className: "zs-copy", textContent: "New conversation", disabled: true });
part("tools").prepend(restart);
let asked = null; // the messages and the prompt that the reply answers

const conversation = () => (asked ? [...asked.messages, { role: "user", content: asked.prompt }] : []);
const promptBox = () => element.closest(".zs-workspace").querySelector(".zs-form textarea");

function begin(state) {
  asked = state;
  text.reset();
  restart.disabled = true;
  const turn = ({ role, content }) => make("p", { className: `zs-${role}`, textContent: content, dir: "auto" });
  turns.replaceChildren(...conversation().map(turn));
  thread.scrollTop = thread.scrollHeight;
}

restart.addEventListener("click", () => {
  begin(null);
  forget();
  promptBox().focus();
});

const output = {
  state() {
    const prompt = promptBox().value;
    if (!asked || asked.prompt === prompt) return { messages: asked?.messages ?? [], prompt };
    return { messages: [...conversation(), { role: "assistant", content: reply.textContent }], prompt };
  },
  reset: (run) => begin(run.state),
  add: text.add,
  finish: () => (restart.disabled = false),
};
