// Shows a comparison's or an ablation's progress and report. The server has escaped all the text in them.
const result = part("result");

const controls = panel({
  accept: () => part("bar").removeAttribute("value"),
  status({ message, done }) {
    if (done !== null) part("bar").value = done;
    return message;
  },
  reset: () => result.replaceChildren(),
  // A blind comparison's figures are not even in the document until they are asked for.
  report({ html, withheld, settled }, run) {
    const offerRepeat = () => part("downloads").append(controls.repeater(run, settled));
    result.innerHTML = html;
    if (!withheld) return void offerRepeat();
    const reveal = Object.assign(document.createElement("button"), { className: "zs-reveal" });
    result.append(reveal);
    reveal.textContent = "Reveal which is which";
    reveal.addEventListener("click", () => {
      reveal.outerHTML = withheld;
      offerRepeat();
      part("revealed").focus();
    });
  },
  finish() {},
});
