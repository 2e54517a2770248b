// Step through the rows whose label is in doubt, by keyboard. Each decision is saved as it is made.
import { messageOf } from "../api";
import { type Child, el, fill, isPicture } from "../dom";
import { figure, snippet } from "../format";
import type { Decision, Label, Review, Suspect } from "../payloads";
import { type Keys, keyButtons, labelEditor, matching, press } from "./deciding";
import { type Entry, createOutbox } from "./outbox";
import type { Actions } from "./tables";

const AHEAD = 20;
const DONE = { keep: "Kept", relabel: "Relabelled", drop: "Dropped" };

const labelText = (label: Label | null): string =>
  Array.isArray(label) ? label.join(", ") || "no label" : figure(label);

export function createReview(actions: Actions) {
  const [editor, problem] = [labelEditor(() => element, typed), el("p.error", { role: "alert" })];
  const [count, row, summary] = [el("span"), el("div", { "aria-live": "polite" }), el("p.hint")];
  const code = el("pre.code");
  const goTo: HTMLInputElement = el("input", {
    type: "number",
    min: 1,
    "aria-label": "Suspect",
    onchange: () => go(goTo.valueAsNumber),
    onkeydown: (event) => event.key === "Enter" && element.focus(),
  });
  const keys: Keys = {
    k: ["Keep", () => decide("keep")],
    r: ["Relabel as suggested", () => decide("relabel", current()?.suggestion)],
    l: ["Another label", edit],
    d: ["Drop", () => decide("drop")],
    u: ["Undo", undo],
    ArrowLeft: ["Previous", () => go(rank - 1), "←"],
    ArrowRight: ["Next", () => go(rank + 1), "→"],
  };
  const element: HTMLElement = el(
    "div.review",
    { tabindex: 0, "aria-label": "Review labels", onkeydown: (event) => press(keys, event) },
    el("label.field.hint", {}, "Suspect", goTo, count),
    row,
    el(
      "div.row",
      {},
      keyButtons(keys, () => element),
    ),
    editor.element,
    problem,
    summary,
    code,
  );
  const outbox = createOutbox(actions, settled);
  // What has been saved from here, until the run's folder says the same.
  const saved = new Map<number, Decision | null>();
  const byRank = new Map<number, Suspect>();
  const trail: [rank: number, before: Decision | null][] = [];
  let data: Review | undefined;
  let draft: string[] | null = null;
  let [rank, isFetching] = [0, false];

  const current = (): Suspect | undefined => byRank.get(rank);
  const savedAt = (at: number) => (saved.has(at) ? saved.get(at) : data?.decisions[at]) ?? null;
  const unsavedAt = (at: number) => outbox.waiting.findLast(([other]) => other === at);

  function decisionOn({ position }: Suspect): Decision | null {
    const unsaved = unsavedAt(position);
    return unsaved ? unsaved[1] : savedAt(position);
  }

  /** The rows around this one are asked for before a key needs them. */
  function fetchNear(offered: number): void {
    const near = [0, -AHEAD, AHEAD].map((by) => Math.min(Math.max(rank + by, 1), offered));
    if (isFetching || near.every((one) => byRank.has(one))) return;
    isFetching = true;
    actions.suspects(rank).then(
      (rows) => {
        rows.forEach((one) => byRank.set(one.rank, one));
        isFetching = false;
        if (rows.length) draw();
      },
      (error) => ([isFetching, problem.textContent] = [false, messageOf(error)]),
    );
  }

  function draw(): void {
    if (!data) return;
    const [one, { total, offered }] = [current(), data];
    fetchNear(offered);
    [goTo.max, goTo.value] = [String(offered), String(rank)];
    const cut = offered < total ? ` (the first ${figure(offered)} are here)` : "";
    count.textContent = `of ${figure(total)}${cut}${one ? `: row ${one.row}, doubt ${figure(one.score)}` : ""}`;
    fill(row, one ? described(one) : el("p.output", {}, "Loading…"));
    const positions = new Set([...Object.keys(data.decisions).map(Number), ...saved.keys()]);
    const actionsMade = [...positions].map((at) => savedAt(at)?.action);
    const counts = Object.entries(DONE)
      .map(([action, word]) => `${figure(actionsMade.filter((made) => made === action).length)} ${word.toLowerCase()}`)
      .join(", ");
    const unsaved = outbox.waiting.length ? `, and ${outbox.waiting.length} not saved yet` : "";
    const isFinished = byRank.size === offered && [...byRank.values()].every(decisionOn);
    fill(
      summary,
      isFinished && "That was the last one here. ",
      `${counts}${unsaved}. This gives you your data with the saved decisions:`,
    );
    code.textContent = snippet(`${actions.call()}.corrected`);
  }

  function described(one: Suspect): Child {
    const made = decisionOn(one);
    const how = made && [DONE[made.action], made.action === "relabel" && ` as ${labelText(made.label)}`];
    return [
      isPicture(one.image) && el("img.photo", { src: one.image, alt: "" }),
      one.texts.map((text) => el("p.output", {}, text)),
      el(
        "p.labels",
        {},
        el("span", {}, el("span.hint", {}, "Labelled "), el("b", {}, labelText(one.label))),
        el("span", {}, el("span.hint", {}, "Suggested "), el("b", {}, labelText(one.suggestion))),
        how && (unsavedAt(one.position) ? el("span.hint", {}, how, ", not saved yet") : el("span.decided", {}, how)),
      ),
    ];
  }

  function go(to: number): void {
    rank = Math.min(Math.max(Math.round(to) || rank, 1), data?.offered ?? 1);
    editor.close();
    draw();
  }

  function settled([position, made]: Entry, refusal: string | null): void {
    if (refusal === null) saved.set(position, made);
    else {
      problem.textContent = refusal;
      rank = [...byRank.values()].find((one) => one.position === position)?.rank ?? rank;
    }
    draw();
  }

  function decide(action: Decision["action"], label: Label | null = null): void {
    const one = current();
    if (!one || !data) return;
    trail.push([rank, decisionOn(one)]);
    problem.textContent = "";
    outbox.add([one.position, { action, label }]);
    const { offered } = data;
    const later = Array.from({ length: offered }, (_, n) => ((rank + n) % offered) + 1);
    const isOpen = (other?: Suspect) => !other || !decisionOn(other);
    go(later.find((other) => isOpen(byRank.get(other))) ?? rank);
  }

  /** On a row with a decision it takes that one back, and on any other the last. */
  function undo(): void {
    const one = current();
    const place = one && decisionOn(one) ? trail.findLastIndex(([at]) => at === rank) : trail.length - 1;
    const [at, before] = place < 0 ? [rank, null] : trail.splice(place, 1)[0];
    const undone = byRank.get(at);
    if (undone && decisionOn(undone)) outbox.add([undone.position, before]);
    go(at);
  }

  function edit(): void {
    const label = current()?.label;
    draft = Array.isArray(label) ? [...label] : null;
    showEditor();
  }

  function showEditor(): void {
    editor.open(
      draft
        ? `Enter adds or removes a label, and Enter alone saves: ${labelText(draft)}`
        : "Enter saves, and Escape goes back.",
    );
  }

  function typed(text: string): void {
    if (!text) return draft ? decide("relabel", draft) : undefined;
    // As the panel itself writes numbers: a comma stands between thousands.
    const number = Number(text.replace(/,(?=\d{3}(\D|$))/g, ""));
    if (data?.form === "number")
      return Number.isFinite(number)
        ? decide("relabel", number)
        : void (problem.textContent = `${text} is not a number such as 2,500 or 2.5.`);
    const matches = matching(data?.classes ?? [], text);
    problem.textContent =
      matches.length === 1
        ? ""
        : matches.length
          ? `${matches.length} labels match. Type more.`
          : `No label matches ${text}.`;
    if (matches.length !== 1) return;
    if (!draft) return decide("relabel", matches[0]);
    draft = draft.includes(matches[0]) ? draft.filter((name) => name !== matches[0]) : [...draft, matches[0]];
    showEditor();
  }

  function update(next: Review): void {
    editor.offer(next.classes);
    if (next.version !== data?.version) {
      byRank.clear();
      [trail.length, rank] = [0, next.rows[0].rank];
    }
    data = next;
    next.rows.forEach((one) => byRank.set(one.rank, one));
    for (const [at, made] of saved)
      if (JSON.stringify(next.decisions[at] ?? null) === JSON.stringify(made)) saved.delete(at);
    draw();
  }

  return { element, update, focus: () => element.focus({ preventScroll: true }) };
}
