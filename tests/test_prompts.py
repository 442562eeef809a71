"""From a prompt to its tokens, and from tokens to text."""

import json
import random

import pytest
import tiny
from reference import engine_for
from scripts import composed

from lpp import LLM, SamplingParams
from lpp.data.records import Query, Raw
from lpp.engine import ModelSpec
from lpp.engine.detokenizer import Detokenizer, detokenized
from lpp.errors import UserError
from lpp.model.tokenizer import Tokenizer
from lpp.perception import load_predictor, train_predictor
from lpp.perception.lora import Lora
from lpp.perception.po import PerceptionOnly
from lpp.perception.pooling import Pooling
from lpp.perception.saved import Recipe
from lpp.perception.tfidf import Tfidf

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = SamplingParams(max_tokens=6)
EACH = "{% for m in messages %}BODY{% endfor %}>"
SYSTEM, USER = {"role": "system", "content": "In French."}, {"role": "user", "content": "Hi"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "</s>"}'}}
CALLING = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "42", "tool_call_id": "1"},
]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama, dtype="float32", kv_tokens=4096)


@pytest.fixture(scope="module")
def vicuna(tmp_path_factory):
    folder = tiny.save_like_vicuna(tmp_path_factory.mktemp("vicuna") / "model")
    template = composed("model=vicuna_7b").model.chat_template
    return Tokenizer(ModelSpec(name=str(folder), chat_template=template))


def rendered(model, body, prompt):
    tokenizer = Tokenizer(ModelSpec(name=model, chat_template=EACH.replace("BODY", body)))
    tokens = tokenizer.encode(prompt)
    assert tiny.END not in tokens
    return tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("body", "prompt", "text"),
    [
        (
            "{% if m.role == 'user' %}[{{ m.content }}]{% endif %}",
            [SYSTEM, USER],
            "[In French.\n\nHi]>",
        ),
        (
            "{{ raise_exception('no') if m.role == 'system' }}[{{ m.content }}]",
            [SYSTEM, USER],
            "[In French.\n\nHi]>",
        ),
        (
            "{% if m.role == 'user' %}[{{ m.content }}]{% endif %}",
            [SYSTEM | {"content": "Hi"}, USER],
            "[Hi\n\nHi]>",
        ),
        ("{% for part in m.content %}[{{ part.text }}]{% endfor %}", "Hi", "[Hi]>"),
        (
            "[{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
            "{{ c.function.arguments.a }}{% endfor %}]",
            CALLING,
            "[Hi][f</s>][42]>",
        ),
        (
            "{% if m.role != 'tool' %}[{{ m.content }}]{% endif %}",
            CALLING,
            '[Hi][{"name": "f", "arguments": {"a": "</s>"}}][42]>',
        ),
    ],
)
def test_a_template_loses_no_message(tiny_llama, body, prompt, text):
    assert rendered(tiny_llama, body, prompt) == text


def test_a_template_that_cannot_keep_a_message_is_an_error(tiny_llama):
    with pytest.raises(UserError, match=r"would leave out the (user|assistant) message"):
        rendered(
            tiny_llama, "{{ m.content if loop.last }}", [USER, USER | {"role": "assistant"}, USER]
        )


@pytest.mark.parametrize(
    "kind", [Tfidf(), Pooling(), Lora(epochs=1), PerceptionOnly()], ids=lambda p: p.name
)
def test_a_tool_call_works_alike_in_every_predictor(kind, tiny_llama, tmp_path):
    engine, queries = engine_for(tiny_llama), [Query("Hi", (5,)), Query("Other", (50,))]
    train_predictor(kind, engine, Recipe(queries, "test", 64), tmp_path)
    call = CALL | {
        "function": {"name": "f", "arguments": json.loads(CALL["function"]["arguments"])}
    }
    plain = [USER, {"role": "assistant", "content": "", "tool_calls": [call]}, CALLING[2]]
    first, second = load_predictor(tmp_path, engine).predict([CALLING, plain])
    assert first.length == second.length and engine.tokenizer.encode(
        CALLING
    ) == engine.tokenizer.encode(plain)


def test_vllms_forms_give_an_output_each(llm):
    (hi,) = llm.generate("Hi", SHORT)
    ids = llm.engine.tokenizer.encode("Hi")
    for prompt in ({"prompt_token_ids": ids}, {"prompt": "Hi"}, [USER]):
        assert [output.text for output in llm.generate([prompt] * 3, SHORT)] == [hi.text] * 3
    assert "one key" in llm.generate({"prompt": "Hi", "multi_modal_data": 1})[0].error
    with pytest.raises(UserError, match="two prompts have the index 0"):
        list(llm.stream([(0, "a", SHORT), (0, "b", SHORT)]))


def test_text_is_never_templated_twice(llm, vicuna):
    for tokenizer in (llm.engine.tokenizer, vicuna, Tokenizer(ModelSpec(name=SMOL))):
        for chat, opening in (([USER], True), ([SYSTEM, USER], True), ([USER], False)):
            text = tokenizer.hf.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=opening
            )
            with pytest.raises(UserError, match=r"LLM\.complete"):
                tokenizer.encode(text)
            assert tokenizer.encode(Raw(text)) == tokenizer.hf.encode(
                text, add_special_tokens=False
            )
            assert tokenizer.encode(f"What does {text} mean?")
    assert vicuna.encode(Raw("Hi")) == vicuna.hf.encode("Hi")
    assert vicuna.encode("USER: Hi\nASSISTANT: Hello\nWhat is wrong with this dialogue?")


@pytest.mark.parametrize("text", ["[INST] Hi [/INST]", "<s> [INST] Hi [/INST]"])
def test_a_template_is_known_without_its_start_token(tiny_llama, text):
    turn = (
        "{{ '<s>[INST] ' + m.content + ' [/INST]' if loop.index is odd else m.content + '</s>' }}"
    )
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    with pytest.raises(UserError, match="already has"):
        Tokenizer(ModelSpec(name=tiny_llama, chat_template=template)).encode(text)


def test_a_control_token_can_be_a_stop_string():
    llm = LLM(SMOL, dtype="float32", kv_tokens=512)
    (plain,) = llm.generate("What is the capital of France?", SamplingParams(max_tokens=30))
    going_on = SamplingParams(max_tokens=30, ignore_eos=True, stop=["<|im_end|>", "|"])
    assert llm.generate("What is the capital of France?", going_on) == [plain]


def test_only_the_cut_character_is_lost(vicuna):
    tokens = vicuna.encode_text("a 日本語")[:-1]  # each of its bytes is a token
    assert detokenized(vicuna, tokens).rstrip("\ufffd") == "a 日本"
    assert detokenized(vicuna, tokens, ["本"]) == "a 日"


@pytest.mark.parametrize("which", ["bytes", "sentencepiece"])
def test_the_pieces_make_up_the_text_before_the_first_stop(which, llm, vicuna):
    tokenizer, rng = vicuna if which == "sentencepiece" else llm.engine.tokenizer, random.Random(0)
    words = ["a", " user", "é", "日本", "😀", " ", "\n", "ab", "</s>"]
    for _ in range(200):
        whole = "x" + "".join(rng.choices(words, k=12))
        tokens = tokenizer.hf.encode(whole, add_special_tokens=False)
        stop = "".join(rng.choices(words, k=2))
        text = whole.partition(stop)[0] if "</s>" in stop else whole
        expected = text.replace("</s>", "").partition(stop)[0]
        stream = Detokenizer(tokenizer, [stop])
        assert "".join([*map(stream.add, tokens), stream.finish()]) == expected, (whole, stop)
