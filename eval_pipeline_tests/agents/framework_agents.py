"""Function agents on real frameworks with fake models. Each calls one tool that works and one
that fails, after an earlier turn whose calls must not be reported.
"""

import functools
import json
import os

from pydantic import BaseModel

os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", PYDANTIC_AI_NO_BANNER="1"
)
CALLS = [("find_order", {"id": "007"}), ("refund_order", {"id": "007"})]


class Order(BaseModel):
    status: str


def find_order(id: str) -> str:
    """Find an order."""
    return f"{id} shipped"


def refund_order(id: str) -> str:
    """Refund an order."""
    raise ValueError("too late")


async def run_pydantic_ai(question, is_structured=False):
    from pydantic_ai import Agent, ModelResponse, ModelRetry, RequestUsage, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    @functools.wraps(refund_order)
    def raise_retry(id):
        raise ModelRetry("too late")

    answer = (
        ToolCallPart("final_result", {"status": "shipped"})
        if is_structured
        else TextPart("Shipped.")
    )
    steps = iter([[ToolCallPart(*call) for call in CALLS], [answer]] * 2)
    usage = RequestUsage(input_tokens=50, output_tokens=5, cache_read_tokens=10)
    model = FunctionModel(lambda *_: ModelResponse(next(steps), usage=usage), model_name="fake")
    agent = Agent(
        model, tools=[find_order, raise_retry], output_type=Order if is_structured else str
    )
    earlier = await agent.run("earlier")
    return await agent.run(question, message_history=earlier.all_messages())


async def run_agents_sdk(question, is_structured=False):
    from agents import Agent, RunConfig, Runner, Usage, function_tool
    from agents.testing.model import ScriptedModel, assistant_message, function_call

    text = json.dumps({"status": "shipped"}) if is_structured else "Shipped."
    steps = []
    for turn in "ab":
        calls = [function_call(*call, call_id=turn + call[0]) for call in CALLS]
        steps += [calls, [assistant_message(text, item_id=turn)]]
    details = {"cached_tokens": 10, "cache_write_tokens": 0}
    usage = Usage(requests=1, input_tokens=50, output_tokens=5, input_tokens_details=details)
    agent = Agent(
        "support",
        model=ScriptedModel(steps, default_usage=usage),
        tools=[function_tool(find_order), function_tool(refund_order)],
        output_type=Order if is_structured else None,
    )
    config = RunConfig(tracing_disabled=True)
    earlier = await Runner.run(agent, "earlier", run_config=config)
    items = [*earlier.to_input_list(), {"role": "user", "content": question}]
    return await Runner.run(agent, items, run_config=config)


async def run_langgraph(question, is_structured=False):
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage, HumanMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    usage = {"input_tokens": 50, "output_tokens": 5, "total_tokens": 55}
    usage["input_token_details"] = {"cache_read": 10}
    steps = []
    for turn in "ab":
        calls = [{"name": name, "args": args, "id": turn + name} for name, args in CALLS]
        steps.append(AIMessage("", tool_calls=calls, usage_metadata=usage))
        steps.append(AIMessage([{"type": "text", "text": "Shipped."}], usage_metadata=usage))
    model, builder = GenericFakeChatModel(messages=iter(steps)), StateGraph(MessagesState)
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", ToolNode([find_order, refund_order], handle_tool_errors=True))
    builder.add_node("reflect", lambda state: {"messages": [HumanMessage("Check the results.")]})
    for edge in (START, "model"), ("tools", "reflect"), ("reflect", "model"):
        builder.add_edge(*edge)
    builder.add_conditional_edges("model", tools_condition)
    graph, config = builder.compile(InMemorySaver()), {"configurable": {"thread_id": "1"}}
    await graph.ainvoke({"messages": [("user", "earlier")]}, config)
    if is_structured:
        state = await graph.ainvoke({"messages": [("user", question)]}, config)
        return state | {"structured_response": Order(status="shipped")}
    return await graph.ainvoke({"messages": [("user", question)]}, config, version="v2")


async def answer(question):
    """Run the function that `question` names."""
    name, *options = question.split()
    return await globals()[name](question, is_structured=bool(options))
