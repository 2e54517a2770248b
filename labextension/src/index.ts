import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { Dialog, ICommandPalette, WidgetTracker, showDialog, showErrorMessage } from "@jupyterlab/apputils";
import { IDefaultFileBrowser } from "@jupyterlab/filebrowser";
import { ILauncher } from "@jupyterlab/launcher";
import { INotebookTracker, NotebookActions } from "@jupyterlab/notebook";
import { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { ServerConnection } from "@jupyterlab/services";
import { IStatusBar } from "@jupyterlab/statusbar";
import { LabIcon } from "@jupyterlab/ui-components";
import { Api, messageOf } from "../panels/api";
import { stopAll } from "../panels/group-view";
import type { ListedRun as Run } from "../panels/payloads";
import { addDemos } from "./demos";
import { goToCell, insertCell, restorePanels } from "./notebooks";
import { addSummaries } from "./outputs";
import { type Actions, Sidebar } from "./sidebar";
import { addStatusItem, notifyOfEndings } from "./status";
import { RunTab } from "./tab";
import { Watcher } from "./watcher";

const LAUNCH_MS = 8000;
const OPEN_RUN = "nbtrain:open-run";
const SHOW_RUNS = "nbtrain:show-runs";

const icon = new LabIcon({
  name: "nbtrain:curve",
  svgstr:
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" width="16"><path class="jp-icon3" style="fill:none" stroke="#616161" stroke-width="2" ' +
    'stroke-linecap="round" stroke-linejoin="round" d="M3 3v18h18M7.5 5c1 8 4 11 13 11.5"/></svg>',
});

function addTabs(app: JupyterFrontEnd, api: Api, restorer: ILayoutRestorer | null): WidgetTracker<RunTab> {
  const tabs = new WidgetTracker<RunTab>({ namespace: "nbtrain-runs" });
  app.commands.addCommand(OPEN_RUN, {
    label: "Open a Training Run",
    execute: ({ id, name, section }) => {
      let tab = tabs.find((open) => open.runId === id);
      if (!tab) {
        tab = new RunTab(api, String(id));
        tab.id = `nbtrain-run-${id}`;
        Object.assign(tab.title, { label: String(name), icon, closable: true });
        void tabs.add(tab);
        // Notebook 7 has one document in its main area, and room at the side.
        app.shell.add(tab, app.name === "Jupyter Notebook" ? "right" : "main");
      }
      if (section) tab.pick(String(section));
      app.shell.activateById(tab.id);
    },
  });
  void restorer?.restore(tabs, {
    command: OPEN_RUN,
    args: (tab) => ({ id: tab.runId, name: tab.title.label }),
    name: (tab) => tab.runId,
  });
  return tabs;
}

function activate(
  app: JupyterFrontEnd,
  restorer: ILayoutRestorer | null,
  palette: ICommandPalette | null,
  launcher: ILauncher | null,
  statusBar: IStatusBar | null,
  browser: IDefaultFileBrowser | null,
  notebooks: INotebookTracker | null,
  rendermime: IRenderMimeRegistry | null,
): void {
  const settings = app.serviceManager.serverSettings;
  const api = new Api((path, init) => ServerConnection.makeRequest(settings.baseUrl + path, init, settings));
  if (rendermime) addSummaries(api, rendermime);
  if (rendermime && notebooks) restorePanels(api, notebooks);
  const [watcher, tabs] = [new Watcher(api), addTabs(app, api, restorer)];
  const attempt = (work: Promise<unknown>): Promise<void> =>
    work.catch((error) => showErrorMessage("nbtrain", messageOf(error))).then(() => watcher.refresh());

  async function remove(run: Run): Promise<void> {
    const buttons = [Dialog.cancelButton(), Dialog.warnButton({ label: "Delete" })];
    const answer = await showDialog({
      title: `Delete ${run.name}?`,
      body: "Its models, checkpoints and history go for good. Exports stay.",
      buttons,
      defaultButton: 0,
    });
    if (!answer.button.accept) return;
    const { left } = await api.delete(run.id);
    if (left.length) await showDialog({ title: "A copy is left", body: left.join(" "), buttons: [Dialog.okButton()] });
    tabs.find((tab) => tab.runId === run.id)?.dispose();
  }

  const actions: Actions = {
    open: (run, section) => attempt(app.commands.execute(OPEN_RUN, { id: run.id, name: run.name, section })),
    stop: (run) => attempt(api.act(run.id, "stop")),
    resume: (run) => attempt(api.act(run.id, "resume")),
    remove: (run) => attempt(remove(run)),
    goToCell: (run) => attempt(goToCell(app, api, notebooks, run)),
    insert: (run) => attempt(insertCell(app, notebooks, run)),
    stopSweep: ({ sweep }) =>
      attempt(
        stopAll(
          api,
          watcher.runs.filter((run) => run.sweep === sweep),
        ),
      ),
  };
  const sidebar = new Sidebar(watcher, actions);
  Object.assign(sidebar.title, { icon, caption: "Training runs" });
  app.shell.add(sidebar, "left", { rank: 250 });
  restorer?.add(sidebar, sidebar.id);
  app.commands.addCommand(SHOW_RUNS, {
    label: "Show Training Runs",
    execute: () => app.shell.activateById(sidebar.id),
  });
  palette?.addItem({ command: SHOW_RUNS, category: "nbtrain" });
  if (statusBar) addStatusItem(statusBar, watcher, () => void app.commands.execute(SHOW_RUNS));
  // A run with --no-panel has no panel to announce it, and with --wait its cell does not end.
  NotebookActions.executed.connect(() => watcher.refresh());
  NotebookActions.executionScheduled.connect(() => setTimeout(() => watcher.refresh(), LAUNCH_MS));
  notifyOfEndings(watcher, actions.open);
  addDemos(app, api, icon, () => browser?.model.path ?? "", palette, launcher);
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "nbtrain:plugin",
  description: "Lists, shows and stops training runs without a kernel.",
  autoStart: true,
  optional: [
    ILayoutRestorer,
    ICommandPalette,
    ILauncher,
    IStatusBar,
    IDefaultFileBrowser,
    INotebookTracker,
    IRenderMimeRegistry,
  ],
  activate,
};

export default plugin;
