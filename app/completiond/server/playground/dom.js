// Strings become text nodes here, so no text from a user or a model is ever read as markup.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const byId = (id) => document.getElementById(id);

export const button = (text, onclick, properties = {}) =>
  element("button", { type: "button", className: "quiet", onclick, ...properties }, text);

// Writing the same text again would clear a selection, and make a screen reader repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Nodes that are in place already are not moved, so they keep the focus.
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// Lets the arrow keys move among a container's buttons, of which only one is a tab stop.
export function arrowKeys(container, [back, forward], arrive = () => {}) {
  container.addEventListener("keydown", (event) => {
    const buttons = [...container.querySelectorAll("button")];
    const at = buttons.indexOf(event.target);
    const places = { [back]: at - 1, [forward]: at + 1, Home: 0, End: buttons.length - 1 };
    const target = buttons[places[event.key]];
    if (!target || event.altKey) return;
    event.preventDefault();
    for (const each of buttons) each.tabIndex = each === target ? 0 : -1;
    target.focus();
    arrive(target);
  });
}

export function download(name, value) {
  const href = URL.createObjectURL(new Blob([JSON.stringify(value)], { type: "application/json" }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const counted = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Modules change the state and then call `refresh`, which has main.js draw the page from it.
export const refresh = () => dispatchEvent(new Event("refresh"));

let frame = 0;

export function refreshSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(refresh);
}
