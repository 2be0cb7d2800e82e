// A small virtual DOM. A view is a plain object, and a string in one only ever becomes a text node.

const SVG = "http://www.w3.org/2000/svg";
const drawn = new WeakMap();

export const $ = (id) => document.getElementById(id);

/** Describe an element. `tag` may carry classes, as in "p.muted"; `key` names it among siblings. */
export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const all = [...classes, attributes.class].filter(Boolean).join(" ");
  return { name, attributes: { ...attributes, class: all || null }, children };
}

/** Make `parent`'s children match the views. Elements are reused, so focus and selection survive. */
export function render(parent, ...children) {
  const views = children.flat(Infinity).filter((view) => view || view === 0);
  const identities = views.map(identity);
  const existing = new Map([...parent.childNodes].map((node) => [drawn.get(node)?.identity, node]));
  const kept = new Set(identities.map((id) => existing.get(id)));
  for (const node of [...parent.childNodes]) if (!kept.has(node)) remove(node);

  const focused = document.activeElement;
  let next = parent.firstChild;
  views.forEach((view, index) => {
    const node = existing.get(identities[index]) ?? create(parent, view);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
    update(node, view);
    drawn.set(node, { identity: identities[index], view });
  });
  // An element that is moved loses the focus.
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
}

/** Remove a node. If it has the focus, that passes to the nearest element around it with a tabindex. */
function remove(node) {
  if (node.contains(document.activeElement)) node.parentNode.closest("[tabindex]")?.focus({ preventScroll: true });
  node.remove();
}

function identity(view, index) {
  return `${view.name ?? "#text"} ${JSON.stringify(view.attributes?.key ?? index)}`;
}

function create(parent, { name }) {
  if (!name) return document.createTextNode("");
  return parent.namespaceURI === SVG ? document.createElementNS(SVG, name) : document.createElement(name);
}

function update(node, view) {
  const before = drawn.get(node)?.view;
  if (view === before) return;
  if (!view.name) {
    node.data = view;
    return;
  }
  for (const name in { ...before?.attributes, ...view.attributes }) {
    const value = view.attributes[name] ?? null;
    if (name === "key" || value === (before?.attributes[name] ?? null)) continue;
    if (name.startsWith("on")) node[name] = value;
    else if (name === "style") node.style.cssText = value ?? ""; // The CSP forbids the attribute.
    else if (value == null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  render(node, view.children);
}
