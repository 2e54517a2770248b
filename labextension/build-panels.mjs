// Each widget is one ES module, which anywidget sends to the browser with every panel.
import { readFileSync } from "node:fs";
import { build } from "esbuild";

const notice = readFileSync("node_modules/d3-scale/LICENSE", "utf8").trim();

await build({
  entryPoints: ["panels/panel.ts", "panels/comparison.ts", "panels/playground.ts", "panels/labelling.ts"],
  outdir: "../nbtrain/widgets/static",
  banner: { js: `/* Built from labextension/panels by make extension. It includes parts of d3:\n\n${notice}\n*/` },
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2023",
});
