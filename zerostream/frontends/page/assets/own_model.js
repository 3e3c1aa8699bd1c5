// Shows text as plain text. A picture or a sound replaces whatever was there.
const reply = element.querySelector(".zs-reply");
const output = {
  reset() {
    reply.replaceChildren();
    reply.style.maxHeight = "";
  },
  add({ text }) {
    const [, kind] = text.match(/^data:(image\/png|audio\/wav);base64,/) ?? [];
    if (!kind) return reply.append(text);
    const media = document.createElement(kind === "image/png" ? "img" : "audio");
    reply.style.maxHeight = "none"; // a picture is shown whole
    media.style.maxWidth = "100%";
    reply.replaceChildren(Object.assign(media, { src: text, controls: true, alt: "The output" }));
  },
  finish() {},
};
