// Keeps a view current: from the server where there is one, else from the kernel, and else it says that it is not.
import { type News, Refusal } from "./api";
import type { Kernel } from "./kernel";
import { type Status, isActive } from "./payloads";

const [ACTIVE_MS, RESTING_MS, RETRY_MS] = [400, 2000, 5000];
const [QUIET_MS, SILENT_MS, LATE_MS] = [2500, 8000, 1500];

/** Any view dispatches this on the document when a run's status changes. */
export const STATUS_EVENT = "nbtrain-status";

export type Health = "live" | "deleted" | "cut off";

interface Watched {
  header: { status: Status };
}

export interface Source<Sections> {
  element: HTMLElement;
  load(have: string[]): Promise<News<Sections>>;
  kernel?: Kernel<Sections & { versions: object }>;
  /** The sections that the kernel has. */
  names: (keyof Sections & string)[];
  update(sections: Partial<Sections>): void;
  /** `why` says what is wrong, and since when. */
  onHealth(health: Health, why: string): void;
}

export class Feed<Sections extends Watched> {
  private versions: string[] = [];
  private server: "answering" | "lost" | "untried" = "untried";
  private status: Status | null = null;
  private health = "live";
  private nextLoad = 0;
  private heard = Date.now();
  private asked: number | null = null;
  private lastHeader = "";
  private changed = 0;
  private isLoading = false;
  private readonly timer = window.setInterval(() => void this.tick(), ACTIVE_MS);

  constructor(private readonly source: Source<Sections>) {
    for (const name of source.names) source.kernel?.watch(name, () => this.fromKernel([name]));
    source.kernel?.watch("versions", () => this.asked === null && (this.heard = Date.now()));
    source.kernel?.onGone(() => this.refresh());
    this.fromKernel(source.names);
    queueMicrotask(() => this.refresh());
  }

  refresh(): void {
    this.nextLoad = 0;
    void this.tick();
  }

  dispose(): void {
    clearInterval(this.timer);
  }

  /** Through the server, so that a busy kernel is no obstacle. `onLate` is called if the kernel must do it, and is slow. */
  async act(onServer: () => Promise<unknown>, action: string, content: object, onLate: () => void): Promise<unknown> {
    const { kernel } = this.source;
    let result: unknown;
    try {
      result = await onServer();
    } catch (error) {
      const isFinal = error instanceof Refusal && !error.isMissing && action !== "select";
      if (!kernel || isFinal) throw error;
      const late = setTimeout(onLate, LATE_MS);
      result = await kernel.ask(action, content).finally(() => clearTimeout(late));
    }
    // So that whoever waits sees the new status, and not the old one for a moment more.
    if (action === "resume") await this.fromServer();
    else this.refresh();
    return result;
  }

  private async tick(): Promise<void> {
    if (this.isLoading || document.hidden || !this.source.element.offsetParent) return;
    if (Date.now() >= this.nextLoad) await this.fromServer();
    if (this.server !== "answering" && this.health !== "deleted") this.checkKernel();
  }

  private async fromServer(): Promise<void> {
    this.isLoading = true;
    try {
      const { versions, sections } = await this.source.load(this.versions);
      [this.versions, this.server, this.heard] = [versions, "answering", Date.now()];
      this.take(sections);
      this.nextLoad = Date.now() + (this.isActive ? 0 : RESTING_MS);
      this.report("live");
    } catch (error) {
      const wasServed = this.server !== "untried";
      [this.versions, this.server, this.nextLoad] = [[], wasServed ? "lost" : "untried", Date.now() + RETRY_MS];
      // The server also lacks the runs outside its root, which a kernel may still see.
      const isMissing = error instanceof Refusal && error.isMissing;
      if (isMissing && (wasServed || !this.source.kernel)) {
        this.report("deleted");
        this.dispose();
      } else this.fromKernel(this.source.names);
    } finally {
      this.isLoading = false;
    }
  }

  private fromKernel(names: (keyof Sections & string)[]): void {
    const { kernel } = this.source;
    if (!kernel || kernel.isGone || this.server === "answering") return;
    this.take(Object.fromEntries(names.map((name) => [name, kernel.get(name)])) as Partial<Sections>);
  }

  /** Where a thread's pushes do not arrive, as in Colab, they are asked for. */
  private checkKernel(): void {
    const { kernel } = this.source;
    const since = `These figures are from ${new Date(this.heard).toLocaleTimeString()}.`;
    if (!kernel || kernel.isGone)
      return this.report("cut off", `${kernel ? "The kernel has gone" : "The server does not answer"}. ${since}`);
    const isQuiet = this.isActive && Date.now() - this.heard > QUIET_MS;
    // One question at a time, since a busy kernel only piles them up.
    if (isQuiet && this.asked === null) {
      this.asked = Date.now();
      const answered = () => ([this.asked, this.heard] = [null, Date.now() - QUIET_MS]);
      kernel.ask("poll", { versions: kernel.get("versions") }).then(answered, answered);
    }
    const isSilent = isQuiet && Date.now() - Math.max(this.asked ?? Infinity, this.changed) > SILENT_MS;
    this.report(
      isSilent ? "cut off" : "live",
      isSilent ? `The kernel does not answer: it is busy, or has gone. ${since}` : "",
    );
  }

  private get isActive(): boolean {
    return this.status !== null && isActive({ status: this.status });
  }

  private take(sections: Partial<Sections>): void {
    this.source.update(sections);
    if (!sections.header) return;
    if (JSON.stringify(sections.header) !== this.lastHeader)
      [this.lastHeader, this.changed] = [JSON.stringify(sections.header), Date.now()];
    if (this.status !== (this.status = sections.header.status)) document.dispatchEvent(new Event(STATUS_EVENT));
  }

  private report(health: Health, why = ""): void {
    if (this.health === health + why) return;
    this.health = health + why;
    this.source.onHealth(health, why);
    if (health === "deleted") document.dispatchEvent(new Event(STATUS_EVENT));
  }
}
