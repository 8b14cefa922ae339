// Run from the repository's root: npm --prefix utils/javascript run check
import js from "@eslint/js";
import globals from "globals";

const page = ["examples/browser/*.js", "snippets/*.js", "benchmarks/*.js"];

export default [
  { ignores: ["**/node_modules/", "**/target/"] },
  js.configs.recommended,
  { rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error" } },
  { files: ["**/*.mjs"], languageOptions: { globals: globals.node } },
  {
    files: page,
    languageOptions: { globals: { ...globals.browser, ...globals.audioWorklet } },
    rules: {
      // A file's name must stay text.
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({ property })),
      ],
    },
  },
];
