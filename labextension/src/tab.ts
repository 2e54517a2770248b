// A run in the main area: the panel's own views, fed by the server instead of a kernel.
import { Poll } from "@lumino/polling";
import { Widget } from "@lumino/widgets";
import { root } from "../../nbtrain/widgets/static/dom.js";
import { createRunView } from "../../nbtrain/widgets/static/run-view.js";
import { type Api, messageOf } from "./api";

export class RunTab extends Widget {
  private readonly view = createRunView({
    stop: () => this.act("stop"),
    resume: () => this.act("resume"),
    select: () => undefined,
    decide: (decision: unknown) => this.api.decide(this.runId, decision),
  });
  private readonly poll = new Poll({
    factory: () => this.load(),
    frequency: { interval: 1000, backoff: true, max: 10_000 },
    standby: () => document.hidden || !this.isVisible,
  });
  private versions: string[] = [];

  constructor(
    private readonly api: Api,
    readonly runId: string,
  ) {
    super();
    this.addClass("nbtrain-scroll");
    this.node.append(root(null, this.view.elements));
  }

  pick(section: string): void {
    this.view.pick(section);
  }

  dispose(): void {
    this.poll.dispose();
    super.dispose();
  }

  protected onAfterShow(): void {
    void this.poll.refresh();
  }

  private act(action: "stop" | "resume"): void {
    this.api.act(this.runId, action).then(
      () => this.poll.refresh(),
      (error) => this.view.say(messageOf(error)),
    );
  }

  private async load(): Promise<void> {
    try {
      const { versions, sections } = await this.api.news(this.runId, this.versions);
      if (!this.versions.length) this.view.say(null);
      this.versions = versions;
      for (const [section, data] of Object.entries(sections)) this.view.update(section, data);
      this.title.label = (sections.header as { name: string }).name;
    } catch (error) {
      this.versions = [];
      this.view.say(messageOf(error));
      throw error;
    }
  }
}
