// DOM helpers, the theme switch and copy buttons. Strings are inserted only as text nodes: the
// Content Security Policy blocks HTML injection.

const $ = (id) => document.getElementById(id);

// Control characters are invisible, and bidirectional overrides reorder the surrounding text.
const CONTROL_CHARACTERS = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

function escapeControls(text) {
  const formatCode = (character) => character.charCodeAt(0).toString(16).padStart(4, "0");
  return text.replace(CONTROL_CHARACTERS, (character) => `\\u${formatCode(character)}`);
}

/** `createElement("p.quiet", "text", child, [more])`. Falsy children are skipped. */
function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const nodes = children.flat(Infinity).filter(Boolean);
  for (const node of nodes) {
    if (typeof node !== "string") element.append(node);
    else if (nodes.length > 1) element.append(createIsolate(escapeControls(node)));
    else setDirectedText(element, escapeControls(node));
  }
  return element;
}

const formatCount = (number) => number.toLocaleString("en");
const formatNoun = (count, noun, plural = `${noun}s`) =>
  `${formatCount(count)} ${count === 1 ? noun : plural}`;

const renderPlaceholder = (text) => createElement("p.quiet", text);
const renderTitled = (title, content) =>
  createElement("div", createElement("small", title), content);
const renderCollapsed = (title, content) =>
  createElement("details", createElement("summary", title), content);
const renderBox = (label, ...children) =>
  createElement("div", createElement("p.label", label), createElement("div.box", children));

/** Render each flag that any of `flaggedRows` has. */
function renderFlags(flaggedRows) {
  const flags = new Set(flaggedRows.flatMap((row) => row.flags));
  if (flags.has("newly failing")) flags.delete("regressed");
  if (flags.has("newly passing")) flags.delete("improved");
  return [...flags].map((flag) => createElement(`span.flag.${flag.replace(" ", "-")}`, flag));
}

document.documentElement.classList.add("live");

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function isDark() {
  const { theme } = document.documentElement.dataset;
  return theme ? theme === "dark" : prefersDark.matches;
}

function updateThemeButton() {
  $("theme").textContent = isDark() ? "Light" : "Dark";
}

updateThemeButton();
prefersDark.addEventListener("change", updateThemeButton);
$("theme").addEventListener("click", () => {
  const theme = isDark() ? "light" : "dark";
  document.documentElement.dataset.theme = theme;
  updateThemeButton();
  try {
    localStorage.setItem("eval-pipeline-theme", theme); // read by theme.js
  } catch {} // a sandboxed page has no access to storage
});

for (const button of document.querySelectorAll(".copy")) {
  button.addEventListener("click", async () => {
    const command = button.previousElementSibling;
    getSelection().selectAllChildren(command);
    try {
      await navigator.clipboard.writeText(command.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected"; // pages served over plain HTTP have no clipboard API
    }
  });
}
