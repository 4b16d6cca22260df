// One turn: its query, and each part of the expected output beside the actual one.
// A column is `{ row, turn }`: one agent's try, and the turn in its details.

const renderJson = (text) => (text ? [createElement("pre", text)] : []);

function renderExpectedReply({ notes = [], phrases = [], limits }) {
  const renderPhrase = ([text, isMissing]) =>
    createElement(
      isMissing ? "li.missing" : "li",
      isMissing && createElement("b", "missing: "),
      createElement("span.phrase", text),
    );
  return [
    ...phrases.map(([title, values]) =>
      renderTitled(title, createElement("ul.phrases", values.map(renderPhrase))),
    ),
    ...notes.map(([title, text]) => renderTitled(title, createElement("p.text", text))),
    ...(limits ? [renderTitled("Required", createElement("p", limits.join(" · ")))] : []),
  ];
}

/** Return patterns for the expected phrases that the reply has, and for masked text. */
function compileReplyTerms({ phrases = [] }) {
  const present = phrases.flatMap(([, values]) => values.filter(([, isMissing]) => !isMissing));
  return [...present.map(([text]) => text), "[masked]"].map(compileTerm).filter(Boolean);
}

/** Render why the turn failed, if it did, and the reply's measurements and trace id. */
function renderReplyNotes({ reply, failure }) {
  return [
    reply.truncated && createElement("p.caution", "Cut off at the token limit."),
    failure && createElement("p.text.caution", failure),
    reply.facts && createElement("small", reply.facts.join(" · ")),
    reply.trace_id && createElement("small.trace", "Trace ", createElement("code", reply.trace_id)),
  ];
}

function renderActualReply(turn) {
  const { reply, failure, expected } = turn;
  if (!reply) {
    return [failure ? createElement("p.text.caution", failure) : renderPlaceholder("Not asked.")];
  }
  const text = reply.text
    ? highlightTerms(createElement("p.text", reply.text), compileReplyTerms(expected))
    : renderPlaceholder("No text.");
  if (reply.events) return [renderTitled("Last message", text)];
  return [
    text,
    reply.reasoning && renderCollapsed("Reasoning", createElement("p.text.quiet", reply.reasoning)),
    renderReplyNotes(turn),
  ];
}

const listReplies = (turn) => turn.replies ?? (turn.reply ? [turn.reply] : []);

// In display order. `renderExpected` takes `turn.expected`, and `renderActual` takes the turn.
// With `markChanges`, a changed case shows the part as it was; if `isOptional`, only where it differs.
const TURN_PARTS = [
  {
    subject: "reply",
    renderExpected: renderExpectedReply,
    renderActual: renderActualReply,
    markChanges: markReplyChanges,
  },
  {
    subject: "tool calls",
    placeholder: "No tool call.",
    renderExpected: renderExpectedCalls,
    renderActual: (turn) => renderActualCalls(listReplies(turn)),
    markChanges: markCallChanges,
  },
  {
    subject: "final state",
    placeholder: "No state was reported.",
    renderExpected: (expected) => renderJson(expected.state),
    renderActual: (turn) => renderJson(turn.reply?.state),
    markChanges: markContentChanges,
    isOptional: true,
  },
  {
    subject: "contexts",
    placeholder: "No context.",
    renderExpected: (expected) => renderContexts(expected.contexts),
    renderActual: ({ reply = {}, expected }) =>
      renderContexts(
        reply.events && expected.contexts
          ? reply.events.flatMap(([kind, content]) => (kind === "retrieval" ? content : []))
          : reply.contexts,
      ),
    markChanges: markContextChanges,
    isOptional: true,
  },
  {
    subject: "details",
    placeholder: "None.",
    renderExpected: (expected) => renderJson(expected.details),
    renderActual: (turn) => renderJson(turn.reply?.details),
  },
];

/** Render `renderCell(turn)` of each column side by side, or nothing if every cell is empty. */
function renderColumns(columns, renderCell) {
  const cells = columns.map(({ turn }) => renderCell(turn));
  if (columns.length === 1 || !cells.some(Boolean)) return cells[0];
  const renderColumn = (cell, n) =>
    createElement("div", cell && createElement("p.agent-name", columns[n].row.agent), cell);
  return createElement("div.columns", cells.map(renderColumn));
}

