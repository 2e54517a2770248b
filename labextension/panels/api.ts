// The server's routes, which reach a run without its kernel.
import type { ListedRun, Summary } from "./payloads";

export interface News<Sections> {
  versions: string[];
  sections: Partial<Sections>;
}

/** The routes answered, and said no. Any other error means that they are not there. */
export class Refusal extends Error {
  constructor(
    message: string,
    readonly isMissing: boolean,
  ) {
    super(message);
  }
}

export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));

/** For the small requests that are tried again. */
const PATIENCE_MS = 5000;

type Fetch = (path: string, init: RequestInit) => Promise<Response>;

export class Api {
  constructor(private readonly send: Fetch) {}

  /** For a widget, which has only its page to go by. Front ends that are not served by Jupyter have no routes. */
  static ofPage(): Api {
    return new Api(async (path, init) => {
      const config = JSON.parse(document.getElementById("jupyter-config-data")?.textContent ?? "");
      const xsrf = document.cookie.match(/(?:^|; )_xsrf=([^;]*)/)?.[1];
      const headers = {
        ...(config.token && { Authorization: `token ${config.token}` }),
        ...(xsrf && { "X-XSRFToken": xsrf }),
      };
      return fetch(config.baseUrl + path, { ...init, headers, credentials: "same-origin" });
    });
  }

  async runs(): Promise<ListedRun[]> {
    return (await this.get<{ runs: ListedRun[] }>("runs")).runs;
  }

  news<Sections>(id: string, have: string[]): Promise<News<Sections>> {
    return this.get(`runs/${id}`, { have });
  }

  comparison<Sections>(run: string[], have: string[]): Promise<News<Sections>> {
    return this.get("comparison", { run, have });
  }

  summary(run: string[], isGroup: boolean): Promise<Summary> {
    return this.get(isGroup ? "comparison/summary" : `runs/${run[0]}/summary`, isGroup ? { run } : {});
  }

  async notebook(id: string): Promise<string> {
    return (await this.get<{ path: string }>(`runs/${id}/notebook`)).path;
  }

  act(id: string, action: string, body?: unknown): Promise<unknown> {
    return this.request(`runs/${id}/${action}`, {
      method: "POST",
      body: body === undefined ? undefined : JSON.stringify(body),
      signal: body === undefined ? undefined : AbortSignal.timeout(PATIENCE_MS),
    });
  }

  /** `left` says which copies on other machines could not be removed. */
  delete(id: string): Promise<{ left: string[] }> {
    return this.request(`runs/${id}`, { method: "DELETE" });
  }

  demo(name: string): Promise<{ cells: { id: string }[] }> {
    return this.get(`demos/${name}`);
  }

  private get<T>(path: string, lists: Record<string, string[]> = {}): Promise<T> {
    const pairs = Object.entries(lists).flatMap(([name, values]) => values.map((value) => [name, value]));
    // An open panel must not keep an idle server from being shut down.
    return this.request(`${path}?${new URLSearchParams([...pairs, ["no_track_activity", "1"]])}`, { method: "GET" });
  }

  private async request<T>(path: string, init: RequestInit): Promise<T> {
    const response = await this.send(`nbtrain/api/${path}`, init).catch(() => {
      throw new Error("The Jupyter server cannot be reached.");
    });
    const body = await response.json().catch(() => null);
    if (response.ok && body) return body;
    if (body?.message && [404, 409].includes(response.status)) throw new Refusal(body.message, response.status === 404);
    throw new Error("nbtrain's server extension does not answer. Restart Jupyter after installing it.");
  }
}
