"""Structured output and tools, from Python, in files and over HTTP."""

import json
import re
from pathlib import Path

import jsonschema
import openai
import pytest
import tiny
from schemas import DIGIT, SCHEMAS, record
from serving import chat, on_loop, serving

from lpp import LLM, SamplingParams
from lpp.engine import ModelSpec, make_request
from lpp.engine.messages import MessageReader
from lpp.engine.tools import Tools
from lpp.model.tokenizer import Tokenizer
from lpp.scheduling import SequenceScheduling

TEMPLATE = (
    "<s>{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}"
    "<turn>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<call>{{ c.function | tojson }}</call>{% endfor %}</s>{% endfor %}<turn>assistant\n{# end #}"
)
FORMAT = {
    "start_anchor": "<turn>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open": "<call>", "close": "</call>", "repeats": True, "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "</s>", "content": "text"},
    },
}  # fmt: skip
TOOLS = [
    {"type": "function", "function": {"name": "double", "parameters": record(x=DIGIT)}},
    {"type": "function", "function": {"name": "place", "parameters": SCHEMAS[6]}},
    {"type": "function", "function": {"name": "ring"}},
]
CALL = '<call>{"name": "double", "arguments": {"x": 4}}</call>'


@pytest.fixture(scope="module")
def with_tools(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("tools"), tiny.tokenizer(TEMPLATE)
    tiny.save(folder, max_position_embeddings=2048)
    tokenizer.response_template = FORMAT
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def llm(with_tools):
    return LLM(with_tools, dtype="float32", kv_tokens=4096)


def formed(max_tokens=200, n=1, **form):
    return SamplingParams(
        max_tokens=max_tokens, temperature=1, seed=0, n=n, structured_outputs=form
    )


def test_every_finished_answer_follows_its_schema(llm, with_tools):
    each = [formed(n=5, json=schema) for schema in SCHEMAS]
    outputs = llm.generate(["Go"] * 10, each)
    for schema, output in zip(SCHEMAS, outputs, strict=True):
        for sample in output.outputs:
            assert sample.finish_reason == "stop"
            jsonschema.validate(json.loads(sample.text), schema)
    cramped = LLM(with_tools, dtype="float32", kv_tokens=256)
    assert cramped.generate(["Go"] * 10, each) == outputs
    static = LLM(with_tools, dtype="float32", kv_tokens=4096, policy=SequenceScheduling())
    assert static.generate(["Go"] * 10, each) == outputs


def test_the_other_forms_and_a_bad_one_among_them(llm):
    each = [
        formed(regex=r"\d{3}-[a-c]+!"), formed(choice=['say "no"', "ja"]),
        formed(3, json_object=True),
        formed(json={"type": "nonsense"}), formed(regex="("), formed(json={"const": "x" * 200_000}),
    ]  # fmt: skip
    pattern, choice, cut, *bad = llm.generate(["Go"] * 6, each)
    assert re.fullmatch(r"\d{3}-[a-c]+!", pattern.text) and choice.text in ('say "no"', "ja")
    assert cut.text.startswith("{") and cut.finish_reason == "length"
    assert all("schema" in output.error and "\n" not in output.error for output in bad)


@pytest.mark.parametrize(
    ("text", "stop", "content", "reasoning", "calls"),
    [
        (f"<think>Hm.</think>\nSure. {CALL}{CALL}", (), "Sure.", "Hm.", 2),
        ("Naïve <b>text</b>", (), "Naïve <b>text</b>", "", 0),
        (f"{CALL}<call>{{oops</call> then", (), "{oops then", "", 1),
        ('A <call>{"name": "dou', (), 'A {"name": "dou', "", 0),
        ("one END", "END", "one", "", 0),
    ],
)
def test_a_message_is_the_same_streamed_and_whole(llm, text, stop, content, reasoning, calls):
    tokenizer = llm.engine.tokenizer
    request = make_request(0, tokenizer.encode("Hi"), SamplingParams(stop=stop))
    request.finish("stop")
    tokens = [*tokenizer.encode_text(text), tiny.END]
    whole = MessageReader(tokenizer, request, Tools(TOOLS)).read(tokens, "", True)
    assert (whole.content, whole.reasoning, len(whole.tool_calls)) == (content, reasoning, calls)
    reader = MessageReader(tokenizer, request, Tools(TOOLS))
    pieces = [reader.read([token], "", token == tiny.END) for token in tokens]
    assert "".join(piece.content for piece in pieces) == content
    assert "".join(piece.reasoning for piece in pieces) == reasoning
    assert [call for piece in pieces for call in piece.tool_calls] == whole.tool_calls


def test_a_required_call_follows_its_tools_schema(llm, tiny_llama):
    params = SamplingParams(temperature=5, seed=0, n=24)
    (output,) = llm.chat("Go", params, tools=TOOLS, tool_choice="required")
    schemas = {
        tool["function"]["name"]: tool["function"].get("parameters", {"const": {}})
        for tool in TOOLS
    }
    called = [call["function"] for sample in output.outputs for call in sample.tool_calls]
    assert len(called) == 24 and {function["name"] for function in called} == set(schemas)
    for function in called:
        jsonschema.validate(json.loads(function["arguments"]), schemas[function["name"]])
    (blind,) = LLM(tiny_llama, kv_tokens=1024).chat("Go", tools=TOOLS)
    assert "would leave out the tools" in blind.error


@pytest.mark.parametrize("streamed", [False, True])
@on_loop
async def test_a_round_of_call_and_result(with_tools, llm, streamed):
    async def ask(**fields):
        fields |= {"model": with_tools, "messages": messages, "tools": TOOLS, "temperature": 0}
        if not streamed:
            return (await api.chat.completions.create(**fields)).choices[0]
        async with api.chat.completions.stream(**fields) as stream:
            await stream.until_done()
            return stream.current_completion_snapshot.choices[0]

    messages = chat("Double 4")["messages"]
    async with (
        serving("--model", with_tools, "--dtype", "float32", "--kv-tokens", 4096) as client,
        openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0) as api,
    ):
        first = await ask(tool_choice={"type": "function", "function": {"name": "double"}})
        (call,) = first.message.tool_calls
        assert (first.finish_reason, call.function.name) == ("tool_calls", "double")
        result = str(2 * json.loads(call.function.arguments)["x"])
        messages += [
            first.message.to_dict(),
            {"role": "tool", "tool_call_id": call.id, "content": result},
        ]
        second = await ask(max_tokens=12)
    (expected,) = llm.chat(messages, SamplingParams(max_tokens=12), tools=TOOLS)
    assert second.message.content == expected.text
    prompt = llm.engine.tokenizer.decode(expected.prompt_token_ids)
    assert call.function.arguments in prompt and f"</call>tool\n{result}" in prompt


