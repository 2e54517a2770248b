"use strict";(self.rspackChunknbtrain=self.rspackChunknbtrain||[]).push([[266],{27(t,n,e){var r=e(25),a=e.n(r),o=e(26),i=(e.n(o))()(a());i.push([t.id,`/* Colours come from JupyterLab's theme, then VS Code's, and fall back to the page's own. */
.nbt {
  --nbt-text: var(--jp-ui-font-color1, var(--vscode-foreground, currentColor));
  --nbt-muted: var(
    --jp-ui-font-color2,
    var(--vscode-descriptionForeground, #777)
  );
  --nbt-paper: var(--jp-layout-color1, var(--vscode-editor-background, Canvas));
  --nbt-faint: #94a0ae;
  --nbt-rule: rgb(128 138 150 / 28%);
  --nbt-wash: rgb(128 138 150 / 11%);
  --nbt-accent: #2f7ed8;
  --nbt-mono: var(--jp-code-font-family, monospace);
  max-width: 1080px;
  padding: 12px 16px;
  border: 1px solid var(--nbt-rule);
  border-radius: 8px;
  background: var(--nbt-paper);
  color: var(--nbt-text);
  font: 13px/1.45 var(--jp-ui-font-family, system-ui, sans-serif);
  font-variant-numeric: tabular-nums;
  accent-color: var(--nbt-accent);
}
.nbt,
.nbt * {
  box-sizing: border-box;
}
.nbt [hidden] {
  display: none !important;
}
.nbt :focus-visible {
  outline: 2px solid var(--nbt-accent);
  outline-offset: 1px;
}
.nbt p {
  margin: 6px 0 0;
}
.nbt h4 {
  margin: 0 0 6px;
  font-size: 13px;
  font-weight: 600;
}
.nbt code,
.nbt pre {
  font: 12px/1.45 var(--nbt-mono);
  overflow-wrap: anywhere;
}
.nbt mark {
  padding: 1px 2px;
  border-radius: 3px;
  color: inherit;
}
.nbt mark small {
  margin-left: 4px;
  font-size: 10px;
  font-weight: 600;
  opacity: 0.75;
}
.nbt summary {
  margin-top: 10px;
  font-weight: 600;
  cursor: pointer;
}
.nbt button,
.nbt select,
.nbt textarea,
.nbt input:not([type="range"]) {
  padding: 3px 10px;
  border: 1px solid var(--nbt-rule);
  border-radius: 5px;
  background: var(--nbt-paper);
  color: inherit;
  font: inherit;
}
.nbt button {
  cursor: pointer;
}
.nbt button:hover:enabled {
  border-color: var(--nbt-accent);
}
.nbt button:disabled {
  opacity: 0.45;
  cursor: default;
}
.nbt button.nbt-action {
  border-color: var(--nbt-accent);
  background: var(--nbt-accent);
  color: #fff;
  font-weight: 600;
}
.nbt button.nbt-quiet {
  padding: 1px 6px;
  border-color: transparent;
}
.nbt textarea {
  display: block;
  width: 100%;
  margin-bottom: 8px;
  padding: 6px 10px;
  resize: vertical;
}
.nbt input[type="number"] {
  width: 90px;
}

.nbt-row {
  display: flex;
  flex-wrap: wrap;
  align-items: center;
  gap: 6px 10px;
}
.nbt-split {
  display: flex;
  flex-wrap: wrap;
  align-items: flex-start;
  gap: 12px 20px;
}
.nbt-grow {
  flex: 1;
  min-width: 0;
}
.nbt-split > .nbt-grow {
  flex-basis: 300px;
}
.nbt-field {
  display: inline-flex;
  align-items: center;
  gap: 6px;
  max-width: 100%;
  color: var(--nbt-muted);
}
.nbt-field > * {
  min-width: 0;
  max-width: 320px;
  text-overflow: ellipsis;
  color: var(--nbt-text) !important;
}
.nbt-hint {
  color: var(--nbt-muted);
  font-size: 12px;
}
.nbt-error {
  color: #d1495b;
}
.nbt fieldset {
  min-width: 0;
  margin: 0;
  padding: 0;
  border: 0;
}
.nbt fieldset:disabled {
  opacity: 0.6;
}
.nbt input[type="file"] {
  max-width: 100%;
}
.nbt-export > .nbt-row,
.nbt-marks > .nbt-row {
  margin-top: 8px;
}
.nbt [data-answer="due"] .nbt-answer {
  opacity: 0.35;
}
.nbt [data-answer="none"] .nbt-answer {
  display: none;
}
.nbt .nbt-chosen {
  outline: 2px solid #e8833a;
  outline-offset: -2px;
}
.nbt rect.nbt-chosen {
  outline: 0;
  stroke: #e8833a;
  stroke-width: 2px;
  vector-effect: non-scaling-stroke;
}
.nbt-axes {
  display: grid;
  grid-template-columns: auto 1fr;
  gap: 2px;
}
.nbt-down {
  writing-mode: vertical-lr;
}
.nbt-swatch {
  display: inline-block;
  width: 9px;
  height: 9px;
  margin-right: 5px;
  border-radius: 50%;
}
.nbt-tip {
  position: absolute;
  z-index: 5;
  width: max-content;
  max-width: 320px;
  padding: 5px 9px;
  border: 1px solid var(--nbt-rule);
  border-radius: 5px;
  background: var(--nbt-paper);
  box-shadow: 0 2px 10px rgb(0 0 0 / 22%);
  font-size: 12px;
  overflow-wrap: anywhere;
  pointer-events: none;
}
.nbt-tip img {
  display: block;
}

/* Header */
.nbt header {
  --nbt-state: var(--nbt-accent);
}
.nbt header[data-status="done"] {
  --nbt-state: #2ca58d;
}
.nbt header[data-status="failed"] {
  --nbt-state: #d1495b;
}
.nbt header:is([data-status="stopped"], [data-status="queued"]) {
  --nbt-state: #c98a1b;
}
.nbt header:is([data-status="deleted"], [data-status="not live"]) {
  --nbt-state: var(--nbt-faint);
}
.nbt-title {
  font-size: 15px;
  overflow-wrap: anywhere;
}
.nbt-status {
  padding: 1px 9px;
  border-radius: 10px;
  background: color-mix(in srgb, var(--nbt-state) 24%, transparent);
  font-size: 12px;
  font-weight: 600;
}
.nbt-stages > * + *::before {
  content: "›";
  margin: 0 7px;
  color: var(--nbt-muted);
  font-weight: 400;
}
.nbt-stage-waiting {
  color: var(--nbt-muted);
}
.nbt-stage-current {
  font-weight: 700;
}
.nbt-stage-done::after {
  content: " ✓";
  color: #2ca58d;
}
.nbt-progress {
  height: 5px;
  margin: 9px 0 6px;
  overflow: hidden;
  border-radius: 3px;
  background: var(--nbt-rule);
}
.nbt-progress i {
  display: block;
  height: 100%;
  background: var(--nbt-state);
}
.nbt-busy {
  background: color-mix(in srgb, var(--nbt-state) 35%, transparent);
}
.nbt-facts {
  display: flex;
  flex-wrap: wrap;
  gap: 0 16px;
  color: var(--nbt-muted);
}
.nbt-facts b {
  color: var(--nbt-text);
}
.nbt-message {
  padding: 5px 10px;
  border-left: 3px solid var(--nbt-tone);
  border-radius: 3px;
  background: color-mix(in srgb, var(--nbt-tone) 13%, transparent);
  white-space: pre-wrap;
  overflow-wrap: anywhere;
}
.nbt-verdict {
  --nbt-tone: #2ca58d;
  font-weight: 600;
}
.nbt-neutral {
  --nbt-tone: var(--nbt-faint);
  font-weight: 600;
}
.nbt-warning {
  --nbt-tone: #c98a1b;
}
.nbt-cause {
  --nbt-tone: #d1495b;
}

/* Tabs */
.nbt-tabs {
  display: flex;
  flex-wrap: wrap;
  margin-top: 8px;
  border-bottom: 1px solid var(--nbt-rule);
}
.nbt .nbt-tabs button {
  margin-bottom: -1px;
  padding: 6px 12px;
  border: 0;
  border-bottom: 2px solid transparent;
  border-radius: 0;
  background: none;
  color: var(--nbt-muted);
}
.nbt .nbt-tabs button[aria-selected="true"] {
  border-color: var(--nbt-accent);
  color: var(--nbt-text);
}
.nbt-page {
  padding-top: 12px;
}
.nbt-stepper {
  display: flex;
  flex: 1;
  align-items: center;
  gap: 10px;
  min-width: 220px;
  max-width: 460px;
  margin-bottom: 10px;
  color: var(--nbt-muted);
}
.nbt-row > .nbt-stepper {
  margin: 0;
}
.nbt-steps {
  flex-wrap: wrap;
  max-width: 640px;
}
.nbt-stepper input {
  flex: 1 1 120px;
  min-width: 0;
}
.nbt-stepper output .nbt-hint {
  font-weight: 400;
}
.nbt-stepper output {
  flex: 0 0 min(300px, 100%);
  overflow-wrap: anywhere;
  color: var(--nbt-text);
  font-weight: 600;
}
.nbt-notes {
  margin: 0 0 12px;
  padding-left: 18px;
  overflow-wrap: anywhere;
}
.nbt-logs,
.nbt-code {
  max-height: 340px;
  margin: 0;
  padding: 8px 10px;
  overflow: auto;
  border-radius: 5px;
  background: var(--nbt-wash);
  color: inherit;
  white-space: pre-wrap;
}

/* Charts */
.nbt-charts {
  display: grid;
  grid-template-columns: repeat(auto-fill, minmax(240px, 1fr));
  gap: 10px 16px;
}
.nbt-charts h4 {
  grid-column: 1 / -1;
  margin: 0;
  color: var(--nbt-muted);
  text-transform: uppercase;
}
.nbt-chart {
  position: relative;
  margin: 0;
}
.nbt-tables > .nbt-chart {
  flex: 1 1 240px;
  max-width: 340px;
}
.nbt-chart figcaption {
  display: flex;
  flex-wrap: wrap;
  gap: 0 12px;
}
.nbt-chart figcaption span {
  color: var(--nbt-muted);
  font-size: 12px;
}
.nbt-chart svg {
  display: block;
  width: 100%;
}
.nbt-chart text {
  fill: var(--nbt-muted);
  font-size: 11px;
}
.nbt-grid {
  stroke: var(--nbt-rule);
  stroke-width: 0.6;
}
.nbt-cursor {
  stroke: var(--nbt-faint);
  stroke-dasharray: 3 3;
}
.nbt-line {
  fill: none;
  stroke-linejoin: round;
}
.nbt-best {
  fill: var(--nbt-paper);
  stroke-width: 2;
}

/* Tables */
.nbt-tables {
  display: flex;
  flex-wrap: wrap;
  align-items: flex-start;
  gap: 14px 28px;
}
.nbt-tables:not(:empty) + .nbt-charts {
  margin-top: 14px;
}
.nbt-table {
  max-width: 100%;
}
.nbt-wide {
  flex: 1 1 480px;
  min-width: 0;
}
.nbt-wide table {
  width: 100%;
}
.nbt-scroll {
  max-height: 380px;
  overflow: auto;
}
.nbt table {
  border-collapse: collapse;
  font-size: 12.5px;
}
.nbt th,
.nbt td {
  padding: 3px 8px;
  border-bottom: 1px solid var(--nbt-rule);
  text-align: left;
  vertical-align: top;
}
.nbt td {
  white-space: pre-wrap;
  overflow-wrap: break-word;
  max-width: 1000px;
}
.nbt th {
  color: var(--nbt-muted);
  font-weight: 600;
}
.nbt thead th {
  position: sticky;
  top: 0;
  z-index: 1;
  background: var(--nbt-paper);
}
.nbt td img {
  display: block;
  max-height: 120px;
  border-radius: 4px;
}
.nbt .nbt-number {
  text-align: right;
  white-space: nowrap;
}
.nbt-bar {
  position: relative;
  min-width: 100px;
}
.nbt-bar i {
  position: absolute;
  inset: 3px auto 3px 0;
  border-radius: 2px;
  background: color-mix(in srgb, var(--nbt-accent) 30%, transparent);
}
.nbt-bar span {
  position: relative;
}
.nbt .nbt-style-matrix :is(td, th) {
  padding: 1px;
  border: 0;
  text-align: center;
  vertical-align: middle;
}
.nbt .nbt-style-matrix th {
  max-width: 150px;
  padding: 2px 6px;
  overflow: hidden;
  font-size: 11.5px;
  text-overflow: ellipsis;
  white-space: nowrap;
}
.nbt .nbt-style-matrix tbody th {
  text-align: right;
}
.nbt .nbt-style-matrix th.nbt-hint {
  vertical-align: bottom;
  font-weight: 400;
}
.nbt .nbt-turned thead th {
  vertical-align: bottom;
}
.nbt-turned thead span {
  display: inline-block;
  max-height: 130px;
  overflow: hidden;
  text-overflow: ellipsis;
  rotate: 180deg;
  writing-mode: vertical-rl;
}
.nbt .nbt-style-matrix.nbt-turned button {
  min-width: 30px;
  padding: 4px 2px;
}
.nbt-scroll.nbt-tall {
  max-height: 640px;
}
.nbt .nbt-style-matrix button {
  width: 100%;
  min-width: 44px;
  padding: 9px 4px;
  border-color: var(--nbt-wash);
  border-radius: 3px;
}
.nbt-bars {
  display: grid;
  grid-template-columns: auto minmax(70px, 1fr) 48px;
  align-items: center;
  gap: 1px 8px;
}
.nbt-result .nbt-bars {
  flex: 0 1 340px;
}
.nbt-name {
  max-width: 150px;
  overflow: hidden;
  font-family: var(--nbt-mono);
  font-size: 12px;
  text-overflow: ellipsis;
  white-space: pre;
}
.nbt-track {
  position: relative;
}
.nbt-track b {
  position: absolute;
  inset-block: -3px;
  border-left: 2px solid var(--nbt-text);
}
.nbt-name.nbt-taken {
  font-weight: 700;
}
.nbt-track i {
  display: block;
  height: 9px;
  border-radius: 2px;
  background: var(--nbt-accent);
}

/* Results and review */
.nbt-whole {
  flex: 1 1 100%;
  min-width: 0;
}
.nbt-coverage .nbt-chart {
  flex: 0 1 360px;
}
.nbt-confusion {
  position: relative;
  flex: 0 1 360px;
  margin: 0;
}
.nbt-confusion + .nbt-scroll td:not(.nbt-number) {
  overflow-wrap: anywhere;
}
.nbt-confusion svg {
  display: block;
  width: 100%;
  border: 1px solid var(--nbt-rule);
  shape-rendering: crispEdges;
}
.nbt-confusion svg > rect {
  cursor: pointer;
}
.nbt-review {
  padding: 4px 10px 10px;
  border-radius: 6px;
}
.nbt-review > .nbt-row {
  margin-top: 10px;
}
.nbt .nbt-review .nbt-output {
  min-height: 48px;
  max-height: 260px;
  padding: 10px 12px;
  overflow: auto;
  border-radius: 6px;
  background: var(--nbt-wash);
}
.nbt-labelling .nbt-chart {
  max-width: 420px;
}
.nbt-labels {
  display: flex;
  flex-wrap: wrap;
  gap: 2px 24px;
  font-size: 14px;
  overflow-wrap: anywhere;
}
.nbt-decided {
  padding: 0 9px;
  border-radius: 10px;
  background: color-mix(in srgb, #2ca58d 24%, transparent);
}
.nbt kbd {
  margin-right: 6px;
  padding: 0 5px;
  border: 0;
  border-radius: 3px;
  background: var(--nbt-rule);
  color: inherit;
  font: 600 11px var(--nbt-mono);
}

/* Attention */
.nbt-attention {
  position: relative;
}
.nbt-attention > * + * {
  margin-top: 10px;
}
.nbt-tokens {
  display: flex;
  flex-wrap: wrap;
  gap: 4px;
  margin-bottom: 10px;
}
.nbt-tokens:empty {
  display: none;
}
.nbt-token {
  padding: 3px 6px;
  border: 1px solid var(--nbt-rule);
  border-radius: 4px;
  font-size: 14px;
  cursor: default;
}
.nbt-pointed {
  outline: 2px solid #e8833a;
}
.nbt-heatmap {
  max-width: 100%;
  overflow-x: auto;
  grid-template-columns: auto auto auto;
}
.nbt-names {
  display: grid;
  grid-auto-rows: minmax(0, 1fr);
  align-items: center;
  color: var(--nbt-muted);
  font-size: 10px;
  line-height: 1.1;
  text-align: right;
}
.nbt-names > span {
  max-inline-size: 70px;
  overflow: hidden;
  text-overflow: ellipsis;
  white-space: pre;
}
.nbt-heat {
  min-width: 230px;
  min-height: 230px;
  border: 1px solid var(--nbt-rule);
  image-rendering: pixelated;
}
.nbt-overview {
  display: grid;
  margin-top: 12px;
  justify-content: start;
  align-items: center;
  gap: 3px;
}
.nbt-overview > span {
  margin-right: 6px;
  white-space: nowrap;
}
.nbt .nbt-overview button {
  padding: 0;
  border-radius: 2px;
}
.nbt .nbt-overview button[aria-pressed="true"] {
  outline: 2px solid #e8833a;
}
.nbt-overview canvas {
  display: block;
  width: 100%;
  aspect-ratio: 1;
  image-rendering: pixelated;
}
.nbt-scene {
  position: relative;
  width: 300px;
}
.nbt-scene img {
  display: block;
  width: 100%;
}
.nbt-veil {
  position: absolute;
  inset: 0;
  width: 100%;
  height: 100%;
}

/* Embeddings */
.nbt-plot {
  position: relative;
  margin: 8px 0 6px;
}
.nbt-map {
  display: block;
  width: 100%;
  height: 380px;
  border-radius: 5px;
  background: var(--nbt-wash);
  cursor: crosshair;
  touch-action: none;
}
.nbt-lasso {
  position: absolute;
  border: 1px dashed var(--nbt-accent);
  pointer-events: none;
}
.nbt-legend {
  display: flex;
  flex-wrap: wrap;
  align-items: center;
  gap: 2px 8px;
  max-height: 130px;
  overflow-y: auto;
}
.nbt-ramp {
  display: inline-block;
  width: 120px;
  height: 9px;
  margin: 0 6px;
  background: linear-gradient(
    90deg,
    hsl(215 68% 52%),
    hsl(167 68% 52%),
    hsl(120 68% 52%),
    hsl(72 68% 52%),
    hsl(25 68% 52%)
  );
}

/* Playground */
.nbt-generation {
  position: relative;
}
.nbt-controls {
  display: grid;
  flex: 0 0 220px;
  gap: 5px;
}
.nbt-segments {
  display: flex;
  gap: 3px;
  margin-bottom: 3px;
}
.nbt .nbt-segments button {
  flex: 1;
  padding: 3px 4px;
}
.nbt .nbt-segments button[aria-pressed="true"] {
  border-color: var(--nbt-accent);
  background: color-mix(in srgb, var(--nbt-accent) 22%, transparent);
}
.nbt-slider {
  display: grid;
  grid-template-columns: 1fr auto;
  color: var(--nbt-muted);
  font-size: 12px;
}
.nbt-slider output {
  color: var(--nbt-text);
  font-weight: 600;
}
.nbt-slider input {
  grid-column: 1 / -1;
  width: 100%;
  margin: 0;
}
.nbt .nbt-code {
  margin-top: 8px;
}
.nbt .nbt-output {
  margin-top: 10px;
  font-size: 14px;
  line-height: 1.7;
  white-space: pre-wrap;
  overflow-wrap: anywhere;
}
.nbt-draft {
  color: var(--nbt-muted);
}
.nbt-generated {
  border-radius: 2px;
  cursor: pointer;
}
.nbt-generated:hover {
  outline: 1px solid var(--nbt-faint);
}
.nbt-distribution {
  margin-top: 14px;
}
.nbt .nbt-distribution p {
  margin: -4px 0 6px;
}
.nbt-track .nbt-before {
  height: 4px;
  margin-bottom: 1px;
  background: var(--nbt-faint);
}
.nbt-track .nbt-after {
  height: 7px;
}
.nbt-cut {
  color: var(--nbt-muted);
  text-decoration: line-through;
}
.nbt-pins {
  display: grid;
  grid-template-columns: repeat(auto-fill, minmax(min(260px, 100%), 1fr));
  gap: 10px;
}
.nbt-pin {
  min-width: 0;
  margin-top: 12px;
  padding: 8px 10px;
  border-radius: 6px;
  background: var(--nbt-wash);
}
.nbt .nbt-pin code {
  color: var(--nbt-muted);
  font-size: 11px;
}
.nbt .nbt-headline {
  margin: 8px 0 6px;
  font-size: 16px;
  font-weight: 600;
  overflow-wrap: anywhere;
}
.nbt-fields {
  display: grid;
  grid-template-columns: repeat(auto-fill, minmax(170px, 1fr));
  gap: 4px 10px;
}
.nbt-joined {
  display: flex;
  gap: 2px;
}
.nbt-fields input {
  flex: 1;
  min-width: 0;
}
.nbt select.nbt-common {
  width: 22px;
  padding: 0;
}

/* Chat */
.nbt-log {
  display: flex;
  flex-direction: column;
  gap: 8px;
  /* Fixed, so that nothing moves under the pointer after a verdict. */
  height: 320px;
  margin-bottom: 10px;
  padding: 8px;
  overflow-y: auto;
  border: 1px solid var(--nbt-rule);
  border-radius: 5px;
  resize: vertical;
}
.nbt-replies {
  display: flex;
  gap: 8px;
}
.nbt-bubble {
  max-width: 85%;
  min-height: 34px;
  padding: 7px 11px;
  border-radius: 10px;
  background: var(--nbt-wash);
  font-size: 14px;
  white-space: pre-wrap;
  overflow-wrap: anywhere;
}
.nbt-bubble:not(:only-child, .nbt-mine) {
  flex: 1;
}
.nbt-bubble[data-model]:not([data-model=""])::before {
  content: attr(data-model);
  display: block;
  font-size: 11px;
  font-weight: 600;
  opacity: 0.65;
}
.nbt-verdicts {
  justify-content: center;
}
.nbt-verdicts:empty {
  display: none;
}
.nbt-bubble button {
  display: block;
  margin-top: 6px;
}
.nbt-mine {
  flex: none;
  align-self: flex-end;
  background: color-mix(in srgb, var(--nbt-accent) 20%, transparent);
}

/* Pictures */
.nbt-gallery {
  flex: 1 1 100%;
}
.nbt-cards {
  display: grid;
  grid-template-columns: repeat(auto-fill, minmax(200px, 1fr));
  gap: 14px;
}
.nbt-cards figure {
  margin: 0;
  overflow-wrap: anywhere;
}
.nbt-cards img {
  display: block;
  width: 100%;
  height: 150px;
  border-radius: 5px;
  background: var(--nbt-wash);
  object-fit: contain;
}
.nbt .nbt-cards p {
  margin-top: 3px;
  white-space: pre-line;
}
.nbt-examples {
  display: flex;
  flex-wrap: wrap;
  gap: 4px;
  margin-bottom: 8px;
}
.nbt .nbt-examples button {
  padding: 0;
}
.nbt-examples img {
  display: block;
  width: 60px;
  height: 60px;
  border-radius: 4px;
  object-fit: cover;
}
.nbt-photo {
  max-width: 300px;
}

/* Size against quality */
.nbt-tradeoff {
  flex: 1 1 100%;
}
.nbt-tradeoff .nbt-chart {
  flex: 0 1 360px;
}
.nbt-chart text.nbt-badge {
  fill: #fff;
  font-size: 10px;
  font-weight: 700;
}

/* Several runs */
.nbt-runs {
  display: grid;
  grid-template-columns: minmax(0, auto) minmax(60px, 260px) 1fr;
  overflow-wrap: anywhere;
  align-items: center;
  gap: 2px 14px;
  max-height: 260px;
  overflow-y: auto;
}
.nbt-runs .nbt-track {
  background: var(--nbt-wash);
}
`,""]),e.d(n,{},{A:i})},24(t,n,e){var r=e(25),a=e.n(r),o=e(26),i=e.n(o),p=e(27),b=i()(a());b.i(p.A),b.push([t.id,`.nbtrain-scroll {
  overflow-y: auto;
  background: var(--jp-layout-color1);
}
.nbtrain-scroll > .nbt {
  max-width: none;
  border: 0;
}
#nbtrain-sidebar {
  min-width: 260px;
}
#nbtrain-sidebar > .nbt {
  padding: 0;
  font-size: 12px;
}
#nbtrain-sidebar h4,
#nbtrain-sidebar > .nbt > p {
  margin: 0;
  padding: 8px 10px;
}
.nbt-entry {
  padding: 8px 10px;
  border-top: 1px solid var(--nbt-rule);
  content-visibility: auto;
  contain-intrinsic-size: auto 96px;
}
.nbt-entry .nbt-row {
  gap: 2px 6px;
}
.nbt .nbt-entry .nbt-open {
  min-width: 0;
  padding: 0;
  border: 0;
  font-size: 13px;
  font-weight: 600;
  text-align: left;
  overflow-wrap: anywhere;
}
.nbt .nbt-entry .nbt-open:hover {
  color: var(--nbt-accent);
}
.nbt-entry .nbt-progress {
  height: 3px;
  margin: 6px 0 4px;
}
.nbt-entry .nbt-facts {
  flex: 1;
  gap: 0 8px;
}
.nbt-entry svg {
  flex: none;
  stroke: var(--nbt-state);
}
.nbt .nbt-entry .nbt-buttons {
  margin-top: 4px;
}
.nbt .nbt-buttons button {
  padding: 1px 7px;
}
.nbtrain-status {
  max-width: 380px;
  overflow: hidden;
  text-overflow: ellipsis;
  white-space: nowrap;
  padding: 0 6px;
  border: 0;
  background: none;
  color: var(--jp-ui-font-color1);
  font: var(--jp-ui-font-size1) / 24px var(--jp-ui-font-family);
  cursor: pointer;
}

/* A widget whose kernel has gone leaves an error, or waits for ever. The summary after it takes its place. */
.jp-OutputArea-child:has(+ .jp-OutputArea-child .nbtrain-summary-output):not(:has(.nbt, .nbtrain-picture-output)):has(
    > .jp-OutputArea-output.lm-Panel,
    [data-mime-type*="widget-view"],
    [data-mime-type="text/plain"] pre:empty
  ),
/* A summary that has come alive needs no picture. */
.jp-OutputArea-child:has(.nbtrain-summary-output .nbt) + .jp-OutputArea-child:has(.nbtrain-picture-output) {
  display: none;
}
`,""]),e.d(n,{},{A:b})},26(t){t.exports=function(t){var n=[];return n.toString=function(){return this.map(function(n){var e="",r=void 0!==n[5];return n[4]&&(e+="@supports (".concat(n[4],") {")),n[2]&&(e+="@media ".concat(n[2]," {")),r&&(e+="@layer".concat(n[5].length>0?" ".concat(n[5]):""," {")),e+=t(n),r&&(e+="}"),n[2]&&(e+="}"),n[4]&&(e+="}"),e}).join("")},n.i=function(t,e,r,a,o){"string"==typeof t&&(t=[[null,t,void 0]]);var i={};if(r)for(var p=0;p<this.length;p++){var b=this[p][0];null!=b&&(i[b]=!0)}for(var s=0;s<t.length;s++){var d=[].concat(t[s]);r&&i[d[0]]||(void 0!==o&&(void 0===d[5]||(d[1]="@layer".concat(d[5].length>0?" ".concat(d[5]):""," {").concat(d[1],"}")),d[5]=o),e&&(d[2]&&(d[1]="@media ".concat(d[2]," {").concat(d[1],"}")),d[2]=e),a&&(d[4]?(d[1]="@supports (".concat(d[4],") {").concat(d[1],"}"),d[4]=a):d[4]="".concat(a)),n.push(d))}},n}},25(t){t.exports=function(t){return t[1]}},17(t,n,e){e.r(n);var r=e(18),a=e.n(r),o=e(19),i=e.n(o),p=e(20),b=e.n(p),s=e(21),d=e.n(s),l=e(22),x=e.n(l),c=e(23),u=e.n(c),g=e(24),h={};h.styleTagTransform=u(),h.setAttributes=d(),h.insert=b().bind(null,"head"),h.domAPI=i(),h.insertStyleElement=x(),a()(g.A,h);let m=g.A&&g.A.locals?g.A.locals:void 0;e.d(n,{},{default:m})},18(t){var n=[];function e(t){for(var e=-1,r=0;r<n.length;r++)if(n[r].identifier===t){e=r;break}return e}function r(t,r){for(var a={},o=[],i=0;i<t.length;i++){var p=t[i],b=r.base?p[0]+r.base:p[0],s=a[b]||0,d="".concat(b," ").concat(s);a[b]=s+1;var l=e(d),x={css:p[1],media:p[2],sourceMap:p[3],supports:p[4],layer:p[5]};if(-1!==l)n[l].references++,n[l].updater(x);else{var c=function(t,n){var e=n.domAPI(n);return e.update(t),function(n){n?(n.css!==t.css||n.media!==t.media||n.sourceMap!==t.sourceMap||n.supports!==t.supports||n.layer!==t.layer)&&e.update(t=n):e.remove()}}(x,r);r.byIndex=i,n.splice(i,0,{identifier:d,updater:c,references:1})}o.push(d)}return o}t.exports=function(t,a){var o=r(t=t||[],a=a||{});return function(t){t=t||[];for(var i=0;i<o.length;i++){var p=e(o[i]);n[p].references--}for(var b=r(t,a),s=0;s<o.length;s++){var d=e(o[s]);0===n[d].references&&(n[d].updater(),n.splice(d,1))}o=b}}},20(t){var n={};t.exports=function(t,e){var r=function(t){if(void 0===n[t]){var e=document.querySelector(t);if(window.HTMLIFrameElement&&e instanceof window.HTMLIFrameElement)try{e=e.contentDocument.head}catch(t){e=null}n[t]=e}return n[t]}(t);if(!r)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");r.appendChild(e)}},22(t){t.exports=function(t){var n=document.createElement("style");return t.setAttributes(n,t.attributes),t.insert(n,t.options),n}},21(t,n,e){t.exports=function(t){var n=e.nc;n&&t.setAttribute("nonce",n)}},19(t){t.exports=function(t){if("u"<typeof document)return{update:function(){},remove:function(){}};var n=t.insertStyleElement(t);return{update:function(e){var r,a,o;r="",e.supports&&(r+="@supports (".concat(e.supports,") {")),e.media&&(r+="@media ".concat(e.media," {")),(a=void 0!==e.layer)&&(r+="@layer".concat(e.layer.length>0?" ".concat(e.layer):""," {")),r+=e.css,a&&(r+="}"),e.media&&(r+="}"),e.supports&&(r+="}"),(o=e.sourceMap)&&"u">typeof btoa&&(r+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(o))))," */")),t.styleTagTransform(r,n,t.options)},remove:function(){var t;null===(t=n).parentNode||t.parentNode.removeChild(t)}}}},23(t){t.exports=function(t,n){if(n.styleSheet)n.styleSheet.cssText=t;else{for(;n.firstChild;)n.removeChild(n.firstChild);n.appendChild(document.createTextNode(t))}}}}]);