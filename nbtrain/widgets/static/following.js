// Keep a widget's views up to date. Where a thread's pushes do not arrive, as in Colab, ask for them.

const QUIET_MS = 2500;

/** Returns the function that ends the polling. */
export function followModel(model, sections, update) {
  let [heard, isAsking] = [performance.now(), false];
  for (const section of sections) {
    model.on(`change:_${section}`, () => update(section, model.get(`_${section}`)));
    update(section, model.get(`_${section}`));
  }
  // JupyterLab's extension listens for this, if it is there.
  let status = null;
  const announce = () => status !== (status = model.get("_header").status) && document.dispatchEvent(new Event("nbtrain-status"));
  model.on("change:_header", announce);
  announce();
  model.on("change:_versions", () => isAsking || (heard = performance.now()));
  model.on("msg:custom", ({ answered }) => answered === "poll" && (isAsking = false));
  const timer = setInterval(() => {
    const isActive = ["running", "queued"].includes(model.get("_header").status);
    // One question at a time, since a busy kernel only piles them up.
    if (!isActive || isAsking || document.hidden || performance.now() - heard < QUIET_MS) return;
    isAsking = true;
    model.send({ action: "poll", versions: model.get("_versions") });
  }, 1000);
  return () => clearInterval(timer);
}
