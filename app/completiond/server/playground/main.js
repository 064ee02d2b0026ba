// Opens the stored document, draws the page from it, and connects the main buttons.

import * as alternatives from "./alternatives.js";
import { meetOtherTabs } from "./continuations.js";
import { byId, counted, refresh, setText } from "./dom.js";
import * as editor from "./editor.js";
import "./files.js";
import { drawWarnings, report, say, warn, withdraw } from "./messages.js";
import * as model from "./model.js";
import { notesOn } from "./notes.js";
import { isBusy, runs, stopAll } from "./runs.js";
import * as samples from "./samples.js";
import * as scoring from "./scoring.js";
import * as settings from "./settings.js";
import { leave, load } from "./storage.js";
import { resume } from "./tab.js";
import * as tree from "./tree.js";
import * as undo from "./undo.js";
import * as versions from "./versions.js";
import * as writing from "./writing.js";

const EXAMPLE = "The lighthouse keeper opened the door and saw";
const POINT = "Put the caret on a tinted token to see its alternatives, and pick one to go on from.";
const MODES = {
  write: {
    verb: "Continue",
    act: writing.continueText,
    marks: () => versions.marksIn(versions.current),
    notes: () => notesOn(versions.current),
  },
  score: { verb: "Score", act: scoring.score, marks: scoring.scoreMarks, notes: scoring.scoreNotes },
  compare: { verb: "Compare", act: scoring.compare, marks: () => [], notes: scoring.compareNotes },
};

function isWaiting() {
  if (settings.mode() !== "write") return isBusy(settings.mode());
  return isBusy(versions.current) || writing.growing.has(versions.current);
}

let wasRunning = false;
let drawn = null;

function draw() {
  const { verb, marks, notes } = MODES[settings.mode()];
  document.body.dataset.mode = settings.mode();
  setText(byId("run"), verb);
  // A button that is really disabled would drop the focus.
  byId("run").ariaDisabled = isWaiting();
  byId("retry").ariaDisabled = isBusy(versions.current) || !versions.current.tokens;
  byId("stop").ariaDisabled = !runs.size;
  const running = runs.size > 0;
  if (running !== wasRunning || (running && !byId("status").textContent)) say(running ? "Running…" : "");
  wasRunning = running;
  if (drawn !== versions.current) withdraw("text");
  drawn = versions.current;
  drawWarnings(notes());
  undo.draw();
  settings.draw();
  writing.draw();
  model.draw();
  samples.draw();
  scoring.draw();
  tree.draw();
  alternatives.draw(editor.draw(marks()), POINT);
}

function press(id, action) {
  byId(id).onclick = (event) => {
    event.preventDefault();
    if (byId(id).ariaDisabled !== "true") action();
  };
}

// The second click of a double click would start a second run, or land on a new alternative.
function ignoreRepeat(event) {
  if (event.detail < 2 || !event.target.closest("button:not(#undo, #redo)")) return;
  event.preventDefault();
  event.stopPropagation();
}

document.addEventListener("click", ignoreRepeat, { capture: true });
press("run", () => MODES[settings.mode()].act());
press("retry", writing.retry);
press("stop", stopAll);
press("undo", undo.undo);
press("redo", undo.redo);
press("new", () => {
  versions.startText("");
  warn(null);
  refresh();
  editor.focus();
});
press("delete", () => {
  const doomed = versions.subtree(versions.current);
  const others = doomed.length > 1 ? ` and the ${counted(doomed.length - 1, "version")} made from it` : "";
  if (!confirm(`Delete this version${others}? This cannot be undone.`)) return;
  versions.remove(doomed);
  undo.forget(doomed);
  refresh();
});

document.addEventListener("keydown", (event) => {
  if (event.isComposing || byId("code").open) return;
  if (event.key === "Escape") stopAll();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    byId(event.shiftKey && settings.mode() === "write" ? "retry" : "run").click();
  }
});

async function connect(wasLoading) {
  try {
    await model.lookUp();
  } catch (error) {
    if (!wasLoading || error.code !== "loading") report(error);
    if (error.code === "loading") setTimeout(connect, 2000, true);
  }
}

const everything = () => [
  ["current", versions.current.id],
  ...Object.entries(settings.snapshot()),
  ...versions.versions,
];
const stored = await load(everything);
const own = resume(stored);
settings.restore(own);
meetOtherTabs(stored);
versions.restore(own, EXAMPLE);
versions.followOtherTabs(warn);
addEventListener("refresh", draw);
document.addEventListener("input", ({ target }) => {
  if (target.id === "file") return;
  withdraw("text", target.form ? "settings" : "text");
  if (target.id !== "text") refresh();
});
addEventListener("pagehide", () => {
  versions.store(...writing.growing);
  leave();
});
settings.fields.key.onchange = () => connect();
// Adapters come and go while the server runs, and so may the server.
addEventListener("focus", () => model.lookUp().catch(() => {}));
refresh();
document.body.inert = false;
editor.reveal(versions.current.text.length);
connect();
