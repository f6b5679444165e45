"""An agent: a model calls Python functions until it can answer.

opserve serve --model chat=hf://HuggingFaceTB/SmolLM2-1.7B-Instruct --precision int8
python examples/agent.py [URL]
"""

import sys
from typing import Annotated, Any

import opserve

STOCK = {"kettle": 14, "teapot": 0, "toaster": 3}
ORDERS = {1041: "shipped on Monday", 1042: "waiting for payment"}
QUESTIONS = ["How many kettles are in stock?", "What is the status of order 1042?"]
MAX_TURNS = 4


def count_stock(product: Annotated[str, "The product's name, such as toaster"]) -> str:
    """Count how many of a product are in stock."""
    return f"There are {STOCK.get(product.lower().removesuffix('s'), 0)} in stock."


def order_status(order_number: int) -> str:
    """Look up the status of an order."""
    return f"Order {order_number} is {ORDERS.get(order_number, 'not known')}."


TOOLS: dict[str, Any] = {tool.__name__: tool for tool in (count_stock, order_status)}


def answer(client: opserve.Client, question: str) -> str:
    messages: list[Any] = [{"role": "user", "content": question}]
    for _ in range(MAX_TURNS):
        reply = client.chat("chat", messages, tools=list(TOOLS.values()), temperature=0, max_tokens=200)
        if not reply.tool_calls:
            return reply.text
        messages.append(reply.message)
        for call in reply.tool_calls:  # each names one of the tools, and has arguments of the right types
            result = TOOLS[call.name](**call.arguments)
            print(f"  {call.name}({call.arguments}) -> {result}")
            messages.append(call.result(result))
    return f"No answer after {MAX_TURNS} turns."


def main(url: str | None = None) -> None:
    with opserve.Client(url) as client:
        for question in QUESTIONS:
            print(question)
            print(answer(client, question))


if __name__ == "__main__":
    main(*sys.argv[1:])