@on_loop
async def test_choices_formats_and_log_probabilities_over_http(with_tools, llm):
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMAS[2]}}
    asked = chat(n=3, seed=0, logprobs=True, top_logprobs=2, response_format=form)
    async with serving("--model", with_tools, "--dtype", "float32", "--kv-tokens", 4096) as client:
        (_, whole), (_, chunks) = (
            await client.post(asked),
            await client.post(asked | {"stream": True}),
        )
        echo = {"prompt": "Hi", "echo": True, "logprobs": 1, "max_tokens": 0}
        _, echoed = await client.post(echo, "/v1/completions")
        refused = await client.post(
            chat(response_format=form | {"json_schema": {"schema": {"type": 1}}})
        )
    (expected,) = llm.chat(chat()["messages"], formed(n=3, json=SCHEMAS[2]))
    for i, choice in enumerate(openai.types.chat.ChatCompletion.model_validate(whole).choices):
        assert choice.message.content == expected.outputs[i].text
        own = [c for chunk in chunks[:-1] for c in chunk["choices"] if c["index"] == i]
        tokens = [entry["token"] for c in own for entry in c.get("logprobs", {}).get("content", ())]
        assert (
            tokens
            == [entry.token for entry in choice.logprobs.content]
            == [*choice.message.content, "</s>"]
        )
        assert all(len(entry.top_logprobs) == 2 for entry in choice.logprobs.content)
    assert whole["usage"]["prompt_tokens"] == expected.prompt_tokens
    (choice,), (scored,) = echoed["choices"], llm.complete("Hi", SamplingParams(prompt_logprobs=0))
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("Hi", ["<s>", "H", "i"])
    assert choice["logprobs"]["text_offset"] == [0, 0, 1]
    truth = [at and next(iter(at.values())).logprob for at in scored.prompt_logprobs]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(truth, abs=1e-4)
    assert refused[0] == 400


def test_a_file_job_takes_a_schema_and_samples(run, with_tools, capsys):
    Path("s.json").write_text(json.dumps(SCHEMAS[2]), encoding="utf-16")
    options = [
        "--json-schema",
        "s.json",
        "-n2",
        "--logprobs=1",
        "--temperature=1",
        "--max-new-tokens=99",
    ]
    body = chat(tools=TOOLS, tool_choice="required", response_format={"type": "text"}, n=1)
    rows = [{"prompt": "Go"}, {"custom_id": "a", "body": body}]
    status, (row, batch) = run(rows, *options, "--model", with_tools)
    assert (
        status == 0
        and len(row["samples"]) == 2
        and row["response"] == row["samples"][0]["response"]
    )
    for sample in row["samples"]:
        jsonschema.validate(json.loads(sample["response"]), SCHEMAS[2])
        assert len(sample["logprobs"]) == sample["num_tokens"]
    assert batch["response"]["body"]["choices"][0]["finish_reason"] == "tool_calls"
    Path("s.json").write_text(json.dumps(SCHEMAS[1]))
    assert run(rows, *options, "--model", with_tools)[0] == 2
    assert "another JSON schema" in capsys.readouterr().err


def test_qwens_calls_are_read_though_its_tokenizer_describes_no_format(tmp_path):
    template = "{# tool_call #}<|im_start|>assistant\n{{ messages[-1].content }}"
    tokenizer = Tokenizer(ModelSpec(name=tiny.save(tmp_path, "qwen3", template)))
    request = make_request(0, tokenizer.encode("It is"), SamplingParams())
    tokens = tokenizer.encode_text(' so.<tool_call>{"name": "ring", "arguments": {}}</tool_call>')
    message = MessageReader(tokenizer, request, Tools(TOOLS)).read(tokens, "", True)
    assert (message.content, message.tool_calls[0]["function"]["name"]) == (" so.", "ring")
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_text("é😀"))) == "é😀".encode()


def test_an_ill_formed_call_in_a_prompt_stops_nothing(llm):
    begun = [
        *chat()["messages"],
        {"role": "assistant", "content": "<call>oops</call>", "prefix": True},
    ]
    (output,) = llm.chat(begun, SamplingParams(max_tokens=3, ignore_eos=True))
    assert output.finish_reason == "length"
