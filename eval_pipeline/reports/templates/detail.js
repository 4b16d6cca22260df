// The detail pane: a case's heading, its tries, links to its failing turns, and the turns.

const MAX_TURN_LINKS = 12;
const OMITTED_DETAIL_NOTICE =
  "This page had no room for the transcript. It is in results.json and results.parquet.";

/** Return a try of each agent: `selected`, and the others' tries with its number if they exist. */
function selectTries(selected) {
  return [...groupTriesByAgent(selected.name).values()].map(
    (tries) => tries.find((row) => row.repeat === selected.repeat) ?? tries[0],
  );
}

/** Render each agent's outcomes. With repeats, each is a button that shows its try. */
function renderTryPicker(selected, displayedRows) {
  const renderTry = (row) => {
    if (index.repeats === 1) return createElement(`span.pill.${row.outcome}`, row.outcome);
    const button = createElement(
      `button.try.${row.outcome}`,
      createElement("i.icon"),
      `Try ${row.repeat}`,
    );
    button.dataset.try = formatLabel(row);
    return Object.assign(button, {
      ariaLabel: `Try ${row.repeat}, ${row.outcome}`,
      ariaPressed: String(displayedRows.includes(row)),
    });
  };
  const renderAgent = ([agent, tries]) =>
    createElement(
      "li",
      hasSeveralAgents && createElement("bdi.agent-name", agent),
      tries.map(renderTry),
    );
  return createElement("ul.tries", [...groupTriesByAgent(selected.name)].map(renderAgent));
}

/** Return the detail's turns, followed by a section for the whole conversation if it has results. */
function listSections({ turns, results, expected }) {
  const replies = turns.flatMap(listReplies);
  return results ? [...turns, { results, expected, replies, reply: replies.at(-1) }] : turns;
}

/** Return the status that stands for a section, and its notable metrics; null if all passed. */
function summarizeSection(columns) {
  const results = columns.flatMap(({ turn }) => turn.results ?? []);
  const findResults = (status) => results.filter((result) => result[1] === status);
  const [status, notable] =
    [
      ["failed", findResults("FAIL")],
      ["unknown", findResults("ERROR")],
      ["disputed", results.filter(isDisputed)],
    ].find(([, found]) => found.length) ?? [];
  const metrics = status && [...new Set(notable.map(([metric]) => metric))].join(", ");
  return status ? { status, metrics, hasDispute: results.some(isDisputed) } : null;
}

/** Render a button for each section that failed, is unknown or is disputed. */
function renderTurnLinks(sections) {
  const renderLink = (columns, sectionIndex) => {
    const summary = summarizeSection(columns);
    if (!summary) return [];
    const { status, metrics, hasDispute } = summary;
    const name = columns[0].turn.replies ? "Conversation" : `Turn ${sectionIndex + 1}`;
    const suffix = hasDispute && status !== "disputed" ? ", disputed" : "";
    const button = createElement(
      `button.${status}`,
      createElement("i.icon"),
      `${name} ${status}${suffix}`,
    );
    button.dataset.turn = sectionIndex + 1;
    button.classList.toggle("has-dispute", hasDispute);
    return Object.assign(button, { title: metrics });
  };
  const links = sections.flatMap(renderLink);
  if (!links.length) return null;
  const navigation = createElement("nav.turn-links", links);
  navigation.classList.toggle("long", links.length > MAX_TURN_LINKS);
  return Object.assign(navigation, { ariaLabel: "Turns that failed or are disputed" });
}

function renderHeading(row, displayedRows) {
  return createElement(
    "header",
    createElement("button.close", "All cases"),
    !hasSeveralTries && createElement(`span.pill.${row.outcome}`, row.outcome),
    createElement("h3", formatTitle(row.name)),
    renderFlags(displayedRows),
    row.tags.map((tag) => createElement("span.flag", "#", tag)),
  );
}

/** Render the case of `row`: that try, beside a try of each other agent. */
function renderCase(row) {
  const displayedRows = selectTries(row);
  const top = [
    renderHeading(row, displayedRows),
    hasSeveralTries && renderTryPicker(row, displayedRows),
  ];
  const detail = getDetail(row);
  if (!detail) {
    return [...top, createElement("p.text", row.preview), renderPlaceholder(OMITTED_DETAIL_NOTICE)];
  }
  const tries = displayedRows
    .filter(getDetail)
    .map((each) => [each, listSections(getDetail(each))]);
  const sections = listSections(detail).map((_, n) =>
    tries.map(([each, turns]) => ({ row: each, turn: turns[n] })).filter(({ turn }) => turn),
  );
  const turnCount = detail.turns.length;
  const formatTurnTitle = ({ id, replies }, number) => {
    if (replies) return "The whole conversation";
    const suffix = id === String(number) ? "" : `: ${id}`;
    return turnCount > 1 ? `Turn ${number} of ${turnCount}${suffix}` : "Query";
  };
  return [
    ...top,
    sections.length > 1 && renderTurnLinks(sections),
    tries.length < displayedRows.length &&
      renderPlaceholder("This page had no room for the other agents' transcripts."),
    ...tries.map(([each]) => renderEarlierOutcome(each)),
    detail.description && createElement("p.text.quiet", detail.description),
    detail.simulation && renderSimulation(detail.simulation),
    ...sections.map((columns, n) => renderTurn(columns, formatTurnTitle(columns[0].turn, n + 1))),
  ];
}

const getTop = (element) => element.getBoundingClientRect().top;

/** Scroll the detail pane, and any box in it, so that `element` is below the sticky turn links. */
function scrollDetailTo(element, margin) {
  const pane = $("detail");
  const box = element.closest(".box");
  if (box) box.scrollTop += getTop(element) - getTop(box) - 60;
  const offset = getTop(element) - getTop(pane);
  if (margin && offset < pane.clientHeight - margin) return;
  pane.scrollTop += offset - (pane.querySelector(".turn-links")?.offsetHeight ?? 0) - margin;
}

/** Scroll to a turn by its number, or with `disputed` to the first such turn. Returns its section. */
function scrollToTurn(turn) {
  const number =
    turn === "disputed" ? $("detail").querySelector(".has-dispute")?.dataset.turn : turn;
  const section = $("detail").querySelectorAll(".turn")[number - 1];
  if (section) scrollDetailTo(section, 0);
  return section;
}

/** Fill the detail pane with `children`, and scroll to `turn` or to the first match of `query`. */
function showDetail(children, { q: query, turn }) {
  const pane = $("detail");
  pane.replaceChildren(...children.filter(Boolean));
  pane.scrollTop = 0;
  const hit = revealMatches(pane, parseQuery(query));
  for (const box of pane.querySelectorAll(".box")) {
    if (box.scrollHeight <= box.clientHeight) continue;
    box.tabIndex = 0;
    const flagged = box.querySelector(".flagged");
    if (flagged) box.scrollTop = getTop(flagged) - getTop(box) - 2;
  }
  if (turn) scrollToTurn(turn);
  else if (hit) scrollDetailTo(hit, 120);
}
