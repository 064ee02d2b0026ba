// Starts Swagger UI. Its online validator is off, since the page must not call another host.

const domNode = document.body.appendChild(document.createElement("div"));
SwaggerUIBundle({ domNode, url: "openapi.json", deepLinking: true, validatorUrl: null });
