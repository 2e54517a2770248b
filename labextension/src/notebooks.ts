// Between runs and notebooks: find a run's cell, add one, and give one back its panel.
import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { ICodeCellModel } from "@jupyterlab/cells";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import type { Api } from "../panels/api";
import { PICTURE_WIDTH } from "../panels/dom";
import { snippet } from "../panels/format";
import { newId } from "../panels/kernel";
import { type ListedRun as Run, isActive } from "../panels/payloads";
import { MIME, type Saved } from "./outputs";

const placeOf = (run: Run, panel: NotebookPanel): number =>
  panel.content.widgets.findIndex((cell) => cell.model.id === run.cell);

export async function goToCell(
  app: JupyterFrontEnd,
  api: Api,
  notebooks: INotebookTracker | null,
  run: Run,
): Promise<void> {
  // One that is open may have been renamed, and its cell not yet saved.
  const path = await api
    .notebook(run.id)
    .catch((error) => notebooks?.find((panel) => placeOf(run, panel) >= 0)?.context.path ?? Promise.reject(error));
  const panel: NotebookPanel | undefined = await app.commands.execute("docmanager:open", { path });
  if (!panel) return; // Notebook 7 opens it in another page.
  await panel.revealed;
  const index = placeOf(run, panel);
  if (index < 0) throw new Error(`The cell that started ${run.name} is no longer in this notebook.`);
  panel.content.activeCellIndex = index;
  await panel.content.scrollToItem(index, "start");
}

export async function insertCell(app: JupyterFrontEnd, notebooks: INotebookTracker | null, run: Run): Promise<void> {
  const panel = notebooks?.currentWidget;
  if (!panel?.model) throw new Error("Open a notebook first.");
  const [index, variable] = [
    panel.content.activeCellIndex + 1,
    `run_${run.name.replace(/\W+/g, "_").replace(/^_|_$/g, "")}`,
  ];
  panel.model.sharedModel.insertCell(index, {
    cell_type: "code",
    source: snippet(`${variable} = ${run.call}\n${variable}.panel()`),
  });
  panel.content.activeCellIndex = index;
  app.shell.activateById(panel.id);
  await panel.content.scrollToItem(index);
}

/** A reload loses the outputs that were not saved. A cell whose run is still going gets its panel back. */
export function restorePanels(api: Api, notebooks: INotebookTracker): void {
  notebooks.widgetAdded.connect(async (_, panel) => {
    await panel.context.ready;
    const inCells = (await api.runs().catch((): Run[] => [])).filter((run) => placeOf(run, panel) >= 0);
    // The server knows where a notebook is that has been renamed since its run began.
    const paths = await Promise.all(inCells.map((run) => api.notebook(run.id).catch(() => null)));
    const own = inCells.filter((_, n) => paths[n] === panel.context.path).sort((a, b) => a.created - b.created);
    for (const run of own.filter(isActive)) {
      const { outputs } = (panel.content.widgets[placeOf(run, panel)]?.model ?? {}) as Partial<ICodeCellModel>;
      if (!outputs || JSON.stringify(outputs.toJSON()).includes(run.id)) continue;
      const runs = run.sweep ? own.filter((other) => other.sweep === run.sweep) : [run];
      const saved: Saved = {
        id: `nbtrain-${newId()}`,
        runs: runs.map(({ id }) => id),
        isGroup: Boolean(run.sweep),
        state: "",
      };
      outputs.add({
        output_type: "display_data",
        data: { [MIME]: saved, "text/html": `<div class="nbtrain-summary"></div>` },
        metadata: {},
      });
      outputs.add({
        output_type: "display_data",
        data: { [MIME]: { ...saved, isPicture: true }, "text/plain": "" },
        metadata: { "image/png": { width: PICTURE_WIDTH } },
      });
    }
  });
}
