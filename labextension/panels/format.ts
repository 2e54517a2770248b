// Numbers and settings as text.
import type { AnsweringModel, Decoding } from "./payloads";

export function figure(value: unknown): string {
  if (typeof value !== "number") return String(value ?? "");
  const size = Math.abs(value);
  if (Number.isInteger(value) || size >= 1000) return Math.round(value).toLocaleString("en-US");
  if (size < 0.001) return value.toExponential(1);
  return size < 10 ? value.toFixed(size < 0.01 ? 4 : 3) : value.toPrecision(4);
}

/** One notation for a whole column, so that its figures can be compared by eye. */
export function columnFormat(values: unknown[]): (value: unknown) => string {
  const numbers = values.filter((value) => typeof value === "number");
  if (numbers.every(Number.isInteger)) return figure;
  const most = Math.max(...numbers.map(Math.abs));
  const least = Math.min(...numbers.map(Math.abs).filter(Boolean));
  const decimals = most >= 1000 ? 0 : most >= 100 ? 1 : most >= 10 ? 2 : least < 0.01 ? 4 : 3;
  const isTiny = most < 0.01 && least < 0.001;
  const digits = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
  return (value) =>
    typeof value !== "number"
      ? figure(value)
      : isTiny && value
        ? value.toExponential(1)
        : value.toLocaleString("en-US", digits);
}

export function sizeText(bytes: number): string {
  const power = [4, 3, 2].find((n) => bytes >= 1000 ** n) ?? 1;
  return `${(bytes / 1000 ** power).toFixed(1)} ${" kMGT"[power]}B`;
}

export function percent(share: number): string {
  return share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

export function duration(exact: number): string {
  const seconds = Math.round(exact);
  const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60];
  return hours ? `${hours}h ${minutes}m` : minutes ? `${minutes}m ${seconds % 60}s` : `${seconds}s`;
}

/** Spaces and line ends made visible, for showing one token by itself. */
export function visible(token: string): string {
  return token.replaceAll("\n", "↵").replaceAll(" ", "␣");
}

export function asKeywords(settings: Record<string, Decoding[string] | string>): string {
  function python(name: string, value: unknown): string {
    if (typeof value === "boolean") return value ? "True" : "False";
    return typeof value === "number" && Number.isInteger(value) && /temperature|penalty|_p$/.test(name)
      ? value.toFixed(1)
      : JSON.stringify(value);
  }
  return Object.entries(settings)
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => `${name}=${python(name, value)}`)
    .join(", ");
}

/** Code that works in any cell, whatever its variables are called. */
export function snippet(line: string): string {
  return `import nbtrain\n${line}`;
}

export function modelText({ variant, step, live }: AnsweringModel): string {
  const weights =
    step === null
      ? "finished model"
      : live
        ? `step ${figure(step)}, still training`
        : `best checkpoint, step ${figure(step)}`;
  return variant && variant !== "model" ? `${variant}: ${weights}` : weights;
}
