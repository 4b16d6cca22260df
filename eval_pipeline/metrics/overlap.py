"""Count the n-grams and subsequences that two token lists share."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, count

import numpy

Tokens = Sequence[str]


def count_ngrams(tokens: Tokens, n: int) -> int:
    return max(0, len(tokens) - n + 1)


def count_summary_lcs_tokens(reference: Sequence[Tokens], response: Sequence[Tokens]) -> int:
    """Return the number of matching tokens for summary-level ROUGE-L.

    A reference token matches if it is in the longest common subsequence of its line and any
    response line. It counts at most as often as it occurs in the response.
    """
    matched_tokens: Counter[str] = Counter()
    for line in reference:
        position_masks: dict[str, int] = {}
        for index, token in enumerate(line):
            position_masks[token] = position_masks.get(token, 0) | 1 << index
        matched = {
            index for other in response for index in _iter_lcs_indexes(line, position_masks, other)
        }
        matched_tokens.update(line[index] for index in matched)
    return (matched_tokens & Counter(chain.from_iterable(response))).total()


def count_shared_ngrams(pairs: Sequence[tuple[Tokens, Tokens]], max_order: int) -> list[list[int]]:
    """Return, for each pair, the clipped count of shared n-grams for n from 1 to `max_order`.

    All pairs are counted in one pass. Equal n-grams within a pair get the same id, and that id
    combined with the next token identifies the (n+1)-gram. Only shared n-grams are extended.
    """
    if not pairs:
        return []
    texts = list(chain(*pairs))
    lengths = list(map(len, texts))
    total, token_ids = sum(lengths), dict[str, int]()
    tokens = numpy.fromiter(map(token_ids.setdefault, chain(*texts), count()), "int64", total)
    text, end = numpy.repeat([range(len(texts)), numpy.cumsum(lengths)], lengths, axis=1)
    starts, ngrams, shared = numpy.arange(total), text >> 1, []
    for offset in range(max_order):
        is_in_bounds = starts + offset < end[starts]
        starts = starts[is_in_bounds]
        extended = ngrams[is_in_bounds] * total + tokens[starts + offset]
        distinct, ngrams = numpy.unique(extended, return_inverse=True)
        text_indexes = text[starts]
        counts = numpy.bincount(2 * ngrams + (text_indexes & 1), minlength=2 * len(distinct))
        clipped_counts = numpy.minimum(counts[::2], counts[1::2])
        pair = numpy.empty_like(distinct)
        pair[ngrams] = text_indexes >> 1
        shared.append(numpy.bincount(pair, clipped_counts, len(pairs)))
        is_shared = clipped_counts[ngrams] > 0
        starts, ngrams = starts[is_shared], ngrams[is_shared]
    by_pair: list[list[int]] = numpy.array(shared, int).T.tolist()
    return by_pair


def _iter_lcs_indexes(line: Tokens, position_masks: dict[str, int], other: Tokens) -> Iterator[int]:
    """Yield the indexes in `line` of the longest common subsequence that rouge-score selects.

    `position_masks` maps each token to a bit mask of its indexes in `line`. Each column of the
    dynamic programming table is one integer, with a 0 bit where the length increases.
    """
    columns = [ones := (1 << len(line)) - 1]
    for token in other:
        hits = columns[-1] & position_masks.get(token, 0)
        columns.append(((columns[-1] + hits) | (columns[-1] - hits)) & ones)
    row, column = len(line), len(other)
    while row and column:
        if line[row - 1] == other[column - 1]:
            row, column = row - 1, column - 1
            yield row
        elif columns[column] >> (row - 1) & 1:
            row -= 1
        else:
            column -= 1
