// The document as a file. Importing adds to what is here, and takes all of a file or none.

import { joined, listIn, ownList, shareList } from "./continuations.js";
import { byId, counted, download, refresh } from "./dom.js";
import { FORMAT, VERSION, inspect, newer } from "./format.js";
import { clear, report, say } from "./messages.js";
import { Refusal, restore, saveSettings, snapshot } from "./settings.js";
import { current, inOrder, merge } from "./versions.js";

const MOST_MIB = 256;

async function parse(file) {
  const refuse = (fault) => new Refusal(`${file.name} ${fault}. Nothing was imported.`);
  if (file.size > MOST_MIB * 2 ** 20) throw refuse(`is larger than ${MOST_MIB} MiB`);
  const document = await new Response(file).json().catch(() => {
    throw refuse("is not JSON, or is cut short");
  });
  if (document?.format !== FORMAT) throw refuse("is not a playground document");
  if (document.version > VERSION) throw refuse(newer(document.version));
  if (document.version !== VERSION) throw refuse('is damaged at "version"');
  const { sound, damaged } = inspect(document);
  if (damaged.length) throw refuse(`is damaged at ${damaged[0]}`);
  return sound;
}

byId("export").onclick = () => {
  const head = { format: FORMAT, version: VERSION, current: current.id };
  download("playground.json", { ...head, ...snapshot(), versions: inOrder() });
};

byId("import").onclick = () => byId("file").click();

byId("file").onchange = async ({ target }) => {
  const [file] = target.files;
  if (!file) return;
  clear();
  try {
    const document = await parse(file);
    restore(document, joined(listIn(document), ownList()));
    shareList();
    saveSettings();
    const added = merge(document);
    refresh();
    say(`Imported ${counted(added, "new version")}`);
  } catch (error) {
    report(error);
  }
  target.value = "";
};
