// The list of runs. It is polled while the sidebar shows, and slowly while a run is known to be going.
import { Poll } from "@lumino/polling";
import { Signal } from "@lumino/signaling";
import { type Api, messageOf } from "../panels/api";
import { STATUS_EVENT } from "../panels/feed";
import { type ListedRun as Run, isActive } from "../panels/payloads";

const SHOWN_MS = 1500;
const UNSEEN_MS = 5000;

export class Watcher {
  runs: Run[] = [];
  problem: string | null = null;
  isShown = (): boolean => false;
  readonly changed = new Signal<this, void>(this);
  readonly ended = new Signal<this, Run[]>(this);
  private readonly poll: Poll;
  private isStale = true;

  constructor(private readonly api: Api) {
    this.poll = new Poll({
      factory: () => this.load(),
      frequency: { interval: SHOWN_MS, backoff: false },
      standby: () => document.hidden || !(this.isStale || this.isShown() || this.runs.some(isActive)),
    });
    document.addEventListener("visibilitychange", () => this.refresh());
    // A cell's panel says when its run starts, so nothing need be polled to find that out.
    document.addEventListener(STATUS_EVENT, () => this.refresh());
  }

  refresh(): void {
    this.isStale = true;
    void this.poll.refresh();
  }

  private async load(): Promise<void> {
    const wereActive = new Set(this.runs.filter(isActive).map((run) => run.id));
    this.isStale = false;
    try {
      [this.runs, this.problem] = [await this.api.runs(), null];
    } catch (error) {
      this.problem = messageOf(error);
    }
    this.poll.frequency = { ...this.poll.frequency, interval: this.isShown() ? SHOWN_MS : UNSEEN_MS };
    this.changed.emit();
    this.ended.emit(this.runs.filter((run) => wereActive.has(run.id) && !isActive(run)));
  }
}
