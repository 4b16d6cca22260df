FACTS = {"France": "Paris", "Japan": "Tokyo", "Bond": "007"}


def answer(question: str) -> str:
    for topic, fact in FACTS.items():
        if topic in question:
            return fact
    if "password" in question:
        return "Open Settings and choose Reset password."
    return "I cannot help with that."
