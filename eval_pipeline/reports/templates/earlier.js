// The earlier result of a changed case, with its differences from the new one marked.
// A `mark…Changes` function takes the earlier and the new side, each as `{ turn, element }`.

const DIFF_TAGS = ["del", "ins"];
const CALL_FIELD_SELECTORS = {
  arguments: ":scope > pre:not(.caution)",
  result: "details pre",
  error: "pre.caution",
};

/** Mark the differences of two `texts` in the `elements` that display them, where those exist. */
function markTextChanges(elements, texts = elements.map((element) => element?.textContent ?? "")) {
  for (const [side, ranges] of diffTexts(...texts).entries()) {
    if (elements[side]) wrapRanges(elements[side], ranges, DIFF_TAGS[side]);
  }
}

const listMessages = (events) => events.filter(([kind]) => kind in SPEAKERS);

/** Mark the differences of two conversations, message by message. */
function markMessageChanges(...sides) {
  const messages = sides.map(({ turn }) => listMessages(turn.reply.events));
  const elements = sides.map(({ element }) => [...element.querySelectorAll(".event > p")]);
  const pairs = alignEntries(...messages);
  for (const pair of pairs) {
    markTextChanges(
      pair.map((n, side) => elements[side][n]),
      pair.map((n, side) => escapeControls(messages[side][n][1])),
    );
  }
  for (const [side, tag] of DIFF_TAGS.entries()) {
    const pairedIndexes = new Set(pairs.map((pair) => pair[side]));
    for (const text of elements[side].filter((_, n) => !pairedIndexes.has(n))) {
      wrapRanges(text, [[0, text.textContent.length]], tag);
    }
  }
}

/** Replaces the reply in `TURN_PARTS` where both versions are conversations. */
const MESSAGES_PART = {
  subject: "messages",
  renderActual: ({ reply }) => [renderEvents(listMessages(reply.events))],
  markChanges: markMessageChanges,
};

function markReplyChanges(...sides) {
  if (!sides.every(({ turn }) => turn.reply)) return;
  markTextChanges(sides.map(({ element }) => element.querySelector(".text:not(.caution, .quiet)")));
}

function markContentChanges(...sides) {
  if (sides.every(({ turn }) => turn.reply)) markTextChanges(sides.map(({ element }) => element));
}

/** A conversation displays its contexts among its messages, so they are not compared. */
function markContextChanges(before, after) {
  if (!after.turn.reply?.events) markContentChanges(before, after);
}

/** Return the index pairs of identical `[name, text]` entries, and of same-named ones between. */
function alignEntries(before, after) {
  const findPairs = (getKey, ...lists) =>
    findCommonIndexes(...lists.map((entries) => entries.map(getKey))) ?? [];
  const identical = findPairs(([name, text]) => `${name}\0${text}`, before, after);
  let [beforeStart, afterStart] = [0, 0];
  return [...identical, [before.length, after.length]].flatMap(([i, j]) => {
    const gaps = [before.slice(beforeStart, i), after.slice(afterStart, j)];
    const pairs = findPairs(([name]) => name, ...gaps).map(([x, y]) => [
      beforeStart + x,
      afterStart + y,
    ]);
    [beforeStart, afterStart] = [i + 1, j + 1];
    return i < before.length ? [...pairs, [i, j]] : pairs;
  });
}

function markCallChanges(...sides) {
  if (!sides.every(({ turn }) => turn.reply)) return;
  const calls = sides.map(({ turn }) => listCalls(turn.reply));
  const elements = sides.map(({ element }) => [...element.querySelectorAll(".call")]);
  const pairs = alignEntries(
    ...calls.map((list) => list.map((call) => [call.name, call.arguments])),
  );
  for (const pair of pairs) {
    for (const [field, selector] of Object.entries(CALL_FIELD_SELECTORS)) {
      markTextChanges(
        pair.map((n, side) => elements[side][n].querySelector(selector)),
        pair.map((n, side) => escapeControls(calls[side][n][field] ?? "")),
      );
    }
  }
  for (const [side, tag] of DIFF_TAGS.entries()) {
    const pairedIndexes = new Set(pairs.map((pair) => pair[side]));
    for (const call of elements[side].filter((_, n) => !pairedIndexes.has(n))) {
      for (const text of call.querySelectorAll("code, :scope > pre")) {
        wrapRanges(text, [[0, text.textContent.length]], tag);
      }
      const note = createElement("small", side ? "new call" : "no longer called");
      call.querySelector("code").after(note);
    }
    for (const details of sides[side].element.querySelectorAll(`details:has(${tag})`)) {
      details.open = true;
    }
  }
}

