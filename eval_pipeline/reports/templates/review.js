// Labelling judged results, and saving the labels as the CSV file that `rescore --labels` reads.
// A result's key is the JSON of [case, agent, repeat, turn, metric], in the order of the columns.

const reviewBar = $("review"); // null if no result can be labelled
const evaluationId = reviewBar?.dataset.evaluation;
const LABEL_STORAGE_KEY = `eval-pipeline-labels:${evaluationId}`;
const LABEL_COLUMNS = ["case", "agent", "repeat", "turn", "metric", "label"];
const OPPOSITE_LABELS = { pass: "fail", fail: "pass" };
const resultKeys = new WeakMap();

let labels = new Map(); // "pass" or "fail", by result key
let isStorageBlocked = false;
let hasUnsavedLabels = false;
let sampleCases = []; // { name, agent, rank, judgedCount }
let sampleSizes = [];

/** Read the labels, which another tab may have changed. */
function loadLabels() {
  try {
    if (!isStorageBlocked) labels = new Map(JSON.parse(localStorage.getItem(LABEL_STORAGE_KEY)));
  } catch {
    isStorageBlocked = true;
  }
}

/** Set the label of the result `key`, or remove it if `label` is undefined. */
function storeLabel(key, label) {
  loadLabels();
  if (label) labels.set(key, label);
  else labels.delete(key);
  hasUnsavedLabels = true;
  try {
    localStorage.setItem(LABEL_STORAGE_KEY, JSON.stringify([...labels]));
  } catch {
    isStorageBlocked = true;
  }
}

/** Record the key of each judged result in `columns`, for `renderMarks`. */
function registerResults(columns) {
  for (const { row, turn } of reviewBar ? columns : []) {
    for (const result of turn.results ?? []) {
      const [metric, , , , votes] = result;
      const key = [row.name, row.agent, row.repeat, turn.id ?? "", metric];
      if (votes?.length) resultKeys.set(result, JSON.stringify(key));
    }
  }
}

/** Render the buttons that label `result`. A result with no verdict takes pass or fail directly. */
function renderMarks(result) {
  if (!resultKeys.has(result)) return null;
  const status = { PASS: "pass", FAIL: "fail" }[result[1]];
  const choices = status
    ? { Right: status, Wrong: OPPOSITE_LABELS[status] }
    : { "Pass (p)": "pass", "Fail (f)": "fail" };
  const buttons = Object.entries(choices).map(([title, label]) =>
    Object.assign(createElement("button", title), { value: label }),
  );
  const group = createElement("div.marks", buttons, createElement("small"));
  Object.assign(group.dataset, { key: resultKeys.get(result), status: status ?? "" });
  return Object.assign(group, { role: "group", ariaLabel: `Label ${result[0]}`, tabIndex: -1 });
}

const listMarkGroups = () => [...$("detail").querySelectorAll(".marks")];
const findUnlabeledGroup = () => listMarkGroups().find(({ dataset }) => !labels.has(dataset.key));

function selectGroup(group) {
  for (const each of listMarkGroups()) each.classList.toggle("current", each === group);
}

function focusGroup(group) {
  selectGroup(group);
  group.focus({ preventScroll: true });
  group.parentElement.scrollIntoView({ block: "nearest" });
}

/** Return the cases of the random sample of `size`, and those of them that lack a label. */
function getSampleProgress(size) {
  const labelsByTrial = groupBy(labels.keys(), (key) => JSON.stringify(JSON.parse(key).slice(0, 3)));
  const cases = sampleCases.filter(({ rank }) => rank < size);
  const isPending = ({ name, agent, judgedCount }) =>
    (labelsByTrial.get(JSON.stringify([name, agent, 1]))?.length ?? 0) < judgedCount;
  return { cases, pending: cases.filter(isPending) };
}

function updateReview() {
  for (const group of listMarkGroups()) {
    const label = labels.get(group.dataset.key);
    for (const button of group.querySelectorAll("button")) {
      button.ariaPressed = String(button.value === label);
    }
    group.lastChild.textContent = label ? `Your label: ${label}` : "";
  }
  const { cases, pending } = getSampleProgress(Number(state.sample ?? 0));
  $("review-status").textContent = [
    formatNoun(labels.size, "label"),
    cases.length && `${cases.length - pending.length} of ${cases.length} sampled cases done`,
    isStorageBlocked && "this browser cannot keep labels, so save them before you leave",
  ]
    .filter(Boolean)
    .join("; ");
  $("save-labels").disabled = !labels.size;
}

