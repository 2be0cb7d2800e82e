// Settings as a form's text: fields from the node's JSON Schema, and edits as a PATCH. It has no DOM.
// A path is a list of names, such as ["models", "org/name", "ttl"].

const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;

const isTable = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

/** A mistake in the text at `path`. Its `param` is spelt as the node spells one. */
export class FieldError extends Error {
  constructor(path, problem) {
    super(`${path.join(".")}: ${problem}.`);
    this.param = path.join(".");
  }
}

/** The fields of a model's table, and of a profile's. */
export function fieldsOf(schema) {
  const resolved = (part) => (part.$ref ? { ...schema.$defs[part.$ref.split("/").at(-1)], ...part } : part);
  const { profiles, ...own } = resolved(schema.properties.models.additionalProperties).properties;
  const fields = (properties) => Object.entries(properties).map(([name, property]) => {
    const options = (property.anyOf ?? [property]).map(resolved).filter(({ type }) => type !== "null");
    const listed = (option) => option.enum ?? ("const" in option ? [option.const] : option.type === "boolean" ? [true, false] : []);
    return {
      name,
      description: property.description,
      fallback: isTable(property.default) ? "" : toText(property.default),
      types: options.map(({ type }) => type),
      choices: options.flatMap(listed),
      isClosed: options.every((option) => listed(option).length),
    };
  });
  return { model: fields(own), profile: fields(resolved(profiles.additionalProperties).properties) };
}

/** Users choose the names, so one such as "constructor" must not find what every object inherits. */
export const valueAt = (tables, path) =>
  path.reduce((table, name) => (isTable(table) && Object.hasOwn(table, name) ? table[name] : undefined), tables);

export const toText = (value) => (value == null ? "" : typeof value === "string" ? value : JSON.stringify(value));

/** The value that `text` stands for, or null if it is blank. The node judges whatever is left as text. */
function toValue(text, path, { types = [], choices = [] } = {}) {
  const trimmed = text.trim();
  if (!trimmed) return null;
  const choice = choices.find((each) => toText(each) === trimmed);
  if (choice !== undefined) return choice;
  if (types.includes("object") || types.includes("array")) {
    try {
      return JSON.parse(trimmed);
    } catch (error) {
      throw new FieldError(path, `write JSON, such as {"name": true} (${error.message})`);
    }
  }
  const isNumber = (types.includes("number") || types.includes("integer")) && NUMBER.test(trimmed);
  return isNumber && Number.isFinite(Number(trimmed)) ? Number(trimmed) : trimmed;
}

/** The body of the PATCH that makes `edits` to `tables`. Each edit has a path, a text and a field. */
export function patchFor(tables, edits) {
  const patch = Object.create(null);
  for (const { path, text, field } of edits) {
    let value = toValue(text, path, field);
    const before = valueAt(tables, path);
    if (isTable(value) && isTable(before)) { // The node merges tables, and deletes only what is null.
      value = { ...Object.fromEntries(Object.keys(before).map((name) => [name, null])), ...value };
    } else if (field?.types.includes("object") && value !== null && !isTable(value)) {
      throw new FieldError(path, 'write a JSON object, such as {"name": true}');
    }
    path.slice(0, -1).reduce((table, name) => (table[name] ??= Object.create(null)), patch)[path.at(-1)] = value;
  }
  return patch;
}

/** The edits whose values someone else has set otherwise, between `before` and `after`. */
export function conflicts(before, after, edits) {
  const theirs = edits.map((edit) => ({ ...edit, theirs: toText(valueAt(after, edit.path)) }));
  return theirs.filter(({ path, text, theirs }) => theirs !== toText(valueAt(before, path)) && theirs !== text.trim());
}
