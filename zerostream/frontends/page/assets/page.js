// What holds for the whole page. Every panel has this script, and the first to be drawn runs it.
function watchPage() {
  const root = window.gradio_config.root.replace(/\/$/, "");

  // A server that was started again wants its key again, and asks for it in place of the page.
  // Gradio's own calls go through `fetch` too.
  const plainFetch = window.fetch;
  window.fetch = async (...request) => {
    const response = await plainFetch(...request);
    const ours = ["zerostream", "gradio_api"].some((folder) => response.url.startsWith(`${root}/${folder}/`));
    if (ours && response.status === 401) location.reload();
    return response;
  };

  // One sound at a time. The speech player, which is no element, sends and hears the same event.
  const hush = ({ target }) => {
    if (target.muted) return;
    for (const other of document.querySelectorAll("audio")) if (other !== target) other.pause();
  };
  document.addEventListener("play", hush, true);

  // Gradio refuses an upload in a toast, which fades. The cause is put under the box, until a control in its tab is used.
  const cause = Object.assign(document.createElement("p"), { className: "zs-alert", role: "alert" });
  const seen = new WeakSet();
  const isNew = (toast) => !seen.has(toast) && seen.add(toast);
  let tried = null;
  const toasts = new MutationObserver(() => {
    const toast = [...document.querySelectorAll(".toast-message-text:is(.error, .warning)")].find(isNew);
    if (!toast || !tried) return;
    cause.textContent = toast.textContent.trim();
    tried.after(cause);
  });
  function trying({ type, target }) {
    if (type === "change" && target.type !== "file") return;
    tried = target.closest(".block, .row");
    cause.remove();
    document.querySelectorAll(".toast-message-text").forEach(isNew);
    for (const list of document.querySelectorAll(".toast-wrap")) toasts.observe(list, { childList: true, subtree: true });
  }
  function movingOn({ target }) {
    if (target.closest("button, input, textarea") && cause.closest(".tabitem")?.contains(target)) cause.remove();
  }
  for (const type of ["change", "drop"]) document.addEventListener(type, trying, true);
  for (const type of ["click", "input"]) document.addEventListener(type, movingOn, true);
  for (const type of ["pointerdown", "keydown"]) document.addEventListener(type, () => toasts.disconnect(), true);
}
if (!window.zsWatched) watchPage();
window.zsWatched = true;
