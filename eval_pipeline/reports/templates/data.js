// Case data and filters. The index is parsed at load, and each block of details on first use.
// A row is one try of a case by one agent. The list has one entry for each case.

const [indexBlock, ...detailBlocks] = document.querySelectorAll(
  'script[type="application/json"]:not([id])',
);
const index = JSON.parse(indexBlock.textContent);
const hasSeveralAgents = index.agents.length > 1;
const hasSeveralTries = hasSeveralAgents || index.repeats > 1;
const rows = index.rows.map(
  (
    [name, agent, repeat, position, outcome, flags, tags, metrics, causes, preview, ms, usd],
    rowIndex,
  ) => ({
    name,
    agent: index.agents[agent],
    repeat,
    position,
    outcome,
    flags,
    tags,
    metrics,
    causes,
    preview,
    ms,
    usd,
    rowIndex,
  }),
);

function groupBy(items, getKey) {
  const groups = new Map();
  for (const item of items) {
    const key = getKey(item);
    if (!groups.get(key)?.push(item)) groups.set(key, [item]);
  }
  return groups;
}

/** The rows of each case, failures first. */
const rowsByCase = groupBy(rows, (row) => row.name);
const omittedDetailCount = rows.length - index.detailCount;

/** Return each agent's rows of the case `name`, in the order of the suite. */
function groupTriesByAgent(name) {
  const sorted = [...rowsByCase.get(name)].sort((a, b) => a.position - b.position);
  return groupBy(sorted, (row) => row.agent);
}

/** Return the row's label, as in the other reports: `agent/case #2`. */
function formatLabel(row, { withRepeat = true } = {}) {
  const suffix = withRepeat && index.repeats > 1 ? ` #${row.repeat}` : "";
  return `${hasSeveralAgents ? `${row.agent}/` : ""}${row.name}${suffix}`;
}

/** Return the rows that `label` names: a case, an agent's tries of it, or one try. */
function findRowsByLabel(label) {
  const hasLabel = (row) =>
    formatLabel(row) === label || formatLabel(row, { withRepeat: false }) === label;
  return rowsByCase.get(label) ?? rows.filter((row) => label.includes(row.name) && hasLabel(row));
}

const MAX_CACHED_BLOCKS = 8;
const cachedBlocks = new Map();

/** Return the row's details, or undefined if the page's size limit excluded them. */
function getDetail(row) {
  const blockIndex = Math.floor(row.rowIndex / index.casesPerBlock);
  if (!cachedBlocks.has(blockIndex)) {
    if (cachedBlocks.size === MAX_CACHED_BLOCKS) cachedBlocks.clear();
    cachedBlocks.set(blockIndex, JSON.parse(detailBlocks[blockIndex]?.textContent ?? "[]"));
  }
  return cachedBlocks.get(blockIndex)[row.rowIndex % index.casesPerBlock];
}

let earlierDetails = null;

/** Return the earlier try that a changed row is compared with, if the page has it. */
function getEarlier(row) {
  earlierDetails ??= JSON.parse($("earlier").textContent);
  return earlierDetails[row.position];
}

// The texts of each part of a detail that search covers. The page's own wording is left out.
const listCallTexts = (call) => [call.name, call.arguments, call.result, call.error];
const listEventTexts = ([kind, content]) =>
  kind === "calls" ? content.map(listCallTexts) : content;
const listResultTexts = ([, , reason, , votes = []]) => [reason, votes.map((vote) => vote[3])];
const listExpectedTexts = (expected = {}) => [
  [expected.contexts, expected.state, expected.details],
  [...(expected.notes ?? []), ...(expected.tools ?? [])].map(([, content]) => content),
  expected.phrases?.map(([, values]) => values.map(([text]) => text)),
  expected.calls?.flat().map(listCallTexts),
];
const listTurnTexts = ({ reply = {}, ...turn }) => [
  [turn.query, turn.attachments, turn.failure, turn.history?.map(listEventTexts)],
  [reply.text, reply.reasoning, reply.contexts, reply.details, reply.state, reply.trace_id],
  [reply.calls?.map(listCallTexts), reply.events?.map(listEventTexts)],
  [listExpectedTexts(turn.expected), turn.results?.map(listResultTexts)],
];

function buildSearchText(row) {
  const detail = getDetail(row);
  const texts = detail && [
    [detail.description, detail.simulation?.slice(0, 2), detail.turns.map(listTurnTexts)],
    [listExpectedTexts(detail.expected), detail.results?.map(listResultTexts)],
    [getEarlier(row)?.reasons, getEarlier(row)?.turns.map(listTurnTexts)],
  ];
  const parts = [formatLabel(row), row.tags, texts ?? row.preview];
  return foldText(parts.flat(Infinity).filter(Boolean).join("\0"));
}

const COMPARATORS = new Map([
  ["suite", (a, b) => a.position - b.position],
  ["slowest", (a, b) => b.ms - a.ms],
  ["costliest", (a, b) => b.usd - a.usd],
]);
const TIME_SLICE_MS = 30;

/** Return the matching rows, or null once `isStale()` is true. Yields to the event loop regularly. */
async function findRows(filters, isStale) {
  const { outcome, flag, agent, tag, name, reason } = filters;
  const metric = index.metrics.indexOf(filters.metric);
  const cause = index.causes.findIndex(([title]) => title === filters.cause);
  const terms = parseQuery(filters.q);
  const isMatch = (row) => {
    // With a metric filter, the outcome filter applies to that metric's outcome.
    const rowOutcome = filters.metric ? row.metrics[metric] : row.outcome;
    return (
      rowOutcome &&
      (!outcome || rowOutcome === outcome) &&
      (!flag || row.flags.includes(flag)) &&
      (!agent || row.agent === agent) &&
      (!tag || row.tags.includes(tag)) &&
      (!name || row.name === name) &&
      (!filters.sample || row.sampleRank < Number(filters.sample)) &&
      (!filters.cause || cause in row.causes) &&
      (!reason || row.causes[cause] === Number(reason)) &&
      terms.every((term) => (row.text ??= buildSearchText(row)).search(term) >= 0)
    );
  };
  const matchingRows = [];
  let pauseAt = performance.now() + TIME_SLICE_MS;
  for (const row of rows) {
    if (isMatch(row)) matchingRows.push(row);
    if (row.rowIndex % 64 === 63 && performance.now() > pauseAt) {
      await new Promise((resolve) => setTimeout(resolve));
      if (isStale()) return null;
      pauseAt = performance.now() + TIME_SLICE_MS;
    }
  }
  return COMPARATORS.has(filters.sort)
    ? matchingRows.sort(COMPARATORS.get(filters.sort))
    : matchingRows;
}
