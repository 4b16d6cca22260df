// Differences between two texts or lists, by Myers' algorithm with a limit on its steps.

const MAX_DIFF_STEPS = 500_000;
const UNSPACED_SCRIPTS = "Han Hiragana Katakana Thai Lao Khmer Myanmar Tibetan"
  .split(" ")
  .map((script) => `\\p{scx=${script}}`)
  .join("");
// A mask, a number, a word of a script with spaces, or one character with its combining marks.
const WORD_TOKEN = new RegExp(
  "\\[masked\\]|\\d+(?:[.,]\\d+)+|" +
    `(?:(?![${UNSPACED_SCRIPTS}])[\\p{L}\\p{N}_]\\p{M}*)+|` +
    "\\p{RI}{2}|\\S(?:[\\p{M}\\p{Emoji_Modifier}]|\\u200d\\p{Extended_Pictographic})*",
  "gu",
);
const SENTENCE_TOKEN = /\S[^\n.!?\u3002]*[.!?\u3002]?/gu;

/** Return the index pairs of a longest common subsequence, or null after `MAX_DIFF_STEPS`. */
function findCommonIndexes(before, after) {
  const frontiers = []; // for each edit distance, the furthest index in `before` on each diagonal
  const isInsertion = (previous, n) =>
    n === 0 || (n < previous.length && previous[n - 1] < previous[n]);
  const getStart = (previous, n) =>
    isInsertion(previous, n) ? (previous[n] ?? 0) : previous[n - 1] + 1;
  let stepCount = 0;
  for (let distance = 0; stepCount <= MAX_DIFF_STEPS; distance++) {
    const previous = frontiers.at(-1) ?? [];
    const frontier = new Int32Array(distance + 1);
    frontiers.push(frontier);
    for (let n = 0; n <= distance; n++) {
      const diagonal = 2 * n - distance;
      const start = getStart(previous, n);
      let x = start;
      const end = Math.min(before.length, after.length + diagonal);
      while (x < end && before[x] === after[x - diagonal]) x++;
      frontier[n] = x;
      stepCount += 1 + x - start;
      if (x < before.length || x - diagonal < after.length) continue;
      const pairs = [];
      for (let d = distance, m = n; d >= 0; d--) {
        const earlier = frontiers[d - 1] ?? [];
        const first = getStart(earlier, m);
        for (let i = frontiers[d][m] - 1; i >= first; i--) pairs.push([i, i - 2 * m + d]);
        if (!isInsertion(earlier, m)) m--;
      }
      return pairs.reverse();
    }
  }
  return null;
}

/** Return the [start, end] range of each run of `tokens` whose indexes are not in `commonIndexes`. */
function listChangedRanges(tokens, commonIndexes) {
  const ranges = [];
  for (const [n, token] of tokens.entries()) {
    if (commonIndexes.has(n)) continue;
    const end = token.index + token[0].length;
    if (n > 0 && !commonIndexes.has(n - 1)) ranges.at(-1)[1] = end;
    else ranges.push([token.index, end]);
  }
  return ranges;
}

/**
 * Return the changed ranges of `before` and of `after`. Whitespace is ignored. Texts with too many
 * changed words are compared by sentence, and if that also exceeds the limit, marked entirely.
 */
function diffTexts(before, after) {
  for (const pattern of [WORD_TOKEN, SENTENCE_TOKEN]) {
    const sides = [before, after].map((text) => [...text.matchAll(pattern)]);
    const pairs = findCommonIndexes(...sides.map((tokens) => tokens.map(([token]) => token)));
    if (pairs) {
      return sides.map((tokens, side) =>
        listChangedRanges(tokens, new Set(pairs.map((pair) => pair[side]))),
      );
    }
  }
  return [[[0, before.length]], [[0, after.length]]];
}
