// Bundles the page, with the licence of every library that ends up in it.

import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const outdir = process.argv[2] ?? "../src/runrig/_internal/master/page/bundle";

const { metafile } = await build({
  entryPoints: [
    { in: "src/main.tsx", out: "app" },
    { in: "src/styles/all.css", out: "app" },
  ],
  outdir,
  bundle: true,
  minify: true,
  metafile: true,
  target: "es2022",
  banner: { js: "// The bundled libraries' licences are in licences.txt, beside this file." },
});

const libraries = Object.keys(metafile.inputs).map(
  (path) => path.match(/^node_modules\/[^/]+/)?.[0],
);
const licences = [...new Set(libraries.filter(Boolean))].sort().map((folder) => {
  const { name, version } = JSON.parse(readFileSync(`${folder}/package.json`, "utf8"));
  return `${name} ${version}\n\n${readFileSync(`${folder}/LICENSE`, "utf8").trim()}\n`;
});
writeFileSync(`${outdir}/licences.txt`, licences.join("\n\n"));
cpSync("static", outdir, { recursive: true });
