// The Export control: a folder and a format, the line of Python that they amount to, and what its check found.
import { choice, el, fill } from "./dom.js";

const EXPORT_POLL_MS = 1000;

/** Returns its element, and the function that ends its polling. */
export function createExport(model) {
  const path = el("input", { type: "text", size: 28, "aria-label": "Folder", oninput: refresh });
  const [variant, format, precision] = ["Variant", "Format", "Precision"].map((label) => choice(label, refresh));
  const button = el("button.action", { onclick: start }, "Export");
  const [code, status, results] = [el("pre.code", { style: { marginTop: "8px" } }), el("span.hint", { role: "status" }), el("div")];
  const fields = el("div.row", { style: { marginTop: "8px" } }, el("label.field", {}, "Folder", path), variant.element, format.element, precision.element, button, status);
  const element = el("details.export", {}, el("summary", {}, "Export"), fields, code, results);
  let isAsking = false;

  /** Only those that are not the default. */
  function keywords() {
    const { formats, variants } = model.get("_export");
    variant.offer(variants.length > 1 ? ["default", ...variants] : []);
    format.offer(formats.map(([name]) => name));
    const [name, { dtype = [], quantization = [] }] = formats[format.index];
    const precisions = [...dtype.map((value) => ["dtype", value]), ...quantization.map((value) => ["quantization", value])];
    precision.offer(precisions.map(([, value]) => value));
    return Object.fromEntries([
      ...(variant.index ? [["variant", variants[variant.index - 1]]] : []),
      ...(format.index || (variant.index && formats.length > 1) ? [["format", name]] : []),
      ...(precision.index ? [precisions[precision.index]] : []),
    ]);
  }

  function refresh() {
    const [header, state] = [model.get("_header"), model.get("_export")];
    element.hidden = !state || !["done", "stopped"].includes(header.status);
    if (element.hidden) return;
    path.placeholder = `exports/${header.name}`;
    const given = Object.entries(keywords()).map(([name, value]) => `, ${name}=${JSON.stringify(value)}`);
    const line = `nbtrain.open_run(${JSON.stringify(header.name)}).export(${JSON.stringify(path.value.trim() || path.placeholder)}${given.join("")})`;
    if (code.textContent !== `import nbtrain\n${line}`) code.textContent = `import nbtrain\n${line}`;
  }

  function start() {
    model.send({ action: "export", path: path.value.trim() || path.placeholder, ...keywords() });
    button.disabled = true;
    status.textContent = "Waiting for the kernel…";
  }

  function showResults() {
    const { is_busy: isBusy, told = [], error } = model.get("_export") ?? {};
    button.disabled = Boolean(isBusy);
    status.textContent = isBusy ? "Exporting and checking…" : "";
    const lines = told.map((text) => el(/^(Warning|Not checked)/.test(text) ? "p.message.warning" : "p", {}, text));
    fill(results, lines, error && el("p.message.cause", { role: "alert" }, error));
    refresh();
  }

  model.on("change:_export", showResults);
  model.on("change:_header", refresh);
  model.on("msg:custom", ({ answered }) => answered === "export status" && (isAsking = false));
  // Some front ends drop what a thread pushes, and take only what answers them.
  const timer = setInterval(() => {
    if (isAsking || !model.get("_export")?.is_busy) return;
    isAsking = true;
    model.send({ action: "export status" });
  }, EXPORT_POLL_MS);
  showResults();
  return { element, stop: () => clearInterval(timer) };
}
