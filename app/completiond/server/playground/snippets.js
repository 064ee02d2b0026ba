// A request as code. The key is named by its variable and never written out.

const url = (path) => new URL(path, location.href).href;

export function asCurl(request, keyed) {
  const body = JSON.stringify(request).replaceAll("'", "\\u0027");
  const key = keyed ? ' \\\n  -H "Authorization: Bearer $COMPLETIOND_API_KEY"' : "";
  return `curl '${url("v1/completions")}'${key} \\\n  -d '${body}'\n`;
}

const NOT_IN_THE_SDK = ["top_k", "min_p", "repetition_penalty"];

export function asPython(request, keyed, model) {
  const literal = (value) => (value === true ? "True" : JSON.stringify(value));
  const entries = Object.entries({ model, ...request });
  const extra = entries.filter(([name]) => NOT_IN_THE_SDK.includes(name));
  const own = entries.filter((entry) => !extra.includes(entry));
  if (extra.length) own.push(["extra_body", Object.fromEntries(extra)]);
  const key = keyed ? 'os.environ["COMPLETIOND_API_KEY"]' : '"none"';
  return [
    ...(keyed ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(url("v1"))}, api_key=${key})`,
    "reply = client.completions.create(",
    ...own.map(([name, value]) => `    ${name}=${literal(value)},`),
    ")",
    "for choice in reply.choices:",
    `    print(choice.${request.echo ? "logprobs.token_logprobs" : "text"})`,
    "",
  ].join("\n");
}
