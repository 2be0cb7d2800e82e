// The part of webkit.py that runs in the page: it finds elements, and reports and answers requests.

const realFetch = window.fetch;
const events = [];
const held = []; // How to resume each request that matched a route.
const text = (element) => element.textContent.replace(/\s+/g, " ").trim();
const has = (whole, part) => whole.toLowerCase().includes(part.toLowerCase());
const within = (elements, selector) => [...new Set(elements.flatMap((each) => [...each.querySelectorAll(selector)]))];
const nameOf = (element) => element.getAttribute("aria-label") ?? text(element);

const STEPS = {
  css: within,
  nth: (elements, index) => [elements.at(index)].filter(Boolean),
  having: (elements, part) => elements.filter((each) => has(text(each), part)),
  named: (elements, name) => elements.filter((each) => each.checkVisibility() && nameOf(each) === name),
  label: (elements, part) => within(elements, "[aria-label]").filter((each) => has(nameOf(each), part)),
  text: (elements, part) =>
    within(elements, "body *").filter((each) => has(text(each), part) && ![...each.children].some((child) => has(text(child), part))),
};

window.driver = {
  routes: [],
  acceptsDialog: false,
  takeEvents: () => events.splice(0),
  resume: (id, answer) => held[id](answer),
  find: (steps) => steps.reduce((elements, [step, argument]) => STEPS[step](elements, argument), [document]),
  describe(element) {
    const box = element.getBoundingClientRect();
    return {
      text: text(element),
      value: element.value,
      visible: element.checkVisibility() && box.width > 0 && box.height > 0,
      enabled: !element.matches(":disabled, [aria-disabled=true]"),
      focused: element === document.activeElement,
      on_screen: box.height > 0 && box.top > -1 && box.bottom < innerHeight + 1,
    };
  },
};

window.fetch = async (path, options = {}) => {
  const request = { url: new URL(path, location).href, body: options.body };
  events.push(["request", request]);
  if (!driver.routes.some((ending) => request.url.endsWith(ending))) return realFetch(path, options);
  const { response, status, body } = await new Promise((resolve) => events.push(["route", { ...request, id: held.push(resolve) - 1 }]));
  return response == null ? realFetch(path, { ...options, body }) : new Response(response, { status });
};

window.confirm = () => {
  const accepted = driver.acceptsDialog;
  driver.acceptsDialog = false;
  return accepted;
};

addEventListener("error", ({ message }) => events.push(["pageerror", message]));
addEventListener("unhandledrejection", ({ reason }) => events.push(["pageerror", String(reason)]));
addEventListener("securitypolicyviolation", ({ violatedDirective }) => events.push(["pageerror", violatedDirective]));
