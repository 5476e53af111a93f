"""A support agent as a plain loop. Kill it at any point, and start it again with the same ticket.

python examples/support_agent/plain_loop.py ticket-1
tailstop approvals && tailstop approve ticket-1    # in another terminal
"""

import json
import sys

import openai
import shop

import tailstop

TOOLS = {"lookup_account": shop.lookup_account, "refund": shop.refund}
PARAMETERS = {
    "lookup_account": {"customer": {"type": "integer"}},
    "refund": {"order": {"type": "string"}, "usd": {"type": "number", "exclusiveMinimum": 0, "maximum": 500}},
}
OFFERED = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": TOOLS[name].__doc__,
            "parameters": {"type": "object", "properties": properties, "required": list(properties)},
        },
    }
    for name, properties in PARAMETERS.items()
]


def handle(ticket_id: str, client: openai.OpenAI) -> str:
    opening = [{"role": "system", "content": shop.INSTRUCTIONS}, {"role": "user", "content": shop.QUESTION}]
    with shop.support_run(ticket_id) as run:
        ticket = run.restored or {"messages": opening, "account": {}}
        messages = ticket["messages"]
        while messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
            if calls := messages[-1].get("tool_calls"):
                messages += [use_tool(call, ticket, run) for call in calls]
            else:
                reply = client.chat.completions.create(model=shop.MODEL, messages=messages, tools=OFFERED)
                messages.append(reply.choices[0].message.model_dump(exclude_none=True))
            # Saved before a call is carried out, so that a restart repeats that very call and not a new guess.
            run.checkpoint(ticket)
        return messages[-1]["content"]


def use_tool(call: dict, ticket: dict, run: tailstop.Run) -> dict:
    name = call["function"]["name"]
    try:
        result = TOOLS[name](**json.loads(call["function"]["arguments"]))
        if name == "lookup_account" and "error" not in result:
            ticket["account"] = result
            run.enter("billing", ticket)
    except tailstop.Refused as refused:
        result = {"error": refused.reason}
    return {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)}


if __name__ == "__main__":
    print(handle(sys.argv[1], openai.OpenAI()))
