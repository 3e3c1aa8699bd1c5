// Shows a reply as it arrives, always as plain text.
const reply = element.querySelector(".zs-reply");
const output = {
  reset: () => reply.replaceChildren(),
  add({ text }) {
    const following = reply.scrollHeight - reply.scrollTop - reply.clientHeight < 40;
    reply.append(text);
    if (following) reply.scrollTop = reply.scrollHeight;
  },
  finish() {},
};
