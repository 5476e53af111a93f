// Every value enters the page through textContent, so nothing in a trace can become markup.

function element(tag, className, text) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  if (text) node.textContent = text;
  return node;
}

// A long name is cut in its middle, since names that begin alike mostly differ at the end.
function name(text) {
  const letters = [...text];
  if (letters.length < 16) return text;
  const cut = element("span", "cut");
  cut.append(element("span", "", letters.slice(0, -8).join("")), element("span", "", letters.slice(-8).join("")));
  return cut;
}

function anchor(link, text, shown = text) {
  const node = Object.assign(element("a"), { href: link, ariaLabel: text });
  node.append(shown);
  return node;
}

function heading(column) {
  const th = element("th", column.numeric ? "numeric" : "");
  th.scope = "col";
  if (column.width) th.style.width = `${column.width}px`;
  th.append(column.link ? anchor(column.link, column.title) : column.title);
  return th;
}

function withCode(text) {
  const line = element("span");
  line.append(...text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("code", "", part) : part)));
  return line;
}

function content(cell, column, link) {
  if (cell.action) return Object.assign(element("button", "", cell.text), { value: cell.action });
  if (cell.badge) return element("span", `badge ${cell.badge}`, cell.text);
  if (link) return anchor(link, cell.text, column.wrap ? cell.text : name(cell.text));
  return column.code ? withCode(cell.text) : cell.text;
}

function bar(cell) {
  const track = element("div", "track");
  const fill = track.appendChild(element("div", `fill ${cell.tone ?? "blue"}`));
  fill.style.width = `${Math.min(cell.bar, 1) * 100}%`;
  return track;
}

function body(value, column, rowLink) {
  const cell = typeof value === "string" ? { text: value } : value;
  const td = element("td", `${column.numeric ? "numeric" : ""} ${column.wrap ? "wrap" : ""}`);
  td.title = cell.hint ?? [cell.text, cell.note].filter(Boolean).join("\n");
  const line = td.appendChild(element("div", `line ${cell.bar === undefined ? (cell.tone ?? "") : ""}`));
  line.append(content(cell, column, cell.link ?? rowLink));
  if (cell.bar !== undefined) td.append(bar(cell));
  if (cell.note) td.appendChild(element("div", "note")).append(rowLink && !column.wrap ? name(cell.note) : cell.note);
  return td;
}

export default function ({ data, parentElement, setTriggerValue }) {
  const table = element("table");
  table.style.minWidth = `${data.columns.reduce((sum, column) => sum + (column.width ?? 140), 0)}px`;
  table.createTHead().insertRow().append(...data.columns.map(heading));
  const rows = table.createTBody();
  for (const row of data.rows) {
    const tr = rows.insertRow();
    if (row.link) tr.dataset.link = row.link;
    tr.classList.toggle("marked", row.marked);
    tr.append(...row.cells.map((cell, index) => body(cell, data.columns[index], index ? "" : row.link)));
  }
  table.onclick = (event) => {
    const button = event.target.closest("button");
    // By the second click of a double click, another row may be under the pointer.
    if (button) return event.detail > 1 || setTriggerValue("action", button.value);
    const link = event.target.closest("a")?.getAttribute("href") ?? event.target.closest("tr")?.dataset.link;
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    openInSession(link, true);
  };
  const frame = parentElement.querySelector(".frame") ?? parentElement.appendChild(element("div", "frame"));
  frame.classList.toggle("even", data.room > 0);
  frame.style.setProperty("--rows", data.room);
  redraw(frame, table);
}

// A live table is drawn anew every few seconds. The keyboard's focus stays on its link or button.
function redraw(frame, table) {
  if (frame.firstChild?.isEqualNode(table)) return (frame.firstChild.onclick = table.onclick);
  const identity = (node) => node.value ?? node.getAttribute("href").replace(/&at=\d+/, "");
  const focused = frame.querySelector("a:focus, button:focus");
  frame.replaceChildren(table);
  if (!focused) return;
  const targets = [...table.querySelectorAll("a, button")];
  const same = targets.find((node) => identity(node) === identity(focused));
  (same ?? table.querySelector("a"))?.focus({ preventScroll: true });
}
