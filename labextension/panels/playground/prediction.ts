// The playground of a model that predicts: boxes to type in or an image to choose, and the answer at once.
import { type Child, el, fill } from "../dom";
import { percent } from "../format";
import { newId } from "../kernel";
import type { Update } from "../payloads";
import { bars, marked } from "../views/tables";
import { asAsked, createPicker } from "./picker";
import { type Context, afterTyping } from "./requests";

export function createPrediction({ setup, kernel, requests, showAttention }: Context): HTMLElement {
  const { fields = [], values, choices = [], hints = [], texts: prose = values ? 0 : fields.length, examples } = setup;
  const [result, oninput] = [el("div.result.answer", { "aria-live": "polite" }), afterTyping(requests, predict)];
  const boxes = fields.map((name, n) =>
    values && n >= prose
      ? el("input", {
          type: "text",
          value: values[n],
          "aria-label": name,
          placeholder: "missing",
          title: hints[n] || null,
          oninput,
        })
      : el(
          "textarea",
          { rows: 2, "aria-label": name, placeholder: `Type ${name} here`, oninput },
          n ? "" : setup.starter,
        ),
  );

  const photo = el("img.photo", { alt: "", hidden: true });
  const picker = examples && createPicker(examples, take);
  let image = "";

  function take(uri: string, example?: number): void {
    [image, photo.src, photo.hidden] = [asAsked(uri, example), uri, !uri];
    predict();
  }

  /** A menu beside the box, since a box's own list offers only what matches its text. */
  function field(box: HTMLInputElement | HTMLTextAreaElement, n: number): Child {
    if (n < prose) return null;
    const menu = el(
      "select.common",
      { "aria-label": `Common values of ${fields[n]}`, onchange: choose },
      el("option", { hidden: true }),
      choices[n]?.map((value) => el("option", {}, value)),
    );
    function choose(): void {
      [box.value, menu.selectedIndex] = [choices[n][menu.selectedIndex - 1], 0];
      predict();
    }
    box.id = `nbt-field-${newId()}`;
    return el(
      "div",
      {},
      el("label.hint", { for: box.id }, fields[n]),
      el("div.joined", {}, box, choices[n]?.length > 0 && menu),
      hints[n] && el("span.hint", {}, hints[n]),
    );
  }

  function onUpdate(update: Update): void {
    if (update.attention !== undefined) return showAttention(update.attention);
    const { headline, pieces, ranking, bars: groups = [] } = update.result ?? {};
    const ranked =
      ranking &&
      el(
        "table",
        {},
        ranking.map(([text, score]) => el("tr", {}, el("td.number", {}, score.toFixed(3)), el("td", {}, text))),
      );
    fill(
      result,
      ranked,
      headline && el("p.headline", {}, headline),
      pieces && el("p.output", {}, marked(pieces)),
      el(
        "div.tables",
        {},
        groups.map((group) => bars(group, percent)),
      ),
    );
  }

  function predict(): void {
    const texts = picker ? [image] : boxes.map((box) => box.value);
    if (texts.slice(0, picker ? 1 : prose).every((text) => text.trim()))
      requests.play({ texts, decoding: {} }, { onUpdate });
    else requests.cancel();
  }

  kernel.watch("models", predict);
  take(examples?.[0] ?? "", examples?.length ? 0 : undefined);
  if (picker) {
    const row = el("div.row", {}, picker.upload, requests.status);
    return el("div", {}, picker.examples, row, picker.problem, el("div.split", {}, photo, el("div.grow", {}, result)));
  }
  const others = values && el("div.fields", {}, boxes.map(field));
  const texts = boxes
    .slice(0, prose)
    .map((box, n) => el("label", {}, fields[1] && el("span.hint", {}, fields[n]), box));
  return el("div", {}, texts, others, result, requests.status);
}
