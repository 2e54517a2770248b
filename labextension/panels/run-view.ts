// One run, live. A notebook's panel, a reopened notebook and JupyterLab's tab all show this.
import { type Api, messageOf } from "./api";
import { el, fill } from "./dom";
import { Feed, type Health } from "./feed";
import { snippet } from "./format";
import { createHeader } from "./header";
import type { Kernel } from "./kernel";
import type { Header, Review, RunSections } from "./payloads";
import { TAB_SECTIONS, createTabs } from "./views/tabs";
import type { Actions } from "./views/tables";

export interface RunViewOptions {
  kernel?: Kernel<RunSections & { versions: object; call: string }>;
  onHeader?(header: Header): void;
  onHealth?(health: Health): void;
}

export function createRunView(api: Api, id: string, { kernel, onHeader, onHealth }: RunViewOptions = {}) {
  let known: Header | null = null;
  const selected = el("div.selected", { "aria-live": "polite" });

  async function act(action: string, body: object | undefined, lateness: string): Promise<unknown> {
    const result = await feed.act(
      () => api.act(id, action, body),
      action,
      { body },
      () => header.say(`The kernel is busy. ${lateness}`),
    );
    header.say(null);
    return result;
  }

  // A run has one selection, so what any of its panels said of the last one goes.
  const [selectedEvent, unselect] = [`nbtrain-selected-${id}`, () => fill(selected)];
  document.addEventListener(selectedEvent, unselect);

  const complain = (error: unknown): void => header.say(messageOf(error));
  const actions: Actions = {
    id,
    call: () => known?.call ?? "run",
    decide: (decision) => act("decide", decision, "Your decisions are saved when it is free, so keep this page open."),
    suspects: async (rank) => ((await act("suspects", { rank }, "It answers when it is free.")) as Review).rows,
    select(selection, caption) {
      document.dispatchEvent(new Event(selectedEvent));
      const show = () =>
        fill(
          selected,
          caption && [
            el("p.hint", {}, `${caption}. This gives you those rows:`),
            el("pre.code", {}, snippet(`${actions.call()}.selection`)),
          ],
        );
      act("select", selection, "It takes the selection when it is free.").then(show, complain);
    },
  };
  const header = createHeader((action) => {
    const advice = `It will ${action} the run when it is free. Interrupting the cell is safe; or, in a terminal: nbtrain ${action} ${known?.name}`;
    return act(action, undefined, advice).catch(complain);
  });
  const tabs = createTabs(actions);
  const element = el("div", {}, header.element, tabs.element, selected);
  const feed = new Feed<RunSections>({
    element,
    kernel,
    names: ["header", ...TAB_SECTIONS],
    load: (have) => api.news(id, have),
    update({ header: next, ...sections }) {
      if (next) {
        // Only the kernel knows whether the run's name finds it from there.
        known = { ...next, call: kernel && kernel.get("header").name === next.name ? kernel.get("call") : next.call };
        header.update(known);
        onHeader?.(known);
      }
      tabs.update(sections);
    },
    onHealth(health, why) {
      header.onHealth(health, why);
      onHealth?.(health);
    },
  });

  function dispose(): void {
    document.removeEventListener(selectedEvent, unselect);
    feed.dispose();
  }

  return { element, pick: tabs.pick, dispose };
}
