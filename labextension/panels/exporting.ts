// The Export control: a folder and a format, the line of Python that they amount to, and what its check found.
import { choice, el, fill, setText } from "./dom";
import { asKeywords, snippet } from "./format";
import type { Kernel } from "./kernel";
import type { Header } from "./payloads";

const POLL_MS = 1000;

export interface ExportState {
  formats: [string, { dtype?: string[]; quantization?: string[] }][];
  variants: string[];
  is_busy?: boolean;
  told?: string[];
  error?: string;
}

export function createExport(kernel: Kernel<{ export: ExportState | null }>) {
  const path = el("input", { type: "text", size: 28, "aria-label": "Folder", oninput: refresh, onkeydown });
  const [variant, format, precision] = ["Variant", "Format", "Precision"].map((label) => choice(label, refresh));
  const button = el("button.action", { onclick: start }, "Export");
  const [code, status, results] = [el("pre.code"), el("span.hint", { role: "status" }), el("div")];
  const fields = el(
    "div.row",
    {},
    el("label.field", {}, "Folder", path),
    variant.element,
    format.element,
    precision.element,
    button,
    status,
  );
  const element = el("details.export", { hidden: true }, el("summary", {}, "Export"), fields, code, results);
  const folder = (): string => path.value.trim() || path.placeholder;
  let header: Header | null = null;
  let keywords: Record<string, string> = {};
  let isAsking = false;

  /** Only those that are not the default. */
  function chosen({ formats, variants }: ExportState): Record<string, string> {
    variant.offer(variants.length > 1 ? ["default", ...variants] : []);
    format.offer(formats.map(([name]) => name));
    const [name, { dtype = [], quantization = [] }] = formats[format.index];
    const precisions = [
      ...dtype.map((value) => ["dtype", value]),
      ...quantization.map((value) => ["quantization", value]),
    ];
    precision.offer(precisions.map(([, value]) => value));
    return Object.fromEntries([
      ...(variant.index ? [["variant", variants[variant.index - 1]]] : []),
      ...(format.index || (variant.index && formats.length > 1) ? [["format", name]] : []),
      ...(precision.index ? [precisions[precision.index]] : []),
    ]);
  }

  function refresh(): void {
    const state = kernel.get("export");
    element.hidden = !state || !header || !["done", "stopped"].includes(header.status);
    if (!state || !header) return;
    [path.placeholder, keywords] = [`exports/${header.name}`, chosen(state)];
    const given = [JSON.stringify(folder()), asKeywords(keywords)].filter(Boolean).join(", ");
    setText(code, snippet(`${header.call}.export(${given})`));
  }

  function onkeydown(event: KeyboardEvent): void {
    if (event.key === "Enter" && !event.isComposing) button.click();
  }

  function start(): void {
    kernel.ask("export", { path: folder(), ...keywords }).catch(showResults);
    button.disabled = true;
    status.textContent = "Waiting for the kernel…";
  }

  function showResults(): void {
    const { is_busy: isBusy = false, told = [], error } = kernel.get("export") ?? {};
    button.disabled = isBusy || kernel.isGone;
    const gone = `The kernel has gone${isBusy ? ", and the export with it" : ""}. Run the code below in a cell.`;
    status.textContent = kernel.isGone ? gone : isBusy ? "Exporting and checking…" : "";
    const lines = told.map((text) => el(/^(Warning|Not checked)/.test(text) ? "p.message.warning" : "p", {}, text));
    fill(results, lines, error && el("p.message.cause", { role: "alert" }, error));
  }

  function onHeader(next: Header | null): void {
    header = next;
    refresh();
  }

  kernel.watch("export", showResults);
  kernel.onGone(showResults);
  // Some front ends drop what a thread pushes, and take only what answers them.
  const timer = setInterval(() => {
    if (isAsking || kernel.isGone || !kernel.get("export")?.is_busy) return;
    isAsking = true;
    kernel.ask("export status").then(() => (isAsking = false), showResults);
  }, POLL_MS);
  showResults();
  return { element, onHeader, dispose: () => clearInterval(timer) };
}
