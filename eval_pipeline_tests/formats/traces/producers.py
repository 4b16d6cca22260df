"""Runs real agent frameworks on scripted models, and writes their spans as OTLP JSON."""

import asyncio
import contextlib
import json


@contextlib.contextmanager
def open_tracer_provider(path):
    from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(FileSpanExporter(path)))
    try:
        yield provider
    finally:
        provider.shutdown()


def write_pydantic_ai_spans(path, include_content=True):
    """Write two conversations: one of two traces with a nested agent, one with a failed call."""
    from pydantic_ai import Agent, ModelRetry
    from pydantic_ai.capabilities import Instrumentation
    from pydantic_ai.messages import ModelResponse, TextPart, ThinkingPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.models.instrumented import InstrumentationSettings
    from pydantic_ai.usage import RequestUsage

    def build_agent(name, *steps):
        responses = iter(steps)

        async def respond(messages, info):
            usage = RequestUsage(input_tokens=100, output_tokens=10)
            return ModelResponse(next(responses), usage=usage)

        model = FunctionModel(respond, model_name="scripted")
        return Agent(model, name=name, capabilities=[Instrumentation(settings)])

    async def run_agents():
        billing = build_agent(
            "billing", [ToolCallPart("refund", {"order": 7})], [TextPart("Refund issued.")]
        )
        support = build_agent(
            "support",
            [ThinkingPart("Look it up."), ToolCallPart("get_order", {"order": 7})],
            [TextPart("Order 7 has shipped.")],
            [TextPart("One moment."), ToolCallPart("ask_billing", {"request": "Refund order 7"})],
            [TextPart("You have been refunded.")],
            [ToolCallPart("get_order", {"order": 0})],
            [TextPart("There is no order 0.")],
        )

        @billing.tool_plain
        async def refund(order: int) -> str:
            return "done"

        @support.tool_plain
        async def get_order(order: int) -> str:
            if not order:
                raise ModelRetry("no such order")
            return "shipped"

        @support.tool_plain
        async def ask_billing(request: str) -> str:
            return (await billing.run(request)).output

        first = await support.run("Where is order 7?", conversation_id="refund")
        await support.run("Refund it.", message_history=first.all_messages())
        await support.run("Where is order 0?", conversation_id="lookup")

    with open_tracer_provider(path) as provider:
        settings = InstrumentationSettings(
            tracer_provider=provider, include_content=include_content
        )
        asyncio.run(run_agents())


def write_pydantic_ai_approval_spans(path):
    """Write a conversation whose tool call is approved, and executed, in a second trace."""
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults
    from pydantic_ai.capabilities import Instrumentation
    from pydantic_ai.messages import ModelResponse, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.models.instrumented import InstrumentationSettings

    calls = [
        ToolCallPart("misspelt", {}),
        ToolCallPart("delete", {}, tool_call_id="pending"),
        ToolCallPart("final_result", {"response": [7]}),
    ]

    async def respond(messages, info):
        return ModelResponse([calls.pop(0)])

    async def run_agent(provider):
        agent = Agent(
            FunctionModel(respond),
            output_type=[list[int], DeferredToolRequests],
            capabilities=[Instrumentation(InstrumentationSettings(tracer_provider=provider))],
        )
        agent.tool_plain(name="delete", requires_approval=True)(lambda: "deleted")
        history = (await agent.run("Delete order 7.")).all_messages()
        approvals = DeferredToolResults(approvals={"pending": True})
        await agent.run(message_history=history, deferred_tool_results=approvals)

    with open_tracer_provider(path) as provider:
        asyncio.run(run_agent(provider))


def write_openai_agents_spans(path, api="responses", hide_content=False):
    """Write the conversations of `write_pydantic_ai_spans`. `api` is the model's wire format."""
    import agents
    import httpx
    from agents.testing import ScriptedModel, assistant_message, function_call
    from openai import AsyncOpenAI
    from openinference.instrumentation import TraceConfig, using_session
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    call_ids = (f"call_{number}" for number in range(100))

    def build_call(name, **arguments):
        return function_call(name, arguments, call_id=next(call_ids))

    def build_response_body(items):
        usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
        usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        output = [item.model_dump() for item in items]
        return {"id": "r", "model": "scripted", "output": output, "usage": usage, "tools": []}

    def build_chat_body(items):
        texts = [item.content[0].text for item in items if item.type == "message"]
        calls = [
            {"id": c.call_id, "type": "function", "function": c.model_dump(include=call_fields)}
            for c in items
            if c.type == "function_call"
        ]
        message = {"role": "assistant", "content": "".join(texts) or None, "tool_calls": calls}
        usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return {"id": "c", "model": "scripted", "choices": [choice], "usage": usage}

    call_fields = {"name", "arguments"}

    def build_model(*steps):
        if api == "scripted":
            usage = agents.Usage(requests=1, input_tokens=100, output_tokens=10, total_tokens=110)
            return ScriptedModel(steps, emit_traces=True, default_usage=usage)
        bodies = map(build_response_body if api == "responses" else build_chat_body, steps)
        transport = httpx.MockTransport(lambda _: httpx.Response(200, json=next(bodies)))
        client = AsyncOpenAI(
            api_key="unused",
            base_url="http://127.0.0.1/v1",
            http_client=httpx.AsyncClient(transport=transport),
        )
        model_type = (
            agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel
        )
        return model_type("scripted", client)

    @agents.function_tool
    async def refund(order: int) -> str:
        return "done"

    @agents.function_tool
    async def get_order(order: int) -> str:
        if not order:
            raise ValueError("no such order")
        return "shipped"

    async def run_agents():
        billing = agents.Agent(
            "billing",
            tools=[refund],
            model=build_model(
                [build_call("refund", order=7)], [assistant_message("Refund issued.")]
            ),
        )
        support = agents.Agent(
            "support",
            instructions="Help the customer.",
            tools=[get_order, billing.as_tool("ask_billing", "Asks billing.")],
            model=build_model(
                [build_call("get_order", order=7)],
                [assistant_message("Order 7 has shipped.")],
                [
                    assistant_message("One moment."),
                    build_call("ask_billing", input="Refund order 7"),
                ],
                [assistant_message("You have been refunded.")],
                [build_call("get_order", order=0)],
                [assistant_message("There is no order 0.")],
            ),
        )
        with using_session("refund"):
            first = await agents.Runner.run(support, "Where is order 7?")
            history = [*first.to_input_list(), {"role": "user", "content": "Refund it."}]
            await agents.Runner.run(support, json.loads(json.dumps(history)))
        with using_session("lookup"):
            await agents.Runner.run(support, "Where is order 0?")

    agents.set_trace_processors([])  # the default processor uploads traces to OpenAI
    instrumentor = OpenAIAgentsInstrumentor()
    config = TraceConfig(hide_inputs=hide_content, hide_outputs=hide_content)
    with open_tracer_provider(path) as provider:
        instrumentor.instrument(tracer_provider=provider, config=config)
        try:
            asyncio.run(run_agents())
        finally:
            instrumentor.uninstrument()
            agents.set_trace_processors([])
