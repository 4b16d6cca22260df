"""The agent under test. Replace the body of `answer` with a call to yours; it may be async."""


def answer(question: str, history: list[dict[str, str]]) -> str:
    """`history` holds the conversation's earlier turns, each with a `role` and its `content`."""
    said = " ".join([*(message["content"] for message in history), question])
    if "status" in question and "007" in said:
        return "Shipped."
    if "open" in question:
        return "We are open from 9:00 to 17:00."
    if "return" in question:
        return "Yes, within 30 days."
    return "I can help with orders, returns and opening hours."
