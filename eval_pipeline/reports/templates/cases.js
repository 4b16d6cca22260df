// The case list. `state` has the filters and the open case; `navigation.js` keeps it in the URL.

const PAGE_SIZE = 100;
const MAX_OPTIONS = 500;
const MAX_TRY_ICONS = 8;
const FILTERS = "q outcome flag metric agent tag cause reason name sample".split(" ");
const controls = [...document.querySelectorAll(".tools [name]")];

let state = {};
let filteredCases = []; // the matching rows of each case
let appliedFilters = null;
let selectedIndex = 0;
let renderedPage = -1;
let latestSearchId = 0;

function fillOptions() {
  const values = {
    outcome: rows.map((row) => row.outcome).concat(["failed", "unknown", "passed"]),
    flag: rows.flatMap((row) => row.flags),
    metric: index.metrics,
    agent: index.agents,
    tag: rows.flatMap((row) => row.tags),
  };
  for (const control of controls.filter(({ name }) => name in values)) {
    const options = [...new Set(values[control.name])].sort().slice(0, MAX_OPTIONS);
    control.append(...options.map((value) => new Option(escapeControls(value), value)));
    control.hidden = options.length < (["metric", "agent"].includes(control.name) ? 2 : 1);
  }
}

const formatHash = (values) =>
  `#${new URLSearchParams(Object.entries(values).filter(([, value]) => value))}`;

function describeMatches(matchingRowCount, isFiltered) {
  const formatShare = (count, total) => (isFiltered ? `${formatCount(count)} of ${total}` : total);
  const counts = [formatShare(filteredCases.length, formatNoun(rowsByCase.size, "case"))];
  if (hasSeveralTries)
    counts.push(formatShare(matchingRowCount, formatNoun(rows.length, "try", "tries")));
  const reasons = index.causes.find(([title]) => title === state.cause)?.[1];
  const exactFilters = [state.cause, reasons?.[state.reason - 1], state.name].filter(Boolean);
  const omitted = state.q && omittedDetailCount;
  const suffix = omitted ? ` (${formatNoun(omitted, "transcript")} not searched)` : "";
  return [counts.join(", "), ...exactFilters].join(": ") + suffix;
}

/** Show the cases that match `state`. If only the open case changed, the list keeps its position. */
async function applyFilters() {
  const searchId = ++latestSearchId;
  for (const control of controls) {
    const value = state[control.name] ?? "";
    if (control.value !== value) control.value = value;
    control.classList.toggle("set", Boolean(value));
  }
  const filters = JSON.stringify([...FILTERS, "sort"].map((name) => state[name] || ""));
  if (filters !== appliedFilters) {
    $("list").ariaBusy = "true";
    const matching = await findRows(state, () => searchId !== latestSearchId);
    if (!matching) return;
    filteredCases = [...groupBy(matching, (row) => row.name).values()];
    const isFiltered = FILTERS.some((name) => state[name]);
    setDirectedText($("count"), escapeControls(describeMatches(matching.length, isFiltered)));
    $("clear").hidden = !isFiltered;
    [appliedFilters, renderedPage, selectedIndex] = [filters, -1, 0];
  }
  const name = state.case && findRowsByLabel(state.case)[0]?.name;
  const caseIndex = filteredCases.findIndex(([row]) => row.name === name);
  showCase(state.case ? caseIndex : Math.max(0, selectedIndex));
  $("list").ariaBusy = "false";
}

function renderOutcomeIcon(outcome) {
  return Object.assign(createElement(`i.icon.${outcome}`), { role: "img", ariaLabel: outcome });
}

/** Render the outcome of each try of the case `name`, by agent. */
function renderTrySummary(name) {
  const renderAgent = ([agent, tries]) => {
    const counts = [...groupBy(tries, (row) => row.outcome)];
    return createElement(
      "span",
      hasSeveralAgents && createElement("bdi", agent),
      tries.length <= MAX_TRY_ICONS
        ? tries.map((row) => renderOutcomeIcon(row.outcome))
        : counts.map(([outcome, { length }]) => [renderOutcomeIcon(outcome), String(length)]),
    );
  };
  return createElement("span.try-summary", [...groupTriesByAgent(name)].map(renderAgent));
}

function renderListItem(matchingRows, caseIndex) {
  const [row] = matchingRows;
  const sortValue = new Map([
    ["slowest", `${formatCount(row.ms)} ms`],
    ["costliest", `$${row.usd.toFixed(4)}`],
  ]).get(state.sort);
  const title = createElement(
    "span.title",
    createElement("b", formatTitle(row.name)),
    sortValue ? createElement("span.flag", sortValue) : renderFlags(matchingRows),
  );
  const link = createElement(
    "a",
    renderOutcomeIcon(rowsByCase.get(row.name)[0].outcome),
    title,
    createElement("small", row.preview),
    hasSeveralTries && renderTrySummary(row.name),
  );
  Object.assign(link, { href: formatHash({ ...state, case: row.name, turn: "" }), tabIndex: -1 });
  link.dataset.caseIndex = caseIndex;
  return createElement("li", link);
}

const getSelectedLink = () => $("list").querySelector("[aria-current]");

function showPage(page) {
  if (page === renderedPage) return;
  renderedPage = page;
  const firstIndex = page * PAGE_SIZE;
  const pageCases = filteredCases.slice(firstIndex, firstIndex + PAGE_SIZE);
  $("list").replaceChildren(...pageCases.map((each, n) => renderListItem(each, firstIndex + n)));
  $("page").textContent =
    `${formatCount(firstIndex + 1)} to ${formatCount(firstIndex + pageCases.length)}`;
  $("page").parentElement.hidden = filteredCases.length <= PAGE_SIZE;
  $("back").disabled = page === 0;
  $("on").disabled = firstIndex + PAGE_SIZE >= filteredCases.length;
}

function renderMissingCase(label) {
  const suffix = $("omitted") ? " It may be among the cases that the list omits." : "";
  return [
    createElement("header", createElement("button.close", "All cases")),
    createElement(
      "p.notice.caution",
      "This report has no case named ",
      createElement("b", label),
      `.${suffix}`,
    ),
  ];
}

/** Select and show the case at `caseIndex`. -1 means that `state.case` is not in the list. */
function showCase(caseIndex) {
  selectedIndex = caseIndex;
  showPage(Math.floor(Math.max(0, caseIndex) / PAGE_SIZE));
  const matchingRows = filteredCases[caseIndex] ?? [];
  const namedRows = state.case ? findRowsByLabel(state.case) : matchingRows;
  const row = matchingRows.find((each) => namedRows.includes(each)) ?? namedRows[0];
  $("cases").classList.toggle("open", Boolean(state.case));
  if (row) showDetail(renderCase(row), state);
  else
    showDetail(
      state.case ? renderMissingCase(state.case) : [renderPlaceholder("No case matches.")],
      {},
    );

  // The list is a single tab stop; the arrow keys move within it.
  const list = $("list");
  for (const link of list.querySelectorAll('[tabindex="0"]')) {
    Object.assign(link, { ariaCurrent: null, tabIndex: -1 });
  }
  const link = list.children[Math.max(0, caseIndex) % PAGE_SIZE]?.firstChild;
  if (!link) return;
  Object.assign(link, { ariaCurrent: caseIndex < 0 ? null : "true", tabIndex: 0 });
  const minScrollTop = link.offsetTop + link.offsetHeight - list.clientHeight;
  list.scrollTop = Math.min(Math.max(list.scrollTop, minScrollTop), link.offsetTop);
}