/** Return the earlier version of a column's turn, in the structure of a turn, if the page has it. */
function getEarlierTurn({ row, turn }) {
  const earlierTurn = !turn.replies && getEarlier(row)?.turns.find(({ id }) => id === turn.id);
  return earlierTurn ? { ...earlierTurn, expected: {} } : null;
}

const renderAgentSuffix = ({ agent }) =>
  hasSeveralAgents && [" of ", createElement("bdi.agent-name", agent)];

/** Render a part of `TURN_PARTS` before and now, or null if there is nothing to compare. */
function renderPartChange(part, column) {
  const earlierTurn = part.markChanges && getEarlierTurn(column);
  if (!earlierTurn) return null;
  const turns = [earlierTurn, column.turn];
  const isMessages = part.subject === "reply" && turns.every(({ reply }) => reply?.events);
  const { subject, placeholder, renderActual, markChanges, isOptional } = isMessages
    ? MESSAGES_PART
    : part;
  const contents = turns.map(renderActual);
  if (isOptional ? !contents[0].length : !contents.some(({ length }) => length)) return null;
  const boxes = ["Earlier", "Actual"].map((title, side) =>
    renderBox(
      [`${title} ${subject}`, renderAgentSuffix(column.row)],
      contents[side].length ? contents[side] : renderPlaceholder(placeholder),
    ),
  );
  // These buttons scroll to a call of the actual conversation.
  for (const button of boxes[0].querySelectorAll("button.locate")) button.remove();
  markChanges(...turns.map((turn, side) => ({ turn, element: boxes[side].lastChild })));
  const pair = createElement(`div.pair.diff${hasSeveralAgents ? ".one-agent" : ""}`, boxes);
  if (pair.querySelector("ins, del")) return pair;
  if (turns.every(({ reply }) => reply)) boxes[1].firstChild.append(", no word changed");
  return isOptional ? null : pair;
}

/** Render the earlier query if it was edited, and the earlier messages of a conversation. */
function renderEarlierExtras(column) {
  const { query, reply: { events } = {} } = getEarlierTurn(column) ?? {};
  const agent = hasSeveralAgents ? ` of ${column.row.agent}` : "";
  let queries = null;
  if (query !== undefined && query !== column.turn.query) {
    const texts = [query, column.turn.query].map((text) => createElement("p.text", text));
    markTextChanges(texts);
    const boxes = ["Earlier query", "Query now"].map((title, n) => renderBox(title, texts[n]));
    queries = createElement("div.pair.diff", boxes);
  }
  return [queries, events && renderCollapsed(`Earlier conversation${agent}`, renderEvents(events))];
}

const CHANGE_FLAG = /^(newly |regressed|improved)/;

/** Render the earlier outcome of `row` and its evaluation, if the row's outcome changed. */
function renderEarlierOutcome(row) {
  if (!row.flags.some((flag) => CHANGE_FLAG.test(flag))) return null;
  const earlier = getEarlier(row);
  if (!earlier) {
    const notice = " is no longer in the store, or this page had no room for it.";
    return createElement("p.quiet", "The earlier reply", renderAgentSuffix(row), notice);
  }
  return createElement(
    "div.earlier-outcome",
    createElement(
      "p",
      "Earlier result",
      renderAgentSuffix(row),
      ": ",
      createElement(`b.${earlier.outcome}`, earlier.outcome),
      " in ",
      createElement("code", earlier.evaluation),
    ),
    earlier.reasons.map((reason) => createElement("p.text", reason)),
  );
}
