// A run's panel as a widget.
import { Api } from "./api";
import { root } from "./dom";
import { type ExportState, createExport } from "./exporting";
import { Kernel, type Rendering } from "./kernel";
import type { RunSections } from "./payloads";
import { createRunView } from "./run-view";

function render({ model, el: host }: Rendering): () => void {
  const kernel = new Kernel<
    RunSections & { versions: object; call: string; summary_id: string; export: ExportState | null }
  >(model);
  const exporting = createExport(kernel);
  const view = createRunView(Api.ofPage(), kernel.get("header").id, {
    kernel,
    onHeader: exporting.onHeader,
    onHealth: (health) => health === "deleted" && exporting.onHeader(null),
  });
  host.append(root(kernel.get("summary_id"), view.element, exporting.element));
  return () => [kernel, view, exporting].forEach((part) => part.dispose());
}

export default { render };
