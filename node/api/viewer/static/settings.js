// The dialog that edits the aliases, or one model's settings. Only what was edited is sent, and only
// if the node's settings are still those that were read.

import { ApiError, explain, fetchJson, request } from "./api.js";
import { $, h, render } from "./dom.js";
import { FieldError, conflicts, fieldsOf, patchFor, toText, valueAt } from "./fields.js";

const PATH = "v1/settings";
const CHANGED = 412;
const MAX_ATTEMPTS = 5;

const edits = new Map(); // By the JSON of each one's path.
let subject; // A model's id and its other names, or null for the aliases.
let modelNames = []; // To suggest as an alias's target.
let saved, etag, fields; // From the node.
let addedProfiles = [];
let notice = {}; // Its `text`, whether it `failed`, the `param` at fault, and any `conflicts`.
let saving = false;
let generation = 0; // Rises to make the inputs anew: one that was typed in ignores its attribute.

const savedText = (path) => toText(valueAt(saved, path));
const textAt = (path) => edits.get(JSON.stringify(path))?.text ?? savedText(path);
const namesIn = (path) => Object.keys(valueAt(saved, path) ?? {});

function edit(path, text, field) {
  if (text === savedText(path)) edits.delete(JSON.stringify(path));
  else edits.set(JSON.stringify(path), { path, text, field });
}

export const editAliases = (names) => open(null, names);
export const editModel = (id, aliases) => open({ id, aliases }, []);

async function open(newSubject, names) {
  [subject, modelNames, saved, addedProfiles, notice] = [newSubject, names, null, [], {}];
  edits.clear();
  draw();
  $("editor").showModal();
  try {
    fields = fieldsOf(await fetchJson(`${PATH}/schema`));
    await read(await request(PATH));
  } catch (error) {
    notice = { text: explain(error), failed: true };
  }
  draw();
}

async function read(response) {
  [saved, etag] = [await response.json(), response.headers.get("ETag")];
  generation += 1;
}

/** Send `sent`, again if only other values have changed. Returns the conflicts, if that stopped it. */
async function send(sent) {
  for (let attempt = 1; ; attempt += 1) {
    try {
      await read(await request(PATH, patchFor(saved, sent), { method: "PATCH", headers: { "If-Match": etag } }));
      return [];
    } catch (error) {
      if (!(error instanceof ApiError && error.status === CHANGED && attempt < MAX_ATTEMPTS)) throw error;
    }
    const before = saved;
    await read(await request(PATH));
    const found = conflicts(before, saved, sent);
    if (found.length) return found;
  }
}

async function save() {
  if (saving || !saved) return;
  saving = true;
  try {
    if (!subject) addAlias();
    const sent = [...edits.values()];
    notice = { text: "Saving…" };
    draw();
    const found = sent.length ? await send(sent) : [];
    if (found.length) {
      notice = { text: "Nothing was saved, since someone else has changed this meanwhile. Save again to replace their values.", failed: true, conflicts: found };
    } else {
      for (const [key, each] of edits) if (sent.includes(each)) edits.delete(key);
      notice = { text: sent.length ? "Saved on every live node." : "Nothing has changed." };
    }
  } catch (error) {
    notice = { text: error instanceof FieldError ? error.message : explain(error), failed: true, param: error.param };
  }
  saving = false;
  draw();
  $("editor").querySelector("[aria-invalid=true]")?.focus();
}

function keepTheirs() {
  for (const { path } of notice.conflicts) edits.delete(JSON.stringify(path));
  [notice, generation] = [{}, generation + 1];
  draw();
}

/** The input for the value at `path`. */
function control(path, label, field, attributes) {
  const [text, name] = [textAt(path), path.join(".")];
  const isAtFault = `${notice.param}.`.startsWith(`${name}.`) || notice.conflicts?.some((each) => each.path.join(".") === name);
  const common = {
    key: generation,
    "aria-label": label,
    "aria-invalid": isAtFault ? "true" : null,
    oninput({ target }) {
      edit(path, target.value, field);
      if (!notice.failed) notice = {};
      drawNotice();
    },
  };
  const fallback = field?.fallback ? `default: ${field.fallback}` : field?.types.includes("object") ? '{"name": true}' : "";
  if (!field?.isClosed) return h("input", { ...common, value: text, placeholder: fallback, autocapitalize: "off", spellcheck: "false", ...attributes });
  const choices = new Set(["", ...field.choices.map(toText), text]);
  return h("select", common, [...choices].map((value) =>
    h("option", { key: value, value, selected: value === text ? "" : null }, value || fallback || "default")));
}

function fieldsView(table, list, of) {
  return h("div.fields", { key: "fields" }, list.map((field) =>
    h("label", { key: field.name, class: field.types.includes("object") && "wide" },
      h("code", {}, field.name),
      control([...table, field.name], of ? `${field.name} of ${of}` : field.name, field),
      field.description && h("span.muted", {}, field.description))));
}

function profileView(table, name) {
  const path = [...table, "profiles", name];
  const onclick = () => {
    for (const field of fields.profile) edit([...path, field.name], "", field);
    addedProfiles = addedProfiles.filter((other) => other !== JSON.stringify(path));
    generation += 1;
    draw();
  };
  const isKept = addedProfiles.includes(JSON.stringify(path)) || fields.profile.some((field) => textAt([...path, field.name]));
  return isKept && h("fieldset", { key: name },
    h("legend", {}, `Profile ${name}`, h("button.quiet", { type: "button", "aria-label": `Remove the profile ${name}`, onclick }, "Remove")),
    fieldsView(path, fields.profile, name));
}

