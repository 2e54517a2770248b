// What temperature, top-k, top-p and min-p do to one token's distribution, worked out in the browser.
import { el, figure, fill, percent, visible } from "./dom.js";

const SHOWN_TOKENS = 10;

/** Applies the settings in transformers' order. Each group is [tokens, log-probability of each]. */
export function reshape(groups, { temperature = 1, top_k: topK = 0, top_p: topP = 1, min_p: minP = 0 }) {
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const each = groups.map(([, logP]) => Math.exp((logP - groups[0][1]) / temperature));
  const mass = (counts) => counts.map((count, n) => count * each[n]);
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
  return { tokens: sum(kept), share: after / before, before: mass(all).map((m) => m / before), after: mass(kept).map((m) => m / after) };
}

export function createDistribution() {
  const element = el("section.distribution");

  function update(token, settings, position) {
    element.hidden = !token;
    if (!token) return;
    const groups = [...token.top.map(([, logP]) => [1, logP]), ...token.tail];
    const { tokens, share, before, after } = reshape(groups, settings.do_sample ? settings : { top_k: settings.num_beams ? 0 : 1 });
    const rest = (values) => values.slice(SHOWN_TOKENS).reduce((total, value) => total + value, 0);
    const rows = token.top.slice(0, SHOWN_TOKENS).map(([text], n) => [visible(text), before[n], after[n]]);
    rows.push(["all others", rest(before), rest(after)]);
    const longest = Math.max(...rows.flatMap(([, a, b]) => [a, b]));
    const bar = (kind, value) => el(`i.${kind}`, { style: { width: `${(100 * value) / longest}%` } });
    fill(
      element,
      el("h4", {}, `Choices for token ${position + 1}`),
      el("p.hint", {}, `${tokens > token.top.length && tokens !== settings.top_k ? "About " : ""}${figure(tokens)} kept, holding ${percent(share)} of the probability. Grey is before the cut. Click a token to see its choices.`),
      el("div.bars", {}, rows.map(([text, whole, cut]) => [
        el(cut ? "span.name" : "span.name.cut", {}, text),
        el("span.track", {}, bar("before", whole), bar("after", cut)),
        el("span.number", {}, cut ? percent(cut) : "cut"),
      ])),
    );
  }

  return { element, update };
}
