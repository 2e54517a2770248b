// The top of a panel: status, progress, speed, Stop or Resume, and anything that must be read.
import { el, figure, fill, sizeText } from "./dom.js";

export function duration(seconds) {
  const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60];
  return hours ? `${hours}h ${minutes}m` : minutes ? `${minutes}m ${Math.round(seconds % 60)}s` : `${Math.round(seconds)}s`;
}

function facts(header) {
  return [
    header.phase && el("b", {}, header.phase),
    header.total ? `${figure(header.done)} of ${figure(header.total)} ${header.unit ?? "steps"}` : header.done && `${figure(header.done)} ${header.unit}`,
    header.epoch && `epoch ${header.epoch.toFixed(2)}`,
    header.seconds_left && `${duration(header.seconds_left)} left`,
    header.rate && `${figure(header.rate < 10 ? Number(header.rate.toFixed(1)) : Math.round(header.rate)).replace(/(\.\d)0+$/, "$1")} ${header.rate_unit ?? "rows"}/s`,
    header.memory && `${sizeText(header.memory)} RAM`,
    header.gpu_bytes && `${sizeText(header.gpu_bytes)} GPU`,
  ].filter(Boolean);
}

export function createHeader(actions) {
  const [name, status, stages] = [el("b.title"), el("span.status", { role: "status" }), el("span.stages")];
  const button = el("button.action", { onclick: () => (button.textContent === "Stop" ? actions.stop() : actions.resume()) });
  const bar = el("i");
  const progress = el("div.progress", { role: "progressbar", "aria-label": "Progress" }, bar);
  const [line, messages, notice] = [el("div.facts"), el("div"), el("p.message.warning", { hidden: true, role: "alert" })];
  const element = el("header", {}, el("div.row", {}, name, status, stages, el("span.grow"), button), progress, line, messages, notice);
  let said = "", lastStatus = "";

  function say(text) {
    [notice.textContent, notice.hidden] = [text ?? "", !text];
  }

  function update(header) {
    const active = header.status === "running" || header.status === "queued";
    if (lastStatus !== header.status) say(null);
    element.dataset.status = lastStatus = header.status;
    name.textContent = header.name;
    if (status.textContent !== header.status) status.textContent = header.status;
    fill(stages, header.stages.length > 1 && header.stages.map((stage) => el(`span.stage-${stage.state}`, {}, stage.name)));
    if (button.textContent !== (active ? "Stop" : "Resume")) button.textContent = active ? "Stop" : "Resume";
    [button.hidden, button.disabled] = [header.status === "done", header.phase === "Stopping"];
    bar.style.width = `${100 * header.fraction}%`;
    progress.classList.toggle("nbt-busy", active && !header.fraction);
    progress.setAttribute("aria-valuenow", Math.round(100 * header.fraction));
    fill(line, facts(header).map((fact) => el("span", {}, fact)));

    // Redrawing these on every tick would undo the user's text selection.
    const { choices, verdicts, cause, warnings } = header;
    if (said === JSON.stringify([choices, verdicts, cause, warnings])) return;
    said = JSON.stringify([choices, verdicts, cause, warnings]);
    fill(
      messages,
      choices && el("p.hint", {}, "Chose ", el("code", {}, choices)),
      cause && el("p.message.cause", { role: "alert" }, cause),
      verdicts.map(({ text, good }) => el(`p.message.${good ? "verdict" : good === null ? "neutral" : "warning"}`, {}, text)),
      warnings.map((text) => el("p.message.warning", {}, text)),
    );
  }

  return { element, update, say };
}
