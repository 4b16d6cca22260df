// Titles for cases whose long names start alike. A title omits the words that they have in common.

const SHARED_PREFIX_LENGTH = 40;
const GENERATED_NAME = /\.\.\. [0-9a-f]{6}( \(\d+\))?$/; // a truncated question and its hash
const MAX_COMPARED_CASES = 8;
const MAX_COMPARED_LENGTH = 20000;
const CONTEXT_TOKENS = 5;
const MAX_TITLE_LENGTH = 140;

const getNamePrefix = (name) => name.slice(0, SHARED_PREFIX_LENGTH);
const namesByPrefix = groupBy(
  [...rowsByCase.keys()].filter((name) => name.length > SHARED_PREFIX_LENGTH),
  getNamePrefix,
);
const tokensByName = new Map();

/** Return the words, separators and CJK characters of the text that `name` was made from. */
function tokenizeCase(name) {
  if (!tokensByName.has(name)) {
    const query = GENERATED_NAME.test(name) && getDetail(rowsByCase.get(name)[0])?.turns[0].query;
    const text = (query || name).slice(0, MAX_COMPARED_LENGTH).replace(/\s+/g, " ");
    const tokens = text.match(/[\u2e80-\u9fff]|[\p{L}\p{M}\p{N}]{1,30}|./gu);
    // A token counts as shared only if the two before it are the same too.
    const keys = tokens.map((_, end) => tokens.slice(Math.max(0, end - 2), end + 1).join(""));
    tokensByName.set(name, { tokens, keys, keySet: new Set(keys) });
  }
  return tokensByName.get(name);
}

/** Return `name`, or if other names start like it, the parts of its text that differ. */
function formatTitle(name) {
  const similarNames = namesByPrefix.get(getNamePrefix(name)) ?? [];
  const others = similarNames.slice(0, MAX_COMPARED_CASES).filter((other) => other !== name);
  if (!others.length) return name;
  const { tokens, keys } = tokenizeCase(name);
  const keySets = others.map((other) => tokenizeCase(other).keySet);
  const differs = keys.map((key) => keySets.some((keySet) => !keySet.has(key)));
  if (!differs.includes(true)) return name;
  differs[differs.length - 1] ||= differs.slice(-CONTEXT_TOKENS).includes(true);
  let title = "";
  for (const [position, token] of tokens.entries()) {
    const isKept =
      position < CONTEXT_TOKENS || differs.slice(position, position + CONTEXT_TOKENS).includes(true);
    title += isKept ? token : title.endsWith("… ") ? "" : " … ";
    if (title.length > MAX_TITLE_LENGTH) return `${title}…`;
  }
  return title.replace(/ +/g, " ").trim();
}

for (const element of document.querySelectorAll("[data-label]")) {
  const [row] =
    element.dataset.label.length > SHARED_PREFIX_LENGTH
      ? findRowsByLabel(element.dataset.label)
      : [];
  if (row) {
    const prefix = row.name === element.dataset.label ? "" : `${row.agent}/`;
    setDirectedText(element, escapeControls(prefix + formatTitle(row.name)));
  }
}