/** Render one of `TURN_PARTS`. With `onlyIfExpected`, a part with no expectation is omitted. */
function renderPart(part, columns, onlyIfExpected) {
  const changes = columns.map((column) => renderPartChange(part, column));
  if (columns.length > 1 || !changes[0]) {
    return [renderCurrentPart(part, columns, onlyIfExpected), changes];
  }
  const expected = part.renderExpected(columns[0].turn.expected);
  return [expected.length && renderBox(`Expected ${part.subject}`, expected), changes];
}

function renderCurrentPart(
  { subject, placeholder, renderExpected, renderActual },
  columns,
  onlyIfExpected,
) {
  const expected = renderExpected(columns[0].turn.expected);
  const actuals = columns.map(({ turn }) => renderActual(turn));
  if (!expected.length && (onlyIfExpected || !actuals.some((actual) => actual.length))) return null;
  const title = expected.length ? `Actual ${subject}` : subject[0].toUpperCase() + subject.slice(1);
  const boxes = actuals.map((actual, n) =>
    renderBox(
      columns.length > 1
        ? [createElement("bdi.agent-name", columns[n].row.agent), ` ${subject}`]
        : title,
      actual.length ? actual : renderPlaceholder(placeholder),
    ),
  );
  const expectedBox = expected.length && renderBox(`Expected ${subject}`, expected);
  if (columns.length === 1) return createElement("div.pair", expectedBox, boxes);
  // What is missing differs between agents, so only their results say so.
  for (const element of expectedBox ? expectedBox.querySelectorAll(".missing, .flagged") : []) {
    element.classList.remove("missing", "flagged");
    element.querySelector("b, .flag").remove();
  }
  return [expectedBox, createElement("div.columns", boxes)];
}

function renderQuery({ query, attachments = [], history }) {
  return [
    history && renderCollapsed("Earlier messages, not scored", renderEvents(history)),
    createElement(
      "div.box.query",
      createElement("p.text", query),
      attachments.map((text) => renderTitled("Attached", createElement("p.text", text))),
    ),
  ];
}

/** Render a turn under `title`. Failures come directly after the reply, and passes last. */
function renderTurn(columns, title) {
  const [{ turn }] = columns;
  registerResults(columns);
  const isConversation = columns.some((column) => column.turn.reply?.events);
  const showsQuery = !isConversation && (turn.query || turn.history);
  // The messages of a conversation already include its reply and calls.
  const hasAllMessages = columns.every((column) => column.turn.reply?.events);
  const isRepeated = ({ subject }) => hasAllMessages && ["reply", "tool calls"].includes(subject);
  const [replyPart, ...otherParts] = TURN_PARTS.map((part) =>
    renderPart(part, columns, turn.replies || isRepeated(part)),
  );
  // Side by side, passes stay with the failures, so that agents compare at a glance.
  const isSideBySide = columns.length > 1;
  const failures = renderColumns(columns, (each) =>
    renderResults([...listUnpassedResults(each), ...(isSideBySide ? listPassedResults(each) : [])]),
  );
  const conversations = renderColumns(
    columns,
    (each) =>
      !each.replies &&
      each.reply?.events &&
      renderConversation(each.reply, compileReplyTerms(each.expected), renderReplyNotes(each)),
  );
  const leakButtons = renderColumns(columns, renderLeakButton);
  const earlierExtras = columns.map(renderEarlierExtras);
  const section = createElement(
    "section.turn",
    (showsQuery || turn.replies) &&
      createElement("div", createElement("h4.label", title), showsQuery && renderQuery(turn)),
    !isConversation && earlierExtras,
    isConversation ? [failures, leakButtons, replyPart] : [replyPart, failures],
    otherParts,
    conversations,
    isConversation && earlierExtras,
    !isSideBySide && renderResults(listPassedResults(turn)),
  );
  section.tabIndex = -1;
  return section;
}
