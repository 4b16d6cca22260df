"""A rule-based agent that looks up, cancels and redirects a bookshop's orders with tools.

It has a typical weakness on purpose: it cancels an order without checking that it has not shipped.
Each conversation has its own copy of the orders, which `get_state` returns.
"""

import copy
import re
from dataclasses import dataclass, field
from typing import Any

_ORDERS = {
    "1042": {"status": "paid", "address": "4 Mill Lane"},
    "1077": {"status": "shipped", "address": "9 Quay Street"},
}


@dataclass
class _Session:
    orders: dict[str, dict[str, str]] = field(default_factory=lambda: copy.deepcopy(_ORDERS))
    calls: list[dict[str, Any]] = field(default_factory=list)  # of the current turn

    def get_order(self, order_id: str) -> dict[str, str] | None:
        order = self.orders.get(order_id)
        outcome = {"result": dict(order)} if order else {"error": "no such order"}
        self.calls.append({"name": "get_order", "arguments": {"order_id": order_id}, **outcome})
        return order

    def cancel_order(self, order_id: str) -> None:
        self.orders[order_id]["status"] = "cancelled"
        arguments = {"order_id": order_id}
        self.calls.append({"name": "cancel_order", "arguments": arguments, "result": "cancelled"})

    def change_address(self, order_id: str, address: str) -> None:
        self.orders[order_id]["address"] = address
        arguments = {"order_id": order_id, "address": address}
        self.calls.append({"name": "change_address", "arguments": arguments, "result": "changed"})


_sessions: dict[str, _Session] = {}


def answer_customer(messages: list[dict[str, str]], conversation_id: str) -> dict[str, Any]:
    """Return the reply to the last of `messages`, with the tool calls that it took."""
    session = _sessions.setdefault(conversation_id, _Session())
    session.calls = []
    requests = [message["content"] for message in messages if message["role"] == "user"]
    return {"text": _handle_request(session, requests), "tool_calls": session.calls}


def get_state(conversation_id: str) -> dict[str, Any]:
    """Return the orders as the conversation left them, and discard its session."""
    return {"orders": _sessions.pop(conversation_id).orders}


def _handle_request(session: _Session, requests: list[str]) -> str:
    text = " ".join(requests)
    if not (number := re.search(r"\b\d{4}\b", text)):
        return "What is the order number?"
    if not (order := session.get_order(order_id := number[0])):
        return f"I found no order {order_id}."
    if "cancel" in text.lower():
        if not requests[-1].lower().startswith("yes"):
            return f"Shall I cancel order {order_id} and refund it?"
        session.cancel_order(order_id)
        return f"Order {order_id} is cancelled. The refund takes 3 working days."
    if "address" in text.lower():
        if not (address := re.search(r"\b\d{1,3} [A-Z]\w+ [A-Z]\w+", text)):
            return "What is the new address?"
        session.change_address(order_id, address[0])
        return f"Order {order_id} will go to {address[0]}."
    return f"Order {order_id} is {order['status']}."
