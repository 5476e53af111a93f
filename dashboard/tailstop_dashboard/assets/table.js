// Every value enters the page through textContent, so nothing in a trace can become markup.

function element(tag, className, text) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  if (text) node.textContent = text;
  return node;
}

function anchor(link, text) {
  return Object.assign(element("a", "", text), { href: link });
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
  if (link) return anchor(link, cell.text);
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
  if (cell.note) td.append(element("div", "note", cell.note));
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
    if (button) return setTriggerValue("action", button.value);
    const link = event.target.closest("a")?.getAttribute("href") ?? event.target.closest("tr")?.dataset.link;
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    // Streamlit follows the browser's history. Its own switch_page leaves an extra entry that spoils Back.
    history.pushState({}, "", link);
    dispatchEvent(new PopStateEvent("popstate"));
    document.querySelector(".stMain").scrollTo(0, 0);
  };
  const frame = parentElement.querySelector(".frame") ?? parentElement.appendChild(element("div", "frame"));
  // A live table is handed the same rows every few seconds, and redrawing would take the focus from a link.
  if (!frame.firstChild?.isEqualNode(table)) frame.replaceChildren(table);
  else frame.firstChild.onclick = table.onclick;
}
