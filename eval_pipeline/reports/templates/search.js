// Search terms: parsing, folding and highlighting.

const MAX_HIGHLIGHTS = 200; // in one element
const IGNORED_CHARACTERS = /[\u0300-\u036f\u064b-\u065f\u0640\p{Default_Ignorable_Code_Point}]/gu;

/** Fold letter case, width, accents and kinds of quote and hyphen. No rule depends on context. */
function foldText(text) {
  if (!/[^\0-\x7f]/.test(text)) return text.toLowerCase();
  return text
    .normalize("NFKD")
    .toLowerCase()
    .replace(IGNORED_CHARACTERS, "")
    .replace(/[\u02bc\u2018-\u201b\u2032]/g, "'")
    .replace(/[\xab\xbb\u201c-\u201f\u300c-\u300f]/g, '"')
    .replace(/[\u2010-\u2015\u2212]/g, "-")
    .replace(/\u03c2/g, "\u03c3");
}

function compileTerm(text) {
  const escaped = foldText(text).replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  return escaped.trim() && new RegExp(escaped.trim().replace(/\s+/g, "\\s+"), "g");
}

/** Return a pattern for each word and quoted phrase of `query`, to be applied to folded text. */
function parseQuery(query = "") {
  const tokens = [...foldText(query).matchAll(/"([^"]*)"?|\S+/g)];
  return tokens.map(([word, phrase]) => compileTerm(phrase ?? word)).filter(Boolean);
}

/** Return the sorted [start, end] ranges of `text` whose folded form matches one of `terms`. */
function findRanges(text, terms) {
  const folded = foldText(text);
  const ranges = [];
  for (const term of terms) {
    let count = 0;
    for (const { index, 0: match } of folded.matchAll(term)) {
      ranges.push([index, index + match.length]);
      if (++count === MAX_HIGHLIGHTS) break;
    }
  }
  if (!ranges.length) return ranges;
  const starts = [];
  const ends = [];
  let offset = 0;
  for (const character of text) {
    for (let count = foldText(character).length; count > 0; count--) {
      starts.push(offset);
      ends.push(offset + character.length);
    }
    offset += character.length;
  }
  return ranges.map(([start, end]) => [starts[start], ends[end - 1]]).sort(([a], [b]) => a - b);
}

/** Wrap each match of `terms` in `element` in a new `selector` element, and return `element`. */
const highlightTerms = (element, terms, selector = "mark") =>
  wrapRanges(element, findRanges(element.textContent, terms), selector);

/** Wrap the sorted [start, end] `ranges` of the text of `element`, and return `element`. */
function wrapRanges(element, ranges, selector) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (ranges.length && walker.nextNode()) nodes.push(walker.currentNode);
  let offset = 0; // of `node` in the element's text
  for (let node of nodes) {
    const nodeEnd = offset + node.length;
    for (const range of ranges) {
      const [start, end] = [Math.max(range[0], offset), Math.min(range[1], nodeEnd)];
      if (start >= end) continue;
      const matched = node.splitText(start - offset);
      node = matched.splitText(end - start);
      offset = end;
      const mark = createElement(selector);
      matched.replaceWith(mark);
      mark.append(matched);
    }
    offset = nodeEnd;
  }
  return element;
}

/** Highlight `terms` in the case data under `root`, expand what hides them, and return the first. */
function revealMatches(root, terms) {
  if (!terms.length) return null;
  for (const element of root.querySelectorAll("h3, .text, pre, code, .phrase")) {
    highlightTerms(element, terms, "mark.hit");
  }
  for (const details of root.querySelectorAll("details:has(.hit)")) details.open = true;
  const hits = [...root.querySelectorAll(".hit")];
  return hits.find((hit) => !hit.closest("header, nav")) ?? null;
}
