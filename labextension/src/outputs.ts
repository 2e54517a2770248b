// A panel's saved summary. Where its widget is gone this shows the live panel, and it keeps what is saved current.
import type { IRenderMime, IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { Panel, Widget } from "@lumino/widgets";
import { type Api, Refusal } from "../panels/api";
import { el, root } from "../panels/dom";
import { STATUS_EVENT } from "../panels/feed";
import { createGroupView } from "../panels/group-view";
import { createRunView } from "../panels/run-view";

export const MIME = "application/vnd.nbtrain.summary+json";
const REFRESH_MS = 20_000;

/** `Following._summary_bundle` in Python writes this. */
export type Saved = { id: string; runs: string[]; isGroup: boolean; state: string };

class SummaryOutput extends Panel implements IRenderMime.IRenderer {
  private readonly summary: IRenderMime.IRenderer;
  private readonly live = new Widget();
  private readonly timer = window.setInterval(
    () => /running|queued/.test(this.saved?.state ?? "") && this.sync(),
    REFRESH_MS,
  );
  private model: IRenderMime.IMimeModel | null = null;
  private view: { dispose(): void } | null = null;

  constructor(
    private readonly api: Api,
    rendermime: IRenderMimeRegistry,
  ) {
    super();
    this.addWidget((this.summary = rendermime.createRenderer("text/html")));
    this.addWidget(this.live);
    document.addEventListener(STATUS_EVENT, this.sync);
  }

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    const isFirst = !this.model;
    this.model = model;
    // A live widget hides whatever has this class, and its own place is hidden once it is dead.
    this.node.classList.add("nbtrain-summary-output", String(this.saved?.id));
    await this.summary.renderModel(model);
    if (isFirst) this.sync();
  }

  dispose(): void {
    document.removeEventListener(STATUS_EVENT, this.sync);
    clearInterval(this.timer);
    this.view?.dispose();
    super.dispose();
  }

  private get saved(): Saved | undefined {
    return this.model?.data[MIME] as Saved | undefined;
  }

  private readonly sync = (): void => void this.load();

  private async load(): Promise<void> {
    const { model, saved } = this;
    if (!model || !saved) return;
    try {
      const { html, text, state } = await this.api.summary(saved.runs, saved.isGroup);
      if (this.isDisposed) return;
      this.goLive(saved);
      if (state === saved.state && !/running|queued/.test(state)) return;
      const wrapped = `${String(model.data["text/html"]).match(/^<div [^>]*>(<style>.*?<\/style>)?/)?.[0] ?? "<div>"}${html}</div>`;
      model.setData({ data: { [MIME]: { ...saved, state }, "text/html": wrapped, "text/plain": text } });
    } catch (error) {
      // Someone else's notebook has a summary and no run, and that is what a summary is for.
      const isStale = !this.view && error instanceof Refusal && /running|queued/.test(saved.state);
      if (isStale)
        this.live.node.replaceChildren(
          el("p.hint", {}, "That is how things stood when this was saved. The run is not on this server."),
        );
    }
  }

  private goLive({ runs, isGroup }: Saved): void {
    if (this.view) return;
    const view = isGroup ? createGroupView(this.api, runs) : createRunView(this.api, runs[0]);
    this.live.node.replaceChildren(root(null, view.element));
    this.view = view;
    this.summary.parent = null;
  }
}

export function addSummaries(api: Api, rendermime: IRenderMimeRegistry): void {
  rendermime.addFactory({ safe: true, mimeTypes: [MIME], createRenderer: () => new SummaryOutput(api, rendermime) }, 0);
}
