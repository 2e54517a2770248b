// Palette and launcher entries that open a copy of a demo notebook.
import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { ICommandPalette } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import type { ILauncher } from "@jupyterlab/launcher";
import type { LabIcon } from "@jupyterlab/ui-components";
import type { Api } from "../panels/api";
import { newId } from "../panels/kernel";

const COMMAND = "nbtrain:open-demo";
const DEMOS = [
  "quickstart",
  "finetune",
  "columns",
  "photos",
  "search",
  "rlhf",
  "grpo",
  "caption",
  "widedeep",
  "recommend",
  "nmt_compress",
];

export function addDemos(
  app: JupyterFrontEnd,
  api: Api,
  icon: LabIcon,
  folder: () => string,
  palette: ICommandPalette | null,
  launcher: ILauncher | null,
): void {
  const { contents } = app.serviceManager;
  app.commands.addCommand(COMMAND, {
    label: (args) => (args.isPalette ? `Open the nbtrain Demo: ${args.name}` : String(args.name)),
    caption: (args) => `Open a copy of the ${args.name} demo`,
    icon: (args) => (args.isPalette ? undefined : icon),
    execute: async (args) => {
      const [content, parent] = [await api.demo(String(args.name)), typeof args.cwd === "string" ? args.cwd : folder()];
      // A run finds its notebook by its cell's id, so two copies must not share any.
      for (const cell of content.cells) cell.id = newId();
      const taken = new Set((await contents.get(parent)).content.map((entry: { name: string }) => entry.name));
      let name = `${args.name}.ipynb`;
      for (let copy = 2; taken.has(name); copy++) name = `${args.name}-${copy}.ipynb`;
      const { path } = await contents.save(PathExt.join(parent, name), { type: "notebook", format: "json", content });
      return app.commands.execute("docmanager:open", { path });
    },
  });
  DEMOS.forEach((name, rank) => {
    palette?.addItem({ command: COMMAND, args: { name, isPalette: true }, category: "nbtrain" });
    launcher?.add({ command: COMMAND, args: { name }, category: "nbtrain demos", rank });
  });
}
