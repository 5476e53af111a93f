// Draws a transcript, a comparison or a snapshot. Text enters the page only as text nodes, so nothing in a trace can
// become markup. The view is in the URL: a click or a key asks Python to change it, and is answered with new data.

const CHARS_AT_FIRST = 4000; // of a text in the open step
const AGENT_COLOURS = ["#4585e6", "#009e73", "#cc79a7", "#d9a400", "#56b4e9", "#9a6fe0"];
const JSON_TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{[]\s*[}\]]|[{}[\],:]|[^\s{}[\],:"]+/g;
const JUMPS = [
  ["errors", "Next error", "e"],
  ["loops", "Next loop", "l"],
  ["costliest", "Costliest step", "c"],
];
const UNFILTERED = { search: null, agent: null };

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.flat().filter(Boolean));
  return node;
}

function button(className, label, onclick, more = {}) {
  return Object.assign(el("button", className, label), { type: "button", onclick }, more);
}

function marked(text, search) {
  if (!search) return [text];
  const parts = text.split(new RegExp(`(${search.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i"));
  return parts.map((part, index) => (index % 2 ? el("mark", "", part) : part));
}

// JSON is indented token by token, since parsing it would rewrite its numbers.
function laidOut(text) {
  if (!/^\s*[{[]/.test(text)) return text;
  try {
    JSON.parse(text);
  } catch {
    return text;
  }
  let depth = 0;
  const line = () => `\n${"  ".repeat(Math.min(depth, 20))}`;
  const lay = (token) => {
    if (token === "{" || token === "[") return (depth++, token + line());
    if (token === "}" || token === "]") return (depth--, line() + token);
    if (token === ",") return token + line();
    if (token === ":") return ": ";
    return token[0] === '"' ? `"${JSON.parse(token).replaceAll("\n", `${line()}  `)}"` : token;
  };
  return text.match(JSON_TOKEN).map(lay).join("");
}

function preview(className, content, search) {
  if (!content.text.trim()) return null;
  const text = content.text.trim().replace(/\n\s*\n/g, "\n") + (content.chars > content.text.length ? "…" : "");
  return el("div", `${className} clamped`, marked(className.includes("result") ? text.replace(/\s*\n\s*/g, " ⏎ ") : text, search));
}

function whole(className, text, search) {
  if (!text) return null;
  const full = laidOut(text);
  const hidden = full.length > CHARS_AT_FIRST && !search;
  const box = el("div", `${className} whole`, marked(hidden ? `${full.slice(0, CHARS_AT_FIRST)}… ` : full, search));
  if (hidden) box.append(button("link", `Show all ${text.length.toLocaleString("en")} characters`, () => box.replaceChildren(full)));
  return box;
}

function figures(texts) {
  return el("span", "figures", texts.join(" · "));
}

function message({ role, content }, open, search, person) {
  const text = open ? whole("text", content.text, search) : preview("text", content, search);
  return el("div", `message ${person ? "person" : ""} ${role === "system" ? "system" : ""}`, el("span", "role", role), text);
}

function timeBar(start, end, from, to) {
  const fill = el("span", "fill");
  const length = to - from || 1;
  Object.assign(fill.style, { marginLeft: `${(99 * (start - from)) / length}%`, width: `${(99 * (end - start)) / length}%` });
  return el("span", "track", fill);
}

function callCard(call, row, open, view) {
  const head = el("div", "head", el("b", "tool", marked(call.tool, view.search)));
  head.append(el("code", "subject", open ? "" : marked(call.subject, view.search)), figures(call.figures));
  const card = el("div", `call ${call.failed ? "failed" : ""}`, head);
  if (row.parallel) {
    const from = Math.min(...row.calls.map((one) => one.start_seconds));
    const to = Math.max(...row.calls.map((one) => one.start_seconds + one.seconds));
    card.append(timeBar(call.start_seconds, call.start_seconds + call.seconds, from, to));
  }
  const found = (content) => view.search && content.text.toLowerCase().includes(view.search.toLowerCase());
  const parts = open
    ? [
        labelled("arguments", whole("code", call.arguments.text, view.search)),
        labelled("result", whole("code", call.result.text, view.search)),
        call.span_id && spanLine(call.span_id, `started ${call.started}`, view),
      ]
    : [
        found(call.arguments) && !found({ text: call.subject }) && preview("result code", call.arguments, view.search),
        preview("result code", call.result, view.search),
      ];
  card.append(...parts.filter(Boolean));
  return card;
}

function labelled(label, box) {
  return box && el("div", "message", el("span", "role", label), box);
}

function spanLine(id, about, view) {
  const shown = view.raw?.span_id === id;
  const toggle = button("link", shown ? "Hide raw attributes" : "Raw attributes", () => view.go({ span: shown ? null : id }));
  return el("div", "about", `${about} · `, toggle, shown && whole("code", view.raw.text));
}

function agentName(agents, place) {
  const name = el("span", "agent", agents[place].name);
  name.style.setProperty("--agent", AGENT_COLOURS[place % AGENT_COLOURS.length]);
  return name;
}

// `before` is the row above. A person's message is left to the turn's heading when `headed`.
function stepRow(row, before, view, headed) {
  const open = row.step === view.step;
  const folded = row.steps > 1;
  const agents = view.agents?.length > 1 ? view.agents : null;
  const tags = [
    agents && (row.agent !== before?.agent || view.search) && agentName(agents, row.agent),
    folded && el("span", "tag", `${row.steps.toLocaleString("en")} steps that only repeat`),
    before && row.model !== before.model && row.agent === before.agent && el("span", "figures", row.model),
  ].filter(Boolean);
  const calls = row.calls.map((call) => callCard(call, row, open, view));
  const body = el(
    "div",
    "body",
    tags.length > 0 && el("div", "tags", tags),
    headed ? [] : row.messages.map((one) => message(one, open, view.search, one.role === "user")),
    row.error && el("div", "error", marked(`The model call failed: ${row.error}`, view.search)),
    open ? labelled("assistant", whole("text", row.reply.text, view.search)) : preview("reply", row.reply, view.search),
    calls.length > 0 && el("div", `calls ${row.parallel && !open ? "parallel" : ""}`, calls),
    row.more_calls > 0 && el("div", "figures", `and ${row.more_calls.toLocaleString("en")} more calls`),
    !(calls.length || row.reply.text.trim() || row.error) && el("div", "figures", "Replied, and called no tool"),
    row.notes.map((note) => el("div", `note ${note.kind}`, note.text)),
    open && row.span_id && spanLine(row.span_id, `${row.model} · started ${row.started}`, view),
  );
  if (agents) body.style.marginLeft = `${Math.min(agents[row.agent].depth, 4) * 1.1}rem`;
  const toggle = () => view.open(row, open);
  const number = button("number", row.label, toggle, { ariaLabel: `Step ${row.label}`, ariaExpanded: String(open) });
  const cost = el("div", "cost", el("b", "", row.cost), figures(row.figures));
  cost.title = row.model;
  const node = el("div", `row ${open ? "open" : ""} ${row.looping ? "looping" : ""}`, number, body, cost);
  node.dataset.step = row.step;
  if (!open) node.onclick = (event) => event.target.closest("button") || String(getSelection()) || toggle();
  return node;
}

function rowsByTurn(data, view) {
  return data.rows.flatMap((row, index) => {
    const before = data.rows[index - 1];
    if (row.turn === before?.turn) return stepRow(row, before, view);
    const turn = data.turns.find((one) => one.number === row.turn);
    const begins = turn.step === row.step;
    const title = el("b", "", `Turn ${turn.number} of ${data.turn_count}${begins ? "" : ", continued"}`);
    const said = begins ? row.messages.map((one) => message(one, row.step === view.step, view.search, one.role === "user")) : [];
    const heading = el("div", "turn", data.turn_count > 1 && el("div", "head", title, figures(turn.figures)), said);
    heading.dataset.of = begins ? row.step : "";
    if (begins && row.step !== view.step) heading.onclick = () => String(getSelection()) || view.open(row, false);
    return [heading.children.length > 0 && heading, stepRow(row, before, view, begins)].filter(Boolean);
  });
}

function agentTree(data, view) {
  const end = Math.max(...data.agents.map((agent) => agent.end_seconds));
  const entries = data.agents.map((agent, place) => {
    const chosen = place === data.agent;
    const name = el("span", "name", agent.handoff && "→ ", agentName(data.agents, place));
    const bar = timeBar(agent.start_seconds, agent.end_seconds, 0, end);
    bar.style.setProperty("--fill", AGENT_COLOURS[place % AGENT_COLOURS.length]);
    const pick = () => view.go({ agent: chosen ? null : String(place), step: null, page: null });
    const entry = button("entry", [name, figures(agent.figures), bar], pick, { ariaPressed: String(chosen), title: agent.about });
    name.style.paddingLeft = entry.children[1].style.paddingLeft = `${Math.min(agent.level, 6) * 0.9}rem`;
    return entry;
  });
  return Object.assign(el("nav", "agents", entries), { ariaLabel: "Agents" });
}

function pager(data, go) {
  if (data.pages < 2) return null;
  const turn = (label, page) => button("", label, () => go({ page, step: null }), { disabled: page < 1 || page > data.pages || page === data.page });
  const where = data.search ? `Page ${data.page}` : `Page ${data.page.toLocaleString("en")} of ${data.pages.toLocaleString("en")}`;
  return el("div", "pager", turn("First", 1), turn("Earlier", data.page - 1), figures([where]), turn("Later", data.page + 1), !data.search && turn("Last", data.pages));
}

// `state` outlives each drawing, and has the latest data.
function jump(state, kind, backwards) {
  const steps = state.data.landmarks[kind];
  const from = state.step || (state.data.page > 1 && !state.data.search ? state.data.rows[0].step - 1 : 0);
  const inOrder = backwards ? (steps.findLast((step) => step < from) ?? steps.at(-1)) : (steps.find((step) => step > from) ?? steps[0]);
  const step = kind === "costliest" ? steps[(steps.indexOf(from) + 1) % steps.length] : inOrder;
  if (step) state.go({ ...UNFILTERED, step, page: null });
}

function move(state, by) {
  const { rows, search, agent, steps, page, pages } = state.data;
  if (!rows.length) return;
  const at = rows.findIndex((row) => row.step === state.step);
  if (!state.step) return state.go({ step: rows[0].step, page });
  if (!search && agent === null) return state.go({ step: Math.max(1, Math.min(steps, state.step + by)), page: null });
  if (rows[at + by]) state.go({ step: by > 0 ? rows[at + by].step : rows[at + by].last_step, page });
  else if (page + by >= 1 && page + by <= pages) state.go({ step: null, page: page + by });
}

function toolbar(state) {
  const field = (name, more, changes) => {
    const input = (state[name] = Object.assign(el("input", name), more, { ariaLabel: more.placeholder }));
    input.onkeydown = (event) => {
      event.stopPropagation(); // Streamlit has keys of its own
      if (event.key === "Enter") state.go(changes(input.value.trim()));
      if (event.key === "Enter" || event.key === "Escape") input.blur();
    };
    return input;
  };
  const searched = (search) => ({ search, step: null, page: null });
  const stepTo = (text) => ({ ...UNFILTERED, step: Math.max(1, Math.min(state.data.steps, Math.round(text) || 1)), page: null });
  const search = field("search", { type: "search", placeholder: "Search this run", maxLength: 500 }, searched);
  search.oninput = () => search.value || state.go(searched(""));
  const step = field("goto", { type: "number", placeholder: "Go to step", min: 1 }, stepTo);
  state.jumps = JUMPS.map(([kind, label, key]) => {
    const hint = Object.assign(el("kbd", "", key), { ariaHidden: "true" });
    return button("", [label, hint], (event) => jump(state, kind, event.shiftKey));
  });
  state.fold = Object.assign(el("input"), { type: "checkbox", onchange: () => state.go({ fold: state.fold.checked ? null : "False", page: null }) });
  return el("div", "toolbar", search, step, state.jumps, el("label", "", state.fold, "Fold repeats"));
}

function onKey(state, event) {
  const typing = event.composedPath()[0].closest?.("input:not([type=checkbox]), textarea, select, [contenteditable]");
  if (typing || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("[role=dialog]")) return;
  const [kind] = JUMPS.find(([, , key]) => key === event.key.toLowerCase()) ?? [];
  const keys = {
    j: () => move(state, 1),
    k: () => move(state, -1),
    g: () => state.goto.select(),
    "/": () => state.search.select(),
    Escape: () => state.step && state.go({ step: null, page: state.data.page }),
  };
  const act = kind ? () => jump(state, kind, event.shiftKey) : keys[event.key];
  if (!act) return;
  event.preventDefault();
  act();
}

function drawTranscript(state, data, before) {
  if (!before) state.root.append(toolbar(state), (state.main = el("div", "main")), (state.foot = el("div", "foot")));
  if (data.search !== before?.search) state.search.value = data.search;
  state.fold.checked = data.fold;
  JUMPS.forEach(([kind], index) => (state.jumps[index].disabled = !data.landmarks[kind].length));
  const view = { ...data, go: state.go, open: (row, open) => state.go({ step: open ? null : row.step, page: data.page }) };
  const rows = data.rows.length ? rowsByTurn(data, view) : el("p", "figures empty", "No step matches.");
  const pane = Object.assign(el("div", "pane", rows), { tabIndex: 0, role: "region", ariaLabel: "Transcript" });
  const old = state.main.querySelector(".pane");
  const focused = state.root.getRootNode().activeElement;
  const focusedStep = old?.contains(focused) && (focused.closest(".row")?.dataset.step ?? "none");
  const [scrolled, atEnd] = old ? [old.scrollTop, old.scrollTop > 0 && old.scrollHeight - old.scrollTop - old.clientHeight < 4] : [0, false];
  const treeScrolled = state.main.querySelector(".agents")?.scrollTop;
  state.main.replaceChildren(...(data.agents.length > 1 ? [agentTree(data, view)] : []), pane);
  state.main.querySelector(".agents")?.scrollTo(0, treeScrolled);
  state.foot.replaceChildren(el("span", "figures keys", "Keys: j next step · k step before · / search · g go to step · Esc close · Shift reverses e and l"), pager(data, state.go) ?? "");
  const samePage = before && ["id", "page", "search", "agent", "fold"].every((name) => before[name] === data[name]);
  pane.scrollTop = !samePage ? 0 : atEnd && data.steps > before.steps && !data.step ? pane.scrollHeight : scrolled;
  if (focusedStep) (pane.querySelector(`[data-step="${focusedStep}"] .number`) ?? pane).focus({ preventScroll: true });
  const open = pane.querySelector(`[data-of="${data.step}"], .open`);
  if (open && (data.step !== before?.step || !samePage)) reveal(state.root, pane, open);
}

function reveal(root, pane, node) {
  requestAnimationFrame(() => {
    const top = node.offsetTop - pane.scrollTop;
    if (top < 0 || top + Math.min(node.offsetHeight, pane.clientHeight / 2) > pane.clientHeight) pane.scrollTop = node.offsetTop - 70;
    root.scrollIntoView({ block: "nearest" });
  });
}

function drawComparison(state, data, before) {
  const side = (row, id) => {
    const open = () => state.go({ id, step: row.step, versus: null, page: null, ...(id === data.id ? {} : { list: null, at: null }) });
    return row ? stepRow(row, null, { open }) : el("div", "gap");
  };
  const lines = data.pairs.flatMap((pair, place) => {
    const line = el("div", `pair ${pair.match === "different" ? "different" : ""}`, side(pair.left, data.id), el("span", "match", pair.sign), side(pair.right, data.other.id));
    line.children[1].title = pair.match;
    return place === data.parting ? [el("div", "parting", "They part here"), line] : line;
  });
  const [left, right] = data.titles.map(([title, about]) => el("div", "", el("b", "", title), figures([about])));
  const pane = Object.assign(el("div", "pane", el("div", "pair titles", left, el("span"), right), lines), { tabIndex: 0, role: "region", ariaLabel: "Comparison" });
  const scrolled = state.root.querySelector(".pane")?.scrollTop;
  const legend = el("span", "figures", "= same call and result · ≈ same tools, other arguments or results · ≠ different");
  state.root.replaceChildren(el("div", "main compared", pane), el("div", "foot", legend, pager(data, state.go)));
  const parting = pane.querySelector(".parting");
  if (before?.page === data.page && before.other.id === data.other.id) pane.scrollTop = scrolled;
  else if (parting) reveal(state.root, pane, parting);
}

function drawSnapshot(state, data) {
  state.root.replaceChildren(el("div", "pane snapshot", data.messages.map((one) => message(one, true))));
}

const DRAW = { transcript: drawTranscript, comparison: drawComparison, snapshot: drawSnapshot };

export default function ({ data, parentElement, setTriggerValue }) {
  const root = parentElement.querySelector(".root") ?? parentElement.appendChild(el("div", "root"));
  const state = (root.state ??= { root });
  state.go = (changes) => {
    if ("step" in changes) state.step = changes.step; // so that a second key press need not wait for the answer
    setTriggerValue("view", { span: null, ...changes });
  };
  // A live run is handed the same data every few seconds, and drawing again would drop the reader's selection.
  const json = JSON.stringify(data);
  if (json !== state.json) {
    const before = state.data;
    Object.assign(state, { json, data, step: data.step });
    DRAW[data.kind](state, data, before);
  }
  if (data.kind !== "transcript") return undefined;
  state.listener ??= (event) => onKey(state, event);
  document.addEventListener("keydown", state.listener);
  return () => document.removeEventListener("keydown", state.listener);
}
