// The server's routes.
import { URLExt } from "@jupyterlab/coreutils";
import { ServerConnection } from "@jupyterlab/services";

export interface Run {
  id: string;
  name: string;
  engine: string;
  status: "queued" | "running" | "done" | "stopped" | "failed";
  phase: string | null;
  fraction: number;
  secondsLeft: number | null;
  memory: number | null;
  gpuMemory: number | null;
  spark: number[];
  result: string | null;
  cause: string | null;
  notebook: string | null;
  cell: string | null;
}

export interface News {
  versions: string[];
  sections: Record<string, unknown>;
}

export const isActive = (run: Pick<Run, "status">): boolean => run.status === "running" || run.status === "queued";

export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));

export class Api {
  constructor(private readonly settings: ServerConnection.ISettings) {}

  async runs(): Promise<Run[]> {
    return (await this.request<{ runs: Run[] }>("GET", "runs")).runs;
  }

  news(id: string, have: string[]): Promise<News> {
    return this.request("GET", `runs/${id}`, `?${new URLSearchParams(have.map((version) => ["have", version]))}`);
  }

  act(id: string, action: "stop" | "resume" | "delete"): Promise<unknown> {
    return action === "delete" ? this.request("DELETE", `runs/${id}`) : this.request("POST", `runs/${id}/${action}`);
  }

  decide(id: string, decision: unknown): Promise<unknown> {
    return this.request("POST", `runs/${id}/decide`, "", JSON.stringify(decision));
  }

  demo(name: string): Promise<unknown> {
    return this.request("GET", `demos/${name}`);
  }

  private async request<T>(method: string, path: string, query = "", sent?: string): Promise<T> {
    const url = URLExt.join(this.settings.baseUrl, "nbtrain/api", path) + query;
    const response = await ServerConnection.makeRequest(url, { method, body: sent }, this.settings);
    const body = await response.json().catch(() => null);
    if (response.ok) return body;
    throw new Error(body?.message ?? "nbtrain's server extension does not answer. Restart Jupyter after installing it.");
  }
}
