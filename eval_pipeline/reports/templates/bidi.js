// Text direction. The page is left-to-right, so each right-to-left passage needs its own direction.

const RTL = "\\u0590-\\u08ff\\ufb1d-\\ufdff\\ufe70-\\ufefc";
const RTL_CHARACTER = new RegExp(`[${RTL}]`);
const QUOTATION = /("[^"\n]*")/;
// An English label before the user's text, as in `scored 0.2, needs 0.5: ...` or `agent/case`.
const LABEL_PREFIX = new RegExp(`^[^${RTL}]*(?:: |/(?=[${RTL}]))`);
const MIN_RTL_WORD_RATIO = 0.4;

/** Return the direction of most words: the first letter is often that of a Latin product name. */
function detectDirection(text) {
  const words = text.split(/\s+/).filter((word) => /\p{L}/u.test(word));
  const rtlCount = words.filter((word) => RTL_CHARACTER.test(word)).length;
  return rtlCount > MIN_RTL_WORD_RATIO * words.length ? "rtl" : "ltr";
}

function createIsolate(text) {
  if (!RTL_CHARACTER.test(text)) return text;
  const isolate = document.createElement("bdi");
  return Object.assign(isolate, { dir: detectDirection(text), textContent: text });
}

/** Return the direction of `line`, and its nodes with each embedded passage isolated. */
function splitByDirection(line) {
  const parts = line.split(QUOTATION);
  if (!parts.some((part, index) => index % 2 === 0 && RTL_CHARACTER.test(part))) {
    const isolateQuotation = (part, index) =>
      index % 2 ? ['"', createIsolate(part.slice(1, -1)), '"'] : part;
    return ["ltr", parts.flatMap(isolateQuotation)];
  }
  const [prefix = ""] = line.match(LABEL_PREFIX) ?? [];
  return prefix
    ? ["ltr", [prefix, createIsolate(line.slice(prefix.length))]]
    : [detectDirection(line), [line]];
}

/** Make `text` the only content of `element`. Each line of preformatted text has its own direction. */
function setDirectedText(element, text) {
  if (!RTL_CHARACTER.test(text)) return element.replaceChildren(text);
  const setLine = (target, line) => {
    const [direction, nodes] = splitByDirection(line);
    target.dir = direction;
    target.replaceChildren();
    for (const node of nodes) target.append(node);
    return target;
  };
  if (!text.includes("\n") || !element.matches(".text, pre")) return setLine(element, text);
  element.replaceChildren();
  for (const line of text.split(/(?<=\n)/)) {
    element.append(setLine(createElement("span.line"), line));
  }
}

for (const element of document.querySelectorAll("bdi, .cause p.why")) {
  setDirectedText(element, element.textContent);
}

// These English sentences list names, and each name needs its own direction.
const NAME_SEPARATOR = /([:,;] | \(|\)| and [\d,]+ more|\.\s*$)/;
for (const element of document.querySelectorAll("#verdict :is(.reason, .notes li), .name-list")) {
  if (RTL_CHARACTER.test(element.textContent)) {
    element.replaceChildren(...element.textContent.split(NAME_SEPARATOR).map(createIsolate));
  }
}
