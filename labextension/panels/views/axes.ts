// Scales and their axes.
import { scaleLinear, scaleLog } from "d3-scale";
import { type Child, el } from "../dom";

export interface Plot {
  width: number;
  height: number;
  left: number;
  right: number;
  top: number;
  bottom: number;
}

export interface Axis {
  at(value: number): number;
  ticks: number[];
}

export const across = (plot: Plot): [number, number] => [plot.left, plot.width - plot.right];
export const upwards = (plot: Plot): [number, number] => [plot.height - plot.bottom, plot.top];

/** The values' extent, widened at each end by a share of it. One value gets room around it. */
export function padded(values: number[], share: number): [number, number] {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = (high - low) * share || Math.abs(high) * 0.1 || 1;
  return [low - margin, high + margin];
}

export function linearAxis(domain: [number, number], range: [number, number]): Axis {
  const scale = scaleLinear(domain, range);
  return { at: scale, ticks: scale.ticks(4) };
}

/** It always has at least two ticks: round ones by ratio where enough are in range, and else evenly spaced ones. */
export function logAxis(values: number[], share: number, range: [number, number]): Axis {
  const domain = padded(values.map(Math.log10), share).map((power) => 10 ** power);
  const scale = scaleLog(domain, range);
  const starting = (digits: string) =>
    scale.ticks(99).filter((tick) => new RegExp(`^[${digits}]e`).test(Number(tick.toPrecision(6)).toExponential()));
  const round = [starting("125"), starting("1")].find((ticks) => ticks.length >= 2 && ticks.length <= 7);
  return {
    at: scale,
    ticks: round ?? (domain[1] / domain[0] > 100 ? scale.ticks(4) : scaleLinear(domain, range).ticks(4)),
  };
}

export function tickText(value: number): string {
  const size = Math.abs(value);
  if (size >= 1e4)
    return Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 }).format(value);
  return size > 0 && size < 0.001
    ? value.toExponential().replace(/(\.\d)\d+/, "$1")
    : String(Number(value.toPrecision(10)));
}

/** One axis does not mix 5e-4 with 0.002, nor 6e-4 with 5.8e-4. */
export function tickTexts(ticks: number[]): string[] {
  const isTiny = ticks.some((tick) => tick && Math.abs(tick) < 0.001);
  const decimals = Math.max(
    ...ticks.map((tick) => /\.(\d+)/.exec(Number(tick.toPrecision(3)).toExponential())?.[1].length ?? 0),
  );
  return ticks.map((tick) => (isTiny && tick ? tick.toExponential(decimals) : tickText(tick)));
}

export function drawAxes(plot: Plot, x: Axis, y: Axis, xTexts = tickTexts(x.ticks)): Child {
  const yTexts = tickTexts(y.ticks);
  return [
    y.ticks.map((tick, n) => [
      el("line.grid", { x1: plot.left, x2: plot.width - plot.right, y1: y.at(tick), y2: y.at(tick) }),
      el("text", { x: plot.left - 5, y: y.at(tick) + 3, "text-anchor": "end" }, yTexts[n]),
    ]),
    x.ticks.map((tick, n) =>
      el("text.tick", { x: x.at(tick), y: plot.height - 6, "text-anchor": "middle" }, xTexts[n]),
    ),
  ];
}
