"""Agent libraries at their defaults but for the URL. Each is imported by its own test, since that takes seconds."""

import asyncio
import warnings
from typing import Literal

import pydantic
import pytest

from tests.dialects.helpers import KEY, PAGE_TOKENS, THOUGHT, call

# The libraries warn of one another.
pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")

ANSWER, TYPED = "the rain is in paris", '{"city": "Paris", "is_wet": true}'


class Weather(pydantic.BaseModel):
    """The weather in a city."""

    city: str
    is_wet: bool


def get_weather(city: str) -> str:
    """Tells the weather in a city."""
    return f"rain in {city}"


@pytest.fixture(autouse=True)
def aimed(served, monkeypatch):
    for name in "OPENAI_BASE_URL", "OPENAI_API_BASE":
        monkeypatch.setenv(name, f"{served.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def check_tool_loop(served, run, reasoning=THOUGHT):
    """The tool is run, and the second prompt goes on from the first and its reply, so the cache has them."""
    served.says(reasoning + call(), ANSWER)
    before = served.metric("opserve_cached_tokens_total")
    assert run() == ANSWER
    first, second = served.prompts()
    assert second.startswith(first + reasoning + call())
    assert "rain in Paris" in second
    assert served.metric("opserve_cached_tokens_total") - before > len(served.prompt_ids()[0]) - PAGE_TOKENS


def test_openai_agents(served):
    import agents

    agents.set_trace_processors([])
    served.push(agents.models.get_default_model())  # for which it sends more settings
    plain = agents.Agent("plain", instructions="Be good.", model="chat")
    agent = plain.clone(tools=[agents.function_tool(get_weather)])

    async def streamed():
        result = agents.Runner.run_streamed(agent, "Is it wet?")
        events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        return "".join(event.delta for event in events if event.type == "response.output_text.delta")

    with asyncio.Runner() as loop:
        served.says(ANSWER, ANSWER, THOUGHT + TYPED)
        for each in plain, agents.Agent("default"):
            assert loop.run(agents.Runner.run(each, "hi")).final_output == ANSWER
        typed = loop.run(agents.Runner.run(agent.clone(output_type=Weather), "hi")).final_output
        assert typed == Weather.model_validate_json(TYPED)
        check_tool_loop(served, lambda: loop.run(agents.Runner.run(agent, "Is it wet?")).final_output)
        check_tool_loop(served, lambda: loop.run(streamed()))


@pytest.mark.parametrize("model", ["openai:chat", "openai-chat:chat", "anthropic:chat"])
def test_pydantic_ai(served, monkeypatch, model):
    from pydantic_ai import Agent

    monkeypatch.setenv("ANTHROPIC_BASE_URL", served.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    agent = Agent(model, instructions="Be good.", tools=[get_weather])

    async def streamed():
        async with agent.run_stream("Is it wet?") as result:
            return "".join([piece async for piece in result.stream_text(delta=True)])

    with asyncio.Runner() as loop:
        served.says(ANSWER, THOUGHT + call("final_result", city="Paris", is_wet=True))
        assert loop.run(agent.run("hi")).output == ANSWER
        assert loop.run(agent.run("hi", output_type=Weather)).output == Weather.model_validate_json(TYPED)
        check_tool_loop(served, lambda: loop.run(agent.run("Is it wet?")).output)
        check_tool_loop(served, lambda: loop.run(streamed()))


def test_pydantic_ai_and_langchain_decide(served):
    from langchain_openai.decisions import Choice, OpenAIDecisions, Predicate, Score
    from pydantic_ai import Agent
    from pydantic_ai.models.decision import DecisionRequest, ScoreQuestion

    class Verdict(pydantic.BaseModel):
        sky: Literal["rain", "sun"] = pydantic.Field(description="What is the sky like?")
        is_wet: bool = pydantic.Field(description="Is it wet?")

    agent = Agent("openai-decisions:chat", output_type=Verdict)
    scores = {str(count): ScoreQuestion(instructions="How wet?", criteria=["so"] * count) for count in range(2, 11)}
    with asyncio.Runner() as loop:
        assert isinstance(loop.run(agent.run(ANSWER)).output, Verdict)
        assert (
            loop.run(agent.model.decide(DecisionRequest(state=ANSWER, questions=scores), {})).answers.keys()
            == scores.keys()
        )
    questions = {
        "sky": Choice(instructions="What is the sky like?", choices={"rain": "Wet.", "sun": "Dry."}),
        "wet": Predicate(instructions="Is it wet?"),
        "how": Score(instructions="How wet?", levels=["dry", "damp", "soaked"]),
    }
    with warnings.catch_warnings(action="ignore"):  # that the class is in beta
        decided = OpenAIDecisions(model="chat").invoke({"input": ANSWER, "questions": questions})
    assert decided.answers.keys() == questions.keys()


@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}], ids=["chat", "responses"])
def test_langchain(served, options):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    llm, weather = ChatOpenAI(model="chat", **options), tool(get_weather)
    agent = llm.bind_tools([weather])

    def streamed(messages):
        first, *rest = agent.stream(messages)
        return sum(rest, first)

    def run(ask):
        calling = ask(["Is it wet?"])
        return ask(["Is it wet?", calling, *map(weather.invoke, calling.tool_calls)]).text

    served.says(ANSWER, THOUGHT + TYPED, THOUGHT + ANSWER)
    assert llm.invoke("hi").text == ANSWER
    assert llm.with_structured_output(Weather).invoke("hi") == Weather.model_validate_json(TYPED)
    thoughts = [block["reasoning"] for block in streamed("hi").content_blocks if block["type"] == "reasoning"]
    assert thoughts == ["the user asks for the rain"] * bool(options)  # of a chat, it drops the reasoning
    for ask in agent.invoke, streamed:
        check_tool_loop(served, lambda: run(ask), THOUGHT * bool(options))  # noqa: B023


def test_llama_index(served):
    from llama_index.core import PromptTemplate
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.core.llms import ChatMessage
    from llama_index.llms.openai_like import OpenAILike

    llm = OpenAILike(model="chat", api_base=f"{served.url}/v1", is_chat_model=True, is_function_calling_model=True)

    async def run():
        return str(await FunctionAgent(llm=llm, tools=[get_weather]).run("Is it wet?"))

    served.says(ANSWER, THOUGHT + ANSWER, call("Weather", city="Paris", is_wet=True))
    assert llm.chat([ChatMessage(content="hi")]).message.content == ANSWER
    assert "".join(piece.delta for piece in llm.stream_chat([ChatMessage(content="hi")])) == ANSWER
    assert llm.structured_predict(Weather, PromptTemplate("hi")) == Weather.model_validate_json(TYPED)
    check_tool_loop(served, lambda: asyncio.run(run()), reasoning="")