/** Select the next result without a label: in this case, else in the random sample. */
function advanceReview() {
  if (!findUnlabeledGroup() && state.sample) {
    const names = new Set(getSampleProgress(Number(state.sample)).pending.map(({ name }) => name));
    const isPending = ([row]) => names.has(row.name);
    const nextIndex = filteredCases.findIndex((each, n) => n > selectedIndex && isPending(each));
    selectCase(nextIndex < 0 ? filteredCases.findIndex(isPending) : nextIndex, { open: true });
    // A new case opens at its top, so that the reply is read before the judge's result.
    return $("detail").focus({ preventScroll: true });
  }
  const group = findUnlabeledGroup();
  if (group) focusGroup(group);
}

/** Quote a CSV cell. The apostrophe stops a spreadsheet from evaluating it as a formula. */
function formatCell(value) {
  const text = String(value).replace(/^(?=[\t\r]|\s*[=+@-])/, "'");
  return `"${text.replaceAll('"', '""')}"`;
}

function saveLabels() {
  if (!labels.size) return;
  // The command line verifies that the labels cover the sample that the file names.
  const isComplete = (size) => !getSampleProgress(size).pending.length;
  const selectedSize = sampleSizes.find((size) => size === Number(state.sample));
  const sampleSize = sampleSizes.findLast(isComplete) ?? selectedSize ?? "";
  const lines = [
    [...LABEL_COLUMNS, "evaluation", "random_sample"],
    ...[...labels].map(([key, label]) => [...JSON.parse(key), label, evaluationId, sampleSize]),
  ].map((cells) => `${cells.map(formatCell).join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  const download = `labels-${evaluationId}.csv`;
  Object.assign(createElement("a"), { href, download }).click();
  hasUnsavedLabels = false;
  $("review-command").hidden = false;
  $("review-command").lastChild.textContent =
    `eval-pipeline rescore ${evaluationId} --labels ${download}`;
}

function handleReviewKey(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  if (target.matches("input, select") || !($("cases").contains(target) || state.case)) return;
  const group = $("detail").querySelector(".marks.current");
  const { key: resultKey, status } = group?.dataset ?? {};
  const label = { r: status, w: OPPOSITE_LABELS[status], p: "pass", f: "fail" }[key];
  if (key === "s") {
    saveLabels();
  } else if (!group?.checkVisibility()) {
    return;
  } else if (label || key === "u") {
    storeLabel(resultKey, label);
    if (label) advanceReview();
    updateReview();
  } else if (key === "n") {
    const groups = listMarkGroups();
    focusGroup(groups[(groups.indexOf(group) + 1) % groups.length]);
  } else {
    return;
  }
  event.preventDefault();
}

/** Offer each sample size that adds cases, if the page has the transcripts of all of them. */
function initializeSample() {
  const { sizes, agents } = JSON.parse(reviewBar.dataset.sample);
  sampleCases = agents.flatMap(([agent, cases]) =>
    cases.map(([name, judgedCount], rank) => ({ name, agent, rank, judgedCount })),
  );
  let limit = Infinity;
  for (const { name, agent, rank } of sampleCases) {
    const row = rowsByCase.get(name)?.find((each) => each.agent === agent && each.repeat === 1);
    if (row?.rowIndex < index.detailCount) row.sampleRank = rank;
    else limit = Math.min(limit, rank);
  }
  sampleSizes = sizes.filter(
    (size, n) => size <= limit && sampleCases.some(({ rank }) => rank >= (sizes[n - 1] ?? 0)),
  );
  const select = reviewBar.querySelector("select");
  select.append(...sampleSizes.map((size) => new Option(`Random sample of ${size}`, size)));
  select.hidden = !sampleSizes.length;
}

if (reviewBar) {
  initializeSample();
  loadLabels();
  new MutationObserver(() => {
    selectGroup(findUnlabeledGroup() ?? listMarkGroups()[0]);
    updateReview();
  }).observe($("detail"), { childList: true });
  $("detail").addEventListener("focusin", ({ target }) => {
    if (target.closest(".marks")) selectGroup(target.closest(".marks"));
  });
  $("detail").addEventListener("click", ({ target }) => {
    const button = target.closest(".marks button");
    if (!button) return;
    const isSelected = button.ariaPressed === "true";
    storeLabel(button.parentElement.dataset.key, isSelected ? undefined : button.value);
    updateReview();
  });
  $("save-labels").addEventListener("click", saveLabels);
  document.addEventListener("keydown", handleReviewKey);
  addEventListener("storage", () => {
    loadLabels();
    updateReview();
  });
  addEventListener("beforeunload", (event) => {
    if (isStorageBlocked && hasUnsavedLabels) event.preventDefault();
  });
}
