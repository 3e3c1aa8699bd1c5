// The values of a panel's inputs, which Gradio holds. They outlast a reload, and a result can put back its own.
// The methods of `zsForm` are called by the events of form_state.py, with a description of each input and its value.
function followForm({ onEdit, onSend, onLoss }) {
  let wanted = remember("form"); // to be filled in. Until it is, the form has only its first values.
  const named = (inputs, values, only = () => true) =>
    Object.fromEntries(inputs.flatMap((input, at) => (only(input) ? [[input.name, values[at] ?? null]] : [])));
  const keep = (inputs, values) => remember("form", named(inputs, values, (input) => input.kept));
  const offered = ({ choices }, value) => !choices || [value ?? []].flat().every((each) => choices.includes(each));
  const isGone = (file) => fetch(file.url, { method: "HEAD", cache: "no-store" }).then(({ ok }) => !ok, () => false);

  part("panel").zsForm = {
    edited(inputs, values) {
      if (wanted) return;
      keep(inputs, values);
      onEdit(named(inputs, values));
    },
    sent: (inputs, values) => void onSend(named(inputs, values)),
    async filled(inputs, values) {
      const [given, losses] = [{ ...wanted }, {}];
      for (const [name, value] of Object.entries(given)) {
        if (!value?.url || !(await isGone(value))) continue;
        losses[name] = `The server no longer has “${value.orig_name}”: attach it again.`;
        given[name] = null;
        for (const input of inputs) if (input.transient) given[input.name] = ""; // it was about that file
      }
      const filled = inputs.map((input, at) => {
        if (!(input.name in given)) return values[at];
        if (offered(input, given[input.name])) return given[input.name];
        losses[input.name] = `The server no longer offers the ${input.name} “${given[input.name]}”.`;
        return values[at];
      });
      [wanted, window.zsFilled] = [null, named(inputs, filled)]; // for a form that resets one input when another changes
      keep(inputs, filled);
      const cause = Object.values(losses).join(" ");
      if (cause) onLoss(cause, named(inputs, filled, ({ name }) => name in losses));
      return filled;
    },
  };

  function fill(values) {
    wanted = values;
    trigger("apply");
  }
  // A frame after Gradio first draws a tab, it gives the fields there their first values again.
  if (wanted) requestAnimationFrame(() => requestAnimationFrame(() => fill(wanted)));
  return fill;
}
