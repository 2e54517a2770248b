import js from "@eslint/js";
import globals from "globals";
import typescript from "typescript-eslint";

const markup = "/^(innerHTML|outerHTML|insertAdjacentHTML)$/";

export default [
  js.configs.recommended,
  ...typescript.configs.strict.map((config) => ({ ...config, files: ["**/*.ts"] })),
  {
    languageOptions: { globals: globals.browser },
    rules: {
      eqeqeq: "error",
      "no-restricted-syntax": [
        "error",
        { selector: `MemberExpression[property.name=${markup}]`, message: "Users' text stays text: use el()." },
      ],
    },
  },
];
