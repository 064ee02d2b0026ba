// A request as code. The key is named by its variable and never written out.

import { button, byId } from "./dom.js";
import { say } from "./messages.js";
import { key } from "./settings.js";

const IN_THE_SDK = new Set(
  "model prompt n max_tokens temperature top_p seed stop logprobs presence_penalty frequency_penalty".split(" "),
);

const url = (path) => new URL(path, location.href).href;

function asCurl(route, request) {
  const body = JSON.stringify(request).replaceAll("'", "\\u0027");
  const header = key() ? ' \\\n  -H "Authorization: Bearer $COMPLETIOND_API_KEY"' : "";
  return `curl '${url(route)}'${header} \\\n  -d '${body}'\n`;
}

function literal(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  return JSON.stringify(value);
}

const dictionary = (name, entries) => [
  `    ${name}={`,
  ...entries.map(([field, value]) => `        ${literal(field)}: ${literal(value)},`),
  "    },",
];

function pythonCall(route, request) {
  const entries = Object.entries(request);
  if (route !== "v1/completions") {
    const path = `    ${literal(route.replace("v1", ""))},`;
    const body = dictionary("body", entries);
    return ["reply = client.post(", path, ...body, "    cast_to=object,", ")", 'print(reply["data"])'];
  }
  const own = entries.filter(([name]) => IN_THE_SDK.has(name));
  return [
    "reply = client.completions.create(",
    ...own.map(([name, value]) => `    ${name}=${literal(value)},`),
    ...dictionary("extra_body", entries.filter((entry) => !own.includes(entry))),
    ")",
    "print(reply.choices[0].text)",
  ];
}

function asPython(route, request) {
  const secret = key() ? 'os.environ["COMPLETIOND_API_KEY"]' : '"none"';
  return [
    ...(key() ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(url("v1"))}, api_key=${secret})`,
    ...pythonCall(route, request),
    "",
  ].join("\n");
}

async function copy(code) {
  try {
    await navigator.clipboard.writeText(code);
    say("Copied");
  } catch {
    // The clipboard is closed to pages on plain HTTP, except from loopback.
    byId("code").showModal();
    Object.assign(byId("code").querySelector("textarea"), { value: code }).select();
  }
}

export function copyButtons(route, request) {
  return Object.entries({ curl: asCurl, Python: asPython }).map(([name, write]) => {
    const label = `Copy as ${name}`;
    return button(name, () => copy(write(route, request())), { ariaLabel: label, title: label });
  });
}

byId("code").querySelector("button").onclick = () => byId("code").close();
