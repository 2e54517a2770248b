// A widget's link to its kernel, which knows when that has gone.
import { Refusal } from "./api";

/** What anywidget hands to `render`. */
export interface WidgetModel {
  get(name: string): unknown;
  set(name: string, value: unknown): void;
  save_changes(): void;
  send(message: unknown): void;
  on(event: string, listener: (message: never) => void): void;
  widget_manager?: { kernel?: { id: string; status: string } | null };
}

export interface Rendering {
  model: WidgetModel;
  el: HTMLElement;
}

const CHECK_MS = 1000;

export class Kernel<Traits> {
  isGone = false;
  private readonly onGoneListeners: (() => void)[] = [];
  private readonly waiting = new Map<string, (error: string | null, result?: unknown) => void>();
  private readonly timer: number;

  constructor(private readonly model: WidgetModel) {
    this.listen<{ answered?: string; error?: string | null; result?: unknown }>(
      ({ answered = "", error = null, result }) => {
        this.waiting.get(answered)?.(error, result);
        this.waiting.delete(answered);
      },
    );
    // A restart ends the widget's channel. A shutdown or another kernel does not, so those are looked for.
    for (const event of ["comm_live_update", "comm:close"]) model.on(event, () => this.end());
    const own = model.widget_manager?.kernel?.id;
    this.timer = window.setInterval(() => {
      const now = model.widget_manager?.kernel;
      if (own && (now?.id !== own || /dead|restarting/.test(now.status))) this.end();
    }, CHECK_MS);
  }

  get<Name extends keyof Traits & string>(name: Name): Traits[Name] {
    return this.model.get(`_${name}`) as Traits[Name];
  }

  set<Name extends keyof Traits & string>(name: Name, value: Traits[Name]): void {
    if (this.isGone) return;
    this.model.set(`_${name}`, value);
    this.model.save_changes();
  }

  watch(name: keyof Traits & string, listener: () => void): void {
    this.model.on(`change:_${name}`, listener);
  }

  listen<Message>(listener: (message: Message) => void): void {
    this.model.on("msg:custom", listener);
  }

  onGone(listener: () => void): void {
    this.onGoneListeners.push(listener);
  }

  send(action: string, request: string, content: object = {}): void {
    if (!this.isGone) this.model.send({ action, request, ...content });
  }

  /** Resolves once the kernel has done it, which a running cell may hold up. */
  ask(action: string, content: object = {}): Promise<unknown> {
    const request = newId();
    return new Promise((resolve, reject) => {
      this.waiting.set(request, (error, result) =>
        error ? reject(this.isGone ? new Error(error) : new Refusal(error, false)) : resolve(result),
      );
      this.send(action, request, content);
      if (this.isGone) this.end();
    });
  }

  dispose(): void {
    clearInterval(this.timer);
  }

  private end(): void {
    const wasThere = !this.isGone;
    this.isGone = true;
    this.waiting.forEach((resolve) => resolve("The kernel has gone, so this was not done. Run the cell again."));
    this.waiting.clear();
    this.dispose();
    if (wasThere) this.onGoneListeners.forEach((listener) => listener());
  }
}

export const newId = (): string => Math.random().toString(36).slice(2);
