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

const DELETED = "<div><b>A run has been deleted since. These were the figures.</b></div>";

/** `LivePanel._outputs` in Python writes this, once with the scores and once with the picture. */
export type Saved = { id: string; runs: string[]; isGroup: boolean; state: string; isPicture?: boolean };

class SummaryOutput extends Panel implements IRenderMime.IRenderer {
  private summary: IRenderMime.IRenderer | null = null;
  private readonly live = new Widget();
  private readonly timer = window.setInterval(
    () => /running|queued/.test(this.saved?.state ?? "") && this.sync(),
    REFRESH_MS,
  );
  private model: IRenderMime.IMimeModel | null = null;
  private view: { dispose(): void } | null = null;

  constructor(
    private readonly api: Api,
    private readonly rendermime: IRenderMimeRegistry,
  ) {
    super();
    this.addWidget(this.live);
    document.addEventListener(STATUS_EVENT, this.sync);
  }

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    const isFirst = !this.model;
    this.model = model;
    // A live widget hides whatever has this class, and its own place is hidden once it is dead.
    const [kind, type] = this.saved?.isPicture ? ["picture", "image/png"] : ["summary", "text/html"];
    this.node.classList.add(`nbtrain-${kind}-output`, String(this.saved?.id));
    if (model.data[type] && !this.view) {
      if (!this.summary) this.insertWidget(0, (this.summary = this.rendermime.createRenderer(type)));
      await this.summary.renderModel(model);
    }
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
      const { html, text, picture, state, is_whole: isWhole } = await this.api.summary(saved.runs, saved.isGroup);
      if (this.isDisposed) return;
      // What a notebook has shown it keeps, so a summary that lacks a deleted run replaces nothing.
      if (!isWhole && !/running|queued/.test(state)) return this.markDeleted(model, saved);
      this.goLive(saved);
      if (!isWhole || (state === saved.state && !/running|queued/.test(state))) return;
      const wrapped = `${String(model.data["text/html"]).match(/^<div [^>]*>/)?.[0] ?? "<div>"}${html}</div>`;
      // A notebook from before pictures were outputs of their own has its picture in the HTML.
      const kept = String(model.data["text/html"]).match(/<p><img [^>]*><\/p>/)?.[0] ?? "";
      const shown = saved.isPicture
        ? { "text/plain": "", ...(picture && { "image/png": picture }) }
        : { "text/html": wrapped + kept, "text/plain": text };
      model.setData({ data: { [MIME]: { ...saved, state }, ...shown } });
    } catch (error) {
      if (!(error instanceof Refusal) || saved.isPicture) return;
      if (this.view) return this.markDeleted(model, saved);
      // Someone else's notebook has a summary and no run too, so this is only said, and not saved.
      const gone = "This is what was saved. The run was deleted, or is not on this server.";
      this.live.node.replaceChildren(el("p.hint", {}, gone));
    }
  }

  private markDeleted(model: IRenderMime.IMimeModel, saved: Saved): void {
    if (saved.isPicture || saved.state.includes("deleted")) return;
    const html = String(model.data["text/html"]).replace(/^<div [^>]*>/, (opening) => opening + DELETED);
    model.setData({ data: { ...model.data, [MIME]: { ...saved, state: "deleted" }, "text/html": html } });
  }

  private goLive({ runs, isGroup, isPicture }: Saved): void {
    if (this.view || isPicture) return;
    const view = isGroup ? createGroupView(this.api, runs) : createRunView(this.api, runs[0]);
    this.live.node.replaceChildren(root(null, view.element));
    this.view = view;
    this.summary?.dispose();
  }
}

export function addSummaries(api: Api, rendermime: IRenderMimeRegistry): void {
  rendermime.addFactory({ safe: true, mimeTypes: [MIME], createRenderer: () => new SummaryOutput(api, rendermime) }, 0);
}
