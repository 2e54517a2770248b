// One run's header and tabs, on plain data. The notebook's panel and JupyterLab's tab both show this.
import { createHeader } from "./header.js";
import { TABS, createTabs } from "./tabs.js";

export const SECTIONS = ["header", ...TABS.map((tab) => tab.section)];

/** `actions` has stop(), resume(), select(what, caption) and decide(decision). */
export function createRunView(actions) {
  const [header, tabs] = [createHeader(actions), createTabs(actions)];
  const update = (section, data) => (section === "header" ? header.update(data) : tabs.update(section, data));
  return { elements: [header.element, tabs.element], update, say: header.say, pick: tabs.pick };
}