/** A model's table, with its profiles. Only the first table can gain a profile. */
function tableView(name, index) {
  const table = ["models", name];
  const pending = [...addedProfiles.map((each) => JSON.parse(each)), ...[...edits.values()].map(({ path }) => path)];
  const added = pending.filter((path) => path[1] === name && path[2] === "profiles").map((path) => path[3]);
  return h("div", { key: `table ${name}` },
    index > 0 && h("h3", {}, `Also set under the name ${name}`),
    fieldsView(table, fields.model, index > 0 && name),
    [...new Set([...namesIn([...table, "profiles"]), ...added])].map((profile) => profileView(table, profile)));
}

function addProfile() {
  const name = $("new-profile").value.trim();
  notice = name && !/[:\s]/.test(name) ? {} : { text: "A profile needs a name, without a colon or a space.", failed: true };
  if (!notice.failed) {
    addedProfiles.push(JSON.stringify(["models", subject.id, "profiles", name]));
    $("new-profile").value = "";
  }
  draw();
}

function modelView() {
  const names = [subject.id, ...subject.aliases].map((name) => name.toLowerCase());
  const others = namesIn(["models"]).filter((name) => name !== subject.id && names.includes(name.toLowerCase()));
  const onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    addProfile();
  };
  return [
    h("p.muted", { key: "about" }, "A blank field has its default. How the model is loaded changes at its next load."),
    tableView(subject.id, 0),
    h("div.row", { key: "new" },
      h("input", { id: "new-profile", "aria-label": "New profile", placeholder: "A new profile's name", autocapitalize: "off", onkeydown }),
      h("button", { type: "button", onclick: addProfile }, "Add profile")),
    others.map((name, index) => tableView(name, index + 1)),
  ];
}

/** Turn the last row into an edit, if anything is typed in it. Throws a FieldError. */
function addAlias() {
  const [name, target] = [$("new-alias").value.trim(), $("new-target").value.trim()];
  if (!name && !target) return;
  if (!name || !target) throw new FieldError(["aliases"], "a new alias needs both a name and a model");
  const taken = aliasNames().find((other) => other.toLowerCase() === name.toLowerCase() && textAt(["aliases", other]));
  if (taken) throw new FieldError(["aliases", taken], "there is an alias of that name already. Change it in its row");
  edit(["aliases", name], target);
  $("new-alias").value = $("new-target").value = "";
  generation += 1;
}

const aliasNames = () => [...new Set([...namesIn(["aliases"]), ...[...edits.values()].map(({ path }) => path[1])])];

function aliasRow(name) {
  const path = ["aliases", name];
  const onclick = () => {
    edit(path, "");
    generation += 1;
    draw();
  };
  return h("div.alias", { key: name },
    h("strong", {}, name),
    control(path, `Model of ${name}`, undefined, { list: "model-names", placeholder: "Saving removes this alias" }),
    h("button.quiet", { type: "button", "aria-label": `Remove the alias ${name}`, onclick }, "Remove"));
}

function aliasesView() {
  const plain = { autocapitalize: "off", spellcheck: "false" };
  return [
    h("p.muted", { key: "about" }, "Another name for a model or a profile. It may have a ", h("code", {}, "*"), ", and ",
      h("code", {}, "default"), " answers requests that name no model."),
    h("div.aliases", { key: "aliases", tabindex: -1 }, aliasNames().map(aliasRow)),
    h("div.alias", { key: "new" },
      h("input", { id: "new-alias", "aria-label": "New alias", placeholder: "New alias", ...plain }),
      h("input", { id: "new-target", "aria-label": "Model of the new alias", placeholder: "Its model", list: "model-names", ...plain })),
    h("datalist", { key: "names", id: "model-names" }, modelNames.map((value) => h("option", { value }))),
  ];
}

function drawNotice() {
  const { text, failed, conflicts: found } = notice;
  const shown = (value) => (value.trim() ? h("code", {}, value) : "nothing");
  render($("editor-error"), failed && text, found && [
    h("ul", {}, found.map(({ path, text: yours, theirs }) =>
      h("li", {}, h("strong", {}, path.slice(subject ? 2 : 1).join(".")), ": they set ", shown(theirs), ", and you ", shown(yours)))),
    h("button", { type: "button", onclick: keepTheirs }, "Keep theirs"),
  ]);
  $("editor-outcome").textContent = failed ? "" : text ?? (edits.size ? "Not saved yet." : "");
  $("editor-save").hidden = !saved;
}

function draw() {
  $("editor-title").textContent = subject ? `Settings of ${subject.id}` : "Aliases";
  render($("editor-body"), saved
    ? [saved.problem && h("p.error", { key: "problem" }, `This node's settings.toml has a problem: ${saved.problem}`), subject ? modelView() : aliasesView()]
    : !notice.failed && h("p.muted", {}, "Reading the settings…"));
  drawNotice();
}

const isEdited = () => edits.size > 0 || Boolean($("new-alias")?.value);
const mayClose = () => !isEdited() || confirm("Close without saving your changes?");

$("editor-form").onsubmit = (event) => {
  event.preventDefault();
  save();
};
$("editor-close").onclick = () => mayClose() && $("editor").close();
$("editor").oncancel = (event) => mayClose() || event.preventDefault();
addEventListener("beforeunload", (event) => $("editor").open && isEdited() && event.preventDefault());
