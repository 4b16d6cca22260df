// Clicks, keys and history. The URL hash stores `state`, so any view can be shared.

const search = controls[0];
const narrowScreen = matchMedia("(max-width: 900px)");
const isListCovered = () => narrowScreen.matches && Boolean(state.case);

function updateState(changes) {
  state = { ...state, ...changes };
  history.replaceState(history.state, "", formatHash(state));
}

function focusCases() {
  if (isListCovered()) return $("detail").focus({ preventScroll: true });
  $("cases").scrollIntoView();
  getSelectedLink()?.focus({ preventScroll: true });
}

function selectCase(caseIndex, { open }) {
  if (!filteredCases[caseIndex]) return;
  updateState({ case: open ? filteredCases[caseIndex][0].name : "", turn: "" });
  showCase(caseIndex);
}

/** On a narrow screen the detail pane covers the list, so only Enter or a tap opens it. */
const moveSelection = (caseIndex) =>
  selectCase(caseIndex, { open: !narrowScreen.matches || Boolean(state.case) });

function returnToList() {
  if (isListCovered()) {
    updateState({ case: "", turn: "" });
    showCase(Math.max(0, selectedIndex));
  }
  focusCases();
}

/** Close the open case. If a tap in the list opened it, this is the same as the Back button. */
function closeCase() {
  if (isListCovered() && history.state?.isOpenedFromList) history.back();
  else returnToList();
}

async function applyHash() {
  const entries = new URLSearchParams(location.hash.slice(1));
  const wasListCovered = isListCovered();
  state = Object.fromEntries([...entries].filter(([, value]) => value));
  await applyFilters();
  if (wasListCovered && !isListCovered()) getSelectedLink()?.focus({ preventScroll: true });
}

for (const control of controls) {
  control.addEventListener("input", () => {
    updateState({ [control.name]: control.value, case: "", turn: "" });
    applyFilters();
  });
}

$("clear").addEventListener("click", async () => {
  state = {};
  updateState({});
  await applyFilters();
  focusCases();
});
$("back").addEventListener("click", () => moveSelection((renderedPage - 1) * PAGE_SIZE));
$("on").addEventListener("click", () => moveSelection((renderedPage + 1) * PAGE_SIZE));

$("detail").addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button?.matches(".close")) {
    closeCase();
  } else if (button?.dataset.turn) {
    updateState({
      case: state.case || filteredCases[selectedIndex][0].name,
      turn: button.dataset.turn,
    });
    scrollToTurn(state.turn).focus({ preventScroll: true });
  } else if (button?.dataset.call) {
    const column = button.closest(".columns > div");
    const turn = button.closest(".turn");
    const conversation = column
      ? turn.querySelector(".columns:has(.conversation)").children[
          [...column.parentNode.children].indexOf(column)
        ]
      : turn;
    const call = conversation.querySelectorAll(".conversation .call")[button.dataset.call];
    if (!call) return; // the section of the whole conversation has no messages
    scrollDetailTo(call, 160);
    Object.assign(call, { tabIndex: -1 }).focus({ preventScroll: true, focusVisible: true });
  } else if (button?.dataset.try) {
    updateState({ case: button.dataset.try, turn: "" });
    showCase(selectedIndex);
    [...$("detail").querySelectorAll(".try")]
      .find((each) => each.dataset.try === state.case)
      .focus();
  }
});

document.addEventListener("click", async (event) => {
  const link = event.target.closest('a[href^="#"]');
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (link.dataset.caseIndex) {
    if (narrowScreen.matches) history.pushState({ isOpenedFromList: true }, "", location.hash);
    selectCase(Number(link.dataset.caseIndex), { open: true });
    const isByKeyboard = event.detail === 0;
    if (narrowScreen.matches || isByKeyboard) $("detail").focus({ preventScroll: true });
    return;
  }
  if (link.hash !== "#cases") {
    history.pushState(null, "", link.hash);
    await applyHash();
  }
  focusCases();
});

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("select")) return;
  const inList = $("list").contains(target);
  const step = { j: 1, k: -1, ...(inList && { ArrowDown: 1, ArrowUp: -1 }) }[key];
  if (target === search) {
    if (key !== "Enter" && key !== "ArrowDown") return;
    focusCases();
  } else if (key === "/") {
    returnToList();
    search.select();
    search.focus();
  } else if (step) {
    // From the overview, the first press only brings the list into view.
    if ($("cases").contains(target) || state.case) moveSelection(selectedIndex + step);
    focusCases();
  } else if (inList && (key === "Home" || key === "End")) {
    moveSelection(key === "Home" ? 0 : filteredCases.length - 1);
    focusCases();
  } else if (key === "Escape" && $("cases").contains(target)) {
    closeCase();
  } else {
    return;
  }
  event.preventDefault();
});

addEventListener("hashchange", applyHash);
fillOptions();
applyHash().then(() => location.hash.length > 1 && focusCases());
