// A run in the main area: the panel's own views, with no kernel.
import { Widget } from "@lumino/widgets";
import type { Api } from "../panels/api";
import { root } from "../panels/dom";
import { createRunView } from "../panels/run-view";

export class RunTab extends Widget {
  private readonly view: ReturnType<typeof createRunView>;

  constructor(
    api: Api,
    readonly runId: string,
  ) {
    super();
    this.view = createRunView(api, runId, { onHeader: ({ name }) => (this.title.label = name) });
    this.addClass("nbtrain-scroll");
    this.node.tabIndex = -1;
    this.node.append(root(null, this.view.element));
  }

  pick(section: string): void {
    this.view.pick(section);
  }

  /** The shell's current widget is the one with the focus, and Close Tab closes that. */
  protected onActivateRequest(): void {
    this.node.focus();
  }

  dispose(): void {
    this.view.dispose();
    super.dispose();
  }
}
