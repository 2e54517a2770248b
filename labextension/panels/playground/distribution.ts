// What temperature, top-k, top-p and min-p do to one token's distribution, worked out in the browser.
import { el, fill } from "../dom";
import { figure, percent, visible } from "../format";
import type { Decoding, Point, Token } from "../payloads";

const SHOWN_TOKENS = 10;

const sum = (values: number[]): number => values.reduce((total, value) => total + value, 0);

/** Applies the settings in transformers' order. Each group is [tokens, log-probability of each]. */
export function reshape(groups: Point[], settings: Decoding) {
  const [temperature, topK, topP, minP] = [
    settings.temperature ?? 1,
    settings.top_k ?? 0,
    settings.top_p ?? 1,
    settings.min_p ?? 0,
  ].map(Number);
  const each = groups.map(([, logP]) => Math.exp((logP - groups[0][1]) / temperature));
  const mass = (counts: number[]) => counts.map((count, n) => count * each[n]);
  const all = groups.map(([count]) => count);

  let room = topK || Infinity;
  let kept = all.map((count) => {
    const taken = Math.min(count, room);
    room -= taken;
    return taken;
  });
  let wanted = topP < 1 ? topP * sum(mass(kept)) : Infinity;
  kept = kept.map((count, n) => {
    const taken = wanted > 0 ? Math.min(count, Math.ceil(wanted / each[n])) : 0;
    wanted -= taken * each[n];
    return each[n] < minP ? 0 : taken;
  });
  const [before, after] = [sum(mass(all)), sum(mass(kept))];
  return {
    tokens: sum(kept),
    share: after / before,
    before: mass(all).map((m) => m / before),
    after: mass(kept).map((m) => m / after),
  };
}

export function createDistribution() {
  const element = el("section.distribution");

  function update(focus: { token: Token; position: number } | null, settings: Decoding): void {
    element.hidden = !focus;
    if (!focus) return;
    const { token, position } = focus;
    const groups = [...token.top.map(([, logP]): Point => [1, logP]), ...token.tail];
    const { tokens, share, before, after } = reshape(
      groups,
      settings.do_sample ? settings : { top_k: settings.num_beams ? 0 : 1 },
    );
    const rest = (values: number[]) => sum(values.slice(SHOWN_TOKENS));
    const rows = token.top
      .slice(0, SHOWN_TOKENS)
      .map(([text], n): [string, number, number] => [visible(text), before[n], after[n]]);
    rows.push(["all others", rest(before), rest(after)]);
    const longest = Math.max(...rows.flatMap(([, a, b]) => [a, b]));
    const bar = (kind: string, value: number) => el(`i.${kind}`, { style: { width: `${(100 * value) / longest}%` } });
    fill(
      element,
      el("h4", {}, `Choices for token ${position + 1}`),
      el(
        "p.hint",
        {},
        `${tokens > token.top.length && tokens !== settings.top_k ? "About " : ""}${figure(tokens)} kept, holding ${percent(share)} of the probability. Grey is before the cut. Click a token to see its choices.`,
      ),
      el(
        "div.bars",
        {},
        rows.map(([text, whole, cut]) => [
          el(cut ? "span.name" : "span.name.cut", {}, text),
          el("span.track", {}, bar("before", whole), bar("after", cut)),
          el("span.number", {}, cut ? percent(cut) : "cut"),
        ]),
      ),
    );
  }

  return { element, update };
}
