// A simulated or recorded conversation, message by message.

const SPEAKERS = { user: "User", assistant: "Agent" };
const COLLAPSED_EVENTS = { system: "System message", reasoning: "Reasoning" };
const END_REASONS = new Map([
  ["user_ended", "The simulated user ended the conversation."],
  ["max_turns", "The conversation reached its limit of turns."],
  ["error", "An error ended the conversation."],
]);

const renderContexts = (texts = []) => texts.map((text) => createElement("p.text.context", text));

/** Render `events` in order, highlighting `terms` in the agent's messages. */
function renderEvents(events, terms = []) {
  let callCount = 0;
  const renderContent = (kind, content) => {
    if (kind === "calls") return content.map((call) => renderToolCall(call, ++callCount));
    if (kind === "retrieval")
      return renderCollapsed(
        `Retrieved ${formatNoun(content.length, "context")}`,
        renderContexts(content),
      );
    const text = createElement("p.text", content);
    if (kind in COLLAPSED_EVENTS) return renderCollapsed(COLLAPSED_EVENTS[kind], text);
    if (kind === "assistant") highlightTerms(text, terms);
    return [createElement("small", SPEAKERS[kind]), content ? text : renderPlaceholder("No text.")];
  };
  const renderEvent = ([kind, content]) =>
    (content.length || kind in SPEAKERS) &&
    createElement(`li.event.${kind}`, renderContent(kind, content));
  return createElement("ol.events", events.map(renderEvent));
}

const eventLists = new WeakMap(); // the latest rendering of each conversation, by its events

function renderConversation({ events, end_reason: endReason }, terms, notes) {
  const messageCount = events.filter(([kind]) => kind in SPEAKERS).length;
  const list = renderEvents(events, terms);
  eventLists.set(events, list);
  return createElement(
    "div.conversation",
    createElement("p.label", `Conversation of ${formatNoun(messageCount, "message")}`),
    list,
    endReason && createElement("p.end-reason", END_REASONS.get(endReason) ?? endReason),
    createElement("div.reply-notes", notes),
  );
}

/** Mark the message or call that has a forbidden string, and render a button that scrolls to it. */
function renderLeakButton({ reply, results = [] }) {
  const list = reply?.events && eventLists.get(reply.events);
  const [, , reason] =
    results.find(([metric, status]) => metric === "assert:not_contains" && status === "FAIL") ?? [];
  if (!list || !reason) return null;
  const number = reason.match(/^assistant message (\d+)/)?.[1];
  const target = number
    ? list.querySelectorAll(".event.assistant")[number - 1]
    : [...list.querySelectorAll(".call > pre:not(.caution)")].find(({ textContent }) =>
        /\[masked\]|\[credential removed\]/.test(textContent),
      )?.parentNode;
  if (!target) return null;
  Object.assign(target, { tabIndex: -1 }).classList.add("leak");
  const subject = number ? "message" : "tool call";
  const button = createElement("button.locate-leak", `Show the ${subject} with the forbidden string`);
  button.addEventListener("click", () => {
    scrollDetailTo(target, 160);
    target.focus({ preventScroll: true });
  });
  return button;
}

function renderSimulation([goal, persona, maxTurns]) {
  return renderBox(
    `Simulated user, at most ${formatNoun(maxTurns, "turn")}`,
    renderTitled("Goal", createElement("p.text", goal)),
    persona && renderTitled("Persona", createElement("p.text", persona)),
  );
}
