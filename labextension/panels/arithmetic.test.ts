import { expect, test } from "vitest";
import { colour } from "./colours";
import { asKeywords, columnFormat, duration, figure } from "./format";
import type { Frame, Point } from "./payloads";
import { reshape } from "./playground/distribution";
import { codeFor } from "./playground/generation";
import { logAxis, padded, tickTexts } from "./views/axes";
import { reading } from "./views/chart";
import { usualPlace } from "./views/stepper";

test.each([
  [
    [0.0005, 0.002],
    ["5.0e-4", "2.0e-3"],
  ],
  [
    [0.063, 0.0004],
    ["0.0630", "0.0004"],
  ],
  [
    [1, 0.78, null],
    ["1.000", "0.780", ""],
  ],
  [
    [38.04, 0.16],
    ["38.04", "0.16"],
  ],
  [
    [1200, 3],
    ["1,200", "3"],
  ],
])("a column of %j has one notation", (values, texts) => {
  expect(values.map(columnFormat(values))).toEqual(texts);
});

test("figures, times and ticks", () => {
  expect([0.78, 12.345, 1234.5, 0.00042].map(figure)).toEqual(["0.780", "12.35", "1,235", "4.2e-4"]);
  expect([59.6, 119.7, 3660].map(duration)).toEqual(["1m 0s", "2m 0s", "1h 1m"]);
  expect(tickTexts([0, 0.0005, 0.001, 0.0015])).toEqual(["0", "5.0e-4", "1.0e-3", "1.5e-3"]);
  expect(tickTexts([0.000595, 0.0006])).toEqual(["5.95e-4", "6.00e-4"]);
  expect(padded([0, 0], 0.1)).toEqual([-1, 1]);
});

test.each([
  [5.9e6, 7.6e6],
  [2.1e6, 2.2e6],
  [3e6, 3e6],
  [8e5, 7.6e6],
  [1, 1e12],
])("an axis from %d to %d has ticks", (...values) => {
  const { ticks, at } = logAxis(values, 0.08, [0, 100]);
  expect(ticks.length).toBeGreaterThan(1);
  expect(ticks.length).toBeLessThan(9);
  expect(ticks.every((tick) => at(tick) >= 0 && at(tick) <= 100)).toBe(true);
});

test("no two of 77 classes share a colour", () => {
  expect(new Set(Array.from({ length: 77 }, (_, n) => colour(n))).size).toBe(77);
});

test("top-k, top-p and min-p cut in transformers' order", () => {
  const groups = [0.5, 0.3, 0.1].map((p): Point => [1, Math.log(p)]).concat([[10, Math.log(0.01)]]);
  expect(reshape(groups, {}).tokens).toBe(13);
  expect(reshape(groups, { top_k: 5 }).share).toBeCloseTo(0.92);
  expect(reshape(groups, { top_k: 2, top_p: 0.6 }).after).toEqual([1, 0, 0, 0]);
  expect(reshape(groups, { min_p: 0.5 }).tokens).toBe(2);
  expect(reshape(groups, { temperature: 0.5 }).before[0]).toBeCloseTo(0.25 / 0.351);
});

test("a view opens on the model that the user gets", () => {
  const frames = (...kept: Frame["kept"][]): Frame[] => kept.map((one, step) => ({ stage: "train", step, kept: one }));
  expect(usualPlace(frames(null, "finally", null))).toBe(1);
  expect(usualPlace(frames(null, "so far", null))).toBe(2);
  expect(usualPlace([...frames("finally"), { stage: "ppo", step: 0, kept: null }])).toBe(1);
  const student: Frame = { stage: "distill", step: 9, kept: "finally" };
  expect(usualPlace([{ ...student, stage: "base", is_yours: true }, student])).toBe(0);
  const line = {
    name: "accuracy",
    training: false,
    kept: 0.78,
    points: [
      [10, 0.78],
      [20, 0.74],
    ] as Point[],
  };
  expect(reading({ title: "accuracy", best: 10, series: [line] }, line)).toBe("0.780 at step 10");
});

test("the code asks the model that answered", () => {
  expect(asKeywords({ do_sample: true, temperature: 2, top_k: 5, seed: undefined })).toBe(
    "do_sample=True, temperature=2.0, top_k=5",
  );
  const stopped = codeFor("R", 'a "b"', { do_sample: false }, { variant: "sft", step: 40, live: false });
  expect(stopped).toBe('import nbtrain\nR.generate("a \\"b\\"", do_sample=False, variant="sft")');
  expect(codeFor("R", "a", {}, { variant: null, step: 40, live: true })).toMatch(
    /not step 40.*\nR.generate\("a", live=True\)$/,
  );
});
