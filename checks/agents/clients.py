"""A tool loop with each client, as its own manual writes one: `python clients.py NAME...` prints the final answers.

It imports nothing of the project, so it can run in another environment. Each function yields a blocking loop's answer,
and then a streamed one's.
"""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

MODEL = "m"
QUESTION = "When is high tide in Tromsø?"
TIDE = {"name": "high_tide", "description": "Tells the time of high tide."}
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}


def high_tide(port: str) -> str:
    """Tells the time of high tide."""
    return {"Tromsø": "noon"}[port]


def chat_loop(complete):
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": TIDE | {"parameters": PORT}}]
    while (message := complete(messages=messages, tools=tools).choices[0].message).tool_calls:
        messages.append(message)
        for call in message.tool_calls:
            result = high_tide(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


def responses_loop(create):
    tools = [{"type": "function", **TIDE, "parameters": PORT}]
    response = create(input=QUESTION, tools=tools)
    while calls := [item for item in response.output if item.type == "function_call"]:
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": high_tide(**json.loads(call.arguments))}
            for call in calls
        ]
        response = create(input=results, tools=tools, previous_response_id=response.id)
    return response.output_text


def openai_chat():
    from openai import OpenAI
    from openai.lib.streaming.chat import ChatCompletionStreamState

    completions = OpenAI().chat.completions

    def streamed(**fields):
        state = ChatCompletionStreamState()
        for chunk in completions.create(model=MODEL, stream=True, **fields):
            state.handle_chunk(chunk)
        return state.get_final_completion()

    yield chat_loop(lambda **fields: completions.create(model=MODEL, **fields))
    yield chat_loop(streamed)


def openai_responses():
    from openai import OpenAI

    responses = OpenAI().responses

    def streamed(**fields):
        with responses.stream(model=MODEL, **fields) as stream:
            return stream.get_final_response()

    yield responses_loop(lambda **fields: responses.create(model=MODEL, **fields))
    yield responses_loop(streamed)


def anthropic_messages():
    from anthropic import Anthropic, beta_tool

    for stream in (False, True):
        runner = Anthropic().beta.messages.tool_runner(
            model=MODEL,
            max_tokens=2048,
            thinking={"type": "enabled", "budget_tokens": 1024},
            tools=[beta_tool(high_tide)],
            messages=[{"role": "user", "content": QUESTION}],
            stream=stream,
        )
        yield runner.until_done().content[-1].text


def openai_agents():
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Pilot", instructions="Be brief.", model=MODEL, tools=[function_tool(high_tide)])

    async def both():
        blocking = await Runner.run(agent, QUESTION)
        streamed = Runner.run_streamed(agent, QUESTION)
        async for _ in streamed.stream_events():
            pass
        return blocking.final_output, streamed.final_output

    yield from asyncio.run(both())


def pydantic_ai_over(provider):
    from pydantic_ai import Agent

    agent = Agent(f"{provider}:{MODEL}", tools=[high_tide])

    async def drain(context, events):
        async for _ in events:
            pass

    async def both():
        return [(await agent.run(QUESTION, event_stream_handler=handler)).output for handler in (None, drain)]

    yield from asyncio.run(both())


def langchain_over(provider, **options):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    for streaming in (False, True):
        agent = create_agent(init_chat_model(f"{provider}:{MODEL}", streaming=streaming, **options), [high_tide])
        yield agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})["messages"][-1].text


def litellm_chat(provider):
    import litellm

    model = f"{provider}/{MODEL}"
    # Over Responses, it only imitates a stream for a model that it does not know.
    litellm.register_model({f"openai/{MODEL}": {"litellm_provider": "openai", "supports_native_streaming": True}})

    def streamed(**fields):
        return litellm.stream_chunk_builder(list(litellm.completion(model, stream=True, **fields)))

    yield chat_loop(lambda **fields: litellm.completion(model, **fields))
    yield chat_loop(streamed)


def codex():
    """It only streams. The settings after the provider's keep it from calling its makers."""
    Path("tide.txt").write_text("noon")
    Path(".codex").mkdir()
    Path(".codex/config.toml").write_text(f"""
        model = "{MODEL}"
        model_provider = "lapstrake"
        model_context_window = 131072
        check_for_update_on_startup = false
        analytics.enabled = false
        features = {{ plugins = false, apps = false }}

        [model_providers.lapstrake]
        name = "Lapstrake"
        base_url = "{os.environ["OPENAI_BASE_URL"]}"
        env_key = "OPENAI_API_KEY"
    """)
    command = [os.environ["CODEX"], "exec", "--skip-git-repo-check", QUESTION]
    yield subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=True).stdout


LOOPS = {
    "openai chat": openai_chat,
    "openai responses": openai_responses,
    "anthropic messages": anthropic_messages,
    "agents responses": openai_agents,
    "pydantic-ai chat": lambda: pydantic_ai_over("openai-chat"),
    "pydantic-ai responses": lambda: pydantic_ai_over("openai-responses"),
    "pydantic-ai messages": lambda: pydantic_ai_over("anthropic"),
    "langchain chat": lambda: langchain_over("openai"),
    "langchain responses": lambda: langchain_over("openai", use_responses_api=True),
    "langchain messages": lambda: langchain_over("anthropic"),
    "litellm chat": lambda: litellm_chat("openai"),
    "litellm responses": lambda: litellm_chat("openai/responses"),
    "litellm messages": lambda: litellm_chat("anthropic"),
    "codex responses": codex,
}

if __name__ == "__main__":
    print(json.dumps({name: list(LOOPS[name]()) for name in sys.argv[1:]}))
