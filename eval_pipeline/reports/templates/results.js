// A metric's result, with the vote of each judge.

const listPassedResults = ({ results = [] }) => results.filter(([, status]) => status === "PASS");
const listUnpassedResults = ({ results = [] }) => results.filter(([, status]) => status !== "PASS");

function isDisputed([, , , , votes = []]) {
  const statuses = votes.map(([, , status]) => status);
  return statuses.includes("PASS") && statuses.includes("FAIL");
}

function renderVote([judge, score, status, reason]) {
  const label = createElement(
    `span.judge.${status}`,
    createElement("b", score || "no score"),
    " ",
    judge,
  );
  return createElement("li", label, createElement("p.text", reason));
}

function renderResult(result) {
  const [metric, status, reason, summary, votes = []] = result;
  return createElement(
    `li.result.${status}`,
    createElement(
      "header",
      createElement("i.icon"),
      createElement("b", metric),
      isDisputed(result) && createElement("span.flag.disputed", "disputed"),
      createElement("span.status", status),
    ),
    summary && createElement("p.summary", summary),
    reason && createElement("p.text", reason),
    votes.length && createElement("ul.votes", votes.map(renderVote)),
    renderMarks(result),
  );
}

const renderResults = (results) => results.length && createElement("ul", results.map(renderResult));
