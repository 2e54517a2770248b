// Building blocks. Strings only ever become text nodes, so users' text stays text.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "circle", "rect", "text"]);

export const PALETTE = [
  "#2f7ed8", "#e8833a", "#2ca58d", "#d1495b", "#8e6bd1", "#b5a120", "#d667b4", "#3fb6dc", "#8c6d4f", "#7cb342",
];

/**
 * el("div.a.b", {title: "x", onclick() {}}, "text", child)
 * @returns {any} The tag decides the type.
 */
export function el(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  node.classList.add(...classes.map((name) => `nbt-${name}`));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== null && value !== undefined && value !== false) node.setAttribute(name, value);
  }
  fill(node, ...children);
  return node;
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
}

export function figure(value) {
  if (typeof value !== "number") return String(value ?? "");
  const size = Math.abs(value);
  if (Number.isInteger(value) || size >= 1000) return Math.round(value).toLocaleString("en-US");
  if (size < 0.001) return value.toExponential(1);
  return size < 10 ? value.toFixed(size < 0.01 ? 4 : 3) : value.toPrecision(4);
}

export function sizeText(bytes) {
  const power = [4, 3, 2].find((n) => bytes >= 1000 ** n) ?? 1;
  return `${(bytes / 1000 ** power).toFixed(1)} ${" kMGT"[power]}B`;
}

export function percent(share) {
  return share > 0 && share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
}

export function shade(strength, colour = PALETTE[0]) {
  return `color-mix(in srgb, ${colour} ${Math.round(100 * Math.min(Math.max(strength, 0), 1))}%, transparent)`;
}

/** Spaces and line ends made visible, for showing one token by itself. */
export function visible(token) {
  return token.replaceAll("\n", "↵").replaceAll(" ", "␣");
}

export function choice(label, onChange) {
  const select = el("select", { "aria-label": label, onchange: onChange });
  let offered = "";
  return {
    element: el("label.field", {}, label, select),
    get index() { return Math.max(select.selectedIndex, 0); },
    set index(index) { select.selectedIndex = index; },
    offer(names) {
      if (offered === JSON.stringify(names)) return;
      offered = JSON.stringify(names);
      const index = Math.min(this.index, names.length - 1);
      fill(select, names.map((name) => el("option", {}, name)));
      this.index = index;
      this.element.hidden = names.length < 2;
    },
  };
}

/** A tip that floats inside `host`, which must be positioned. */
export function tooltip(host) {
  const tip = el("div.tip", { hidden: true, role: "tooltip" });
  host.append(tip);
  return {
    show(clientX, clientY, ...content) {
      fill(tip, content);
      tip.hidden = false;
      const box = host.getBoundingClientRect();
      const [x, y] = [clientX - box.left, clientY - box.top];
      const left = x + 14 + tip.offsetWidth > box.width ? x - 14 - tip.offsetWidth : x + 14;
      const top = y + 14 + tip.offsetHeight > box.height ? y - 10 - tip.offsetHeight : y + 14;
      Object.assign(tip.style, { left: `${Math.max(left, 0)}px`, top: `${top}px` });
    },
    hide() { tip.hidden = true; },
  };
}

/** The root of a live view. While it is on the page, it hides the static summary that follows it. */
export function root(summaryId, ...children) {
  const summary = `.${CSS.escape(summaryId || "nbtrain-none")}`;
  const hide = el("style", {}, `${summary}, .jp-OutputArea-child:has(${summary}) { display: none; }`);
  const node = el("div", { "data-lm-suppress-shortcuts": "true" }, hide, children);
  node.classList.add("nbt");
  return node;
}
