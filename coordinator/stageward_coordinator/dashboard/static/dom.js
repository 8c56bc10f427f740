// Builds elements. Text only ever becomes text nodes, never markup.

function fill(element, properties, children) {
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat(2).filter((child) => child || child === 0));
  return element;
}

export const h = (tag, properties = {}, ...children) => fill(document.createElement(tag), properties, children);
export const svg = (tag, properties = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);

/** A part of a page that is drawn again only when its data changes, so that focus, selection and scrolling last. */
export function part(className, draw) {
  const element = h("section", { class: className });
  let drawn;
  element.show = (...data) => {
    const key = JSON.stringify(data);
    if (key === drawn) return;
    drawn = key;
    const focusable = () => [...element.querySelectorAll("a, button, [tabindex]")];
    const focused = focusable().indexOf(document.activeElement);
    element.replaceChildren();
    fill(element, {}, [draw(...data)]);
    focusable()[focused]?.focus({ preventScroll: true });
  };
  return element;
}

export const empty = (...text) => h("p", { class: "empty" }, ...text);
export const block = (text) => h("pre", { tabindex: 0 }, text);

export function table(headings, rows) {
  const cells = (row) => row.map((cell, column) => h("td", { "data-label": headings[column] }, cell));
  const head = h("thead", {}, h("tr", {}, headings.map((heading) => h("th", {}, heading))));
  return h("table", {}, head, h("tbody", {}, rows.map((row) => h("tr", {}, cells(row)))));
}

export function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value !== null && value !== undefined);
  return h("dl", { class: "facts" }, known.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));
}

/** A button whose failure, such as a viewer's token being refused, is told beside it. */
export function action(label, act, className) {
  const outcome = h("span", { class: "muted", role: "status" });
  const onclick = () => act().catch((error) => outcome.replaceChildren(` ${error.message}`));
  return h("span", {}, h("button", { class: className, onclick }, label), outcome);
}
