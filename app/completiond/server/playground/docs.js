// Starts Swagger UI. Its online validator is off, since the page must not call another host.

const domNode = document.body.appendChild(document.createElement("div"));
const spec = await (await fetch("openapi.json")).json();
// Without a server, "Try it out" would leave out a proxy's path prefix.
spec.servers = [{ url: new URL(".", location.href).href }];
SwaggerUIBundle({ domNode, spec, deepLinking: true, validatorUrl: null });
