// Tool calls, expected and actual.

const MAX_CALL_DEPTH = 3;

/** Render a call. `number` is its position among the calls; `isBrief` omits its result. */
function renderToolCall(call, number, isBrief = false) {
  const { name, arguments: callArguments, result, error, depth = 0, duration, finding } = call;
  return createElement(
    `div.call.depth-${Math.min(depth, MAX_CALL_DEPTH)}${finding ? ".flagged" : ""}`,
    createElement(
      "div.signature",
      createElement("span.ordinal", String(number)),
      createElement("code", name),
      finding && createElement("span.flag.failed", finding),
      error !== undefined && createElement("span.flag.unknown", "error"),
      duration && createElement("small", duration),
    ),
    callArguments && createElement("pre", callArguments),
    result && !isBrief && renderCollapsed("Result", createElement("pre", result)),
    error && !isBrief && createElement("pre.caution", error),
  );
}

/** Return the calls of `reply` in order. */
function listCalls({ calls = [], events = [] } = {}) {
  return [...calls, ...events.flatMap(([kind, content]) => (kind === "calls" ? content : []))];
}

/** Render the calls of `replies`. A conversation's results are shown with its messages instead. */
function renderActualCalls(replies) {
  const isBrief = replies.length > 1 || Boolean(replies[0]?.events);
  return replies.flatMap(listCalls).map((call, n) => {
    const element = renderToolCall(call, n + 1, isBrief);
    if (replies[0].events && replies.length === 1) {
      const button = createElement("button.locate", "Show in conversation");
      button.dataset.call = n;
      element.firstChild.append(button);
    }
    return element;
  });
}

function renderExpectedCalls({ calls: alternatives = [], tools = [], call_limits = [] }) {
  return [
    ...alternatives.flatMap((calls, alternativeIndex) => [
      ...(alternativeIndex ? [createElement("small", "or")] : []),
      ...calls.map((call, n) => renderToolCall(call, n + 1)),
      ...(calls.length ? [] : [renderPlaceholder("No tool call.")]),
    ]),
    ...call_limits.map((text) => createElement("small", text)),
    ...tools.map(([title, names]) => renderTitled(title, createElement("pre", names.join(", ")))),
  ];
}
