"""`lpp generate` and `lpp predict`, against transformers' own answers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from tiny import TOKENS

from lpp.commands import generate
from lpp.commands.output import begun_with
from lpp.data.files import read_queries
from lpp.data.records import text_of
from lpp.engine import Engine, ModelSpec
from lpp.llm import LLM
from lpp.model.kernels.cpu.isa import AVX2
from lpp.perception import Predictor
from lpp.perception.saved import Recipe, train_predictor
from lpp.scheduling import Forecast
from lpp.settings import settings


def user(text):
    return {"role": "user", "content": text}


def answers(rows):
    return [(row["response"], row["num_tokens"]) for row in rows]


def test_each_row_is_answered_in_order_and_kept_as_typed(run, truth, capsys):
    prompts = ["long " * 60, "NA", "null", "2024-01-01", "long " * 60, "NA"]
    Path("in.csv").write_text("id;prompt\n" + "".join(f"007;{prompt}\n" for prompt in prompts))
    status, rows = run("in.csv")
    assert status == 0
    assert [(row["id"], row["prompt"]) for row in rows] == [("007", prompt) for prompt in prompts]
    assert answers(rows) == [truth(prompt) for prompt in prompts]
    assert list(rows[0]) == ["id", "prompt", "response", "num_tokens", "finish_reason"]
    cut = sum(row["finish_reason"] == "length" for row in rows)
    assert f"6 rows to out.jsonl: {cut} cut at the limit, 0 in error" in capsys.readouterr().err
    read = [(query.prompt, query.lengths) for query in read_queries(Path("out.jsonl"))]
    assert read == [(prompt, (truth(prompt)[1],)) for prompt in prompts]


def test_bad_rows_become_error_rows(run, truth, capsys):
    prompts = ["", "x" * 2000, "x" * 600, "\ud83d", "Hi"]
    status, rows = run([{"id": 1, "prompt": prompt} for prompt in prompts], "--kv-tokens", "512")
    assert status == 3
    assert [row["prompt"] for row in rows] == prompts
    assert [row["finish_reason"] for row in rows[:4]] == ["error"] * 4
    assert "empty" in rows[0]["error"]
    assert "2019 tokens" in rows[1]["error"] and "context holds 1024" in rows[1]["error"]
    assert "619 tokens" in rows[2]["error"] and "KV budget holds 512" in rows[2]["error"]
    assert answers(rows[4:]) == [truth("Hi")]
    assert "4 in error.\n  line 1: the prompt is empty" in capsys.readouterr().err


def test_a_rows_own_fields_make_way(run, truth):
    _, (row,) = run([{"prompt": "Hi", "response": "a", "input_response": "b", "error": "c"}])
    assert row["response"] == truth("Hi")[0]
    assert [row[f"input_{key}"] for key in ("input_response", "response", "error")] == list("abc")
    assert "error" not in row


def test_system_prompt_and_template_arguments(run, truth):
    system, own = ({"role": "system", "content": text} for text in ("Be brief", "Own"))
    rows = [{"prompt": "Hi"}, {"messages": [own, user("Hi")]}]
    _, rows = run(rows, "--system", "Be brief", "--template-args", '{"thinking": false}')
    assert answers(rows) == [truth([first, user("Hi")], thinking=False) for first in (system, own)]
    assert answers(rows)[0] != truth([system, user("Hi")])


def test_stop_strings(run, truth):
    text = truth("Hi")[0]
    stop = next(char for char in text[1:] if char not in text[0] + "\ufffd-")
    _, (row,) = run([{"question": "Hi"}], "--column", "question", "--stop", stop, "--stop", "never")
    assert (row["response"], row["finish_reason"]) == (text.partition(stop)[0], "stop")


@pytest.mark.parametrize(
    ("bits", "stored"),
    [("4bit", "4bit"), ("llm_int8", "8bit"), ("8bit", "w8a8" if AVX2 else "8bit")],
)
def test_quantized_loading(run, bits, stored, caplog, tmp_path):
    model = tiny.save(tmp_path / "model", intermediate_size=128)  # whole blocks of 64 weights
    options = "--model", model, "--quantization", bits, "--ignore-eos", "--device", "cpu"
    status, (row,) = run([{"prompt": "Hi"}], *options)
    assert (status, row["num_tokens"]) == (0, TOKENS)
    assert f"in {stored}" in caplog.text
    assert begun_with(tmp_path / "out.jsonl")["--quantization"] == stored


@pytest.mark.skipif(not AVX2, reason="w8a8 needs AVX2")
def test_two_schemes_of_8_bits_never_share_an_output(run, caplog, capsys, tmp_path):
    rows, cpu = [{"prompt": "Hi"}, {"prompt": "Ho"}], ("--device", "cpu", "--quantization")
    _, whole = run(rows, *cpu, "llm_int8")
    (path := tmp_path / "out.jsonl").write_bytes(path.read_bytes().splitlines(True)[0])
    assert run(rows, *cpu, "w8a8")[0] == 2
    assert "--quantization '8bit', not 'w8a8'" in capsys.readouterr().err
    assert run(rows, *cpu, "8bit")[1][0] == whole[0]
    assert "w8a8" not in caplog.text


def test_openai_batch_requests_have_their_own_settings(run, truth):
    bodies = [
        {"max_tokens": 3, "n": 1, "stop": None},
        {"max_completion_tokens": 5, "chat_template_kwargs": {"thinking": False}},
        {"temperature": 2},
        {"best_of": 2},
        {"top_p": 7},
        {"chat_template_kwargs": {"chat_template": "x"}},
    ]
    request = {"method": "POST", "url": "/v1/chat/completions"}
    status, rows = run(
        [
            {"custom_id": f"0{i}", **request, "body": {"model": "m", "messages": [user("Hi")], **b}}
            for i, b in enumerate(bodies)
        ]
    )
    assert status == 3
    assert [row["custom_id"] for row in rows] == [f"0{i}" for i in range(6)]
    assert [row["response"]["status_code"] for row in rows] == [200] * 3 + [400] * 3
    got = [
        (body["choices"][0]["message"]["content"], body["usage"]["completion_tokens"])
        for body in (row["response"]["body"] for row in rows[:3])
    ]
    assert got[:2] == [truth("Hi", 3), truth("Hi", 5, thinking=False)]
    assert got[2] != truth("Hi")
    for row, cause in zip(rows[3:], ("best_of: 2", "top_p", "chat_template"), strict=True):
        assert cause in row["error"]["message"]


def test_only_a_window_of_rows_is_held(run, monkeypatch):
    monkeypatch.setattr(generate, "WINDOW", 8)
    stream, held = LLM.stream, [0]

    def counted(values, step):
        for value in values:
            held.append(held[-1] + step)
            yield value

    monkeypatch.setattr(
        LLM, "stream", lambda llm, items, **kw: counted(stream(llm, counted(items, 1), **kw), -1)
    )
    bodies = [{"messages": [user("Hi" if i < 50 else "")], "max_tokens": 1} for i in range(100)]
    bodies[0] |= {"max_tokens": 100, "ignore_eos": True}
    _, rows = run([{"custom_id": i, "body": body} for i, body in enumerate(bodies)])
    assert [row["custom_id"] for row in rows] == list(range(100))
    assert max(held) == 8


@settings
class Parrot(Predictor):
    """Predicts whatever number the prompt is."""

    def predict(self, prompts):
        texts = map(text_of, prompts)
        return [Forecast.point(int(t) if t.isdigit() else None, self.limit) for t in texts]


@pytest.fixture
def parrot(tmp_path, tiny_llama):
    recipe = Recipe([], tiny_llama, limit=100)
    train_predictor(Parrot(), Engine(ModelSpec(name=tiny_llama)), recipe, tmp_path / "parrot")
    return str(tmp_path / "parrot")


GUESSES = [{"prompt": text} for text in ("0", "many", "99999", "2", "40")]


def test_predict_counts_unusable_predictions(run, parrot, capsys):
    rows = [*GUESSES, {"prompt": "", "predicted_length": 1}]
    status, rows = run(rows, "--predictor", parrot, command="predict")
    assert status == 3
    assert [row["predicted_length"] for row in rows] == [100, 100, 100, 2, 40, None]
    assert [row.get("prediction_usable") for row in rows] == [False] * 3 + [None] * 3
    assert (rows[5]["input_predicted_length"], rows[5]["error"]) == (1, "the prompt is empty")
    assert "3 with no usable prediction" in capsys.readouterr().err


def test_generate_answers_in_full_whatever_is_predicted(run, parrot, truth, capsys):
    status, rows = run(GUESSES, "--predictor", parrot)
    assert (status, answers(rows)) == (0, [truth(row["prompt"]) for row in GUESSES])
    assert "3 answered with no usable prediction" in capsys.readouterr().err


def test_a_models_own_code_runs_only_on_request(run, tmp_path, capsys):
    folder = tmp_path / "custom"
    folder.mkdir()
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "code.py").write_text("open('ran', 'w').close()")
    assert run([{"prompt": "Hi"}], "--model", str(folder)) == (2, [])
    assert "cannot load the model" in capsys.readouterr().err
    assert not list(tmp_path.glob("out*")) and not Path("ran").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--help", "generate"),
        ("generate in.csv", "required: -o/--output, --model"),
        ("generate in.csv -o out.jsonl --model m --top-p 2", "--top-p"),
        ("generate in.csv -o out.jsonl --model m --max-new-tokens 0", "--max-new-tokens"),
        ("generate in.csv -o out.jsonl --model m --template-args x", "--template-args"),
        ("generate in.csv -o out.jsonl --model m", "in.csv: line 3"),
        ("generate no.csv -o out.jsonl --model m", "no.csv does not exist"),
        ("predict in.csv -o out.jsonl --predictor p", "p is not a predictor"),
    ],
)
def test_help_and_refusals_load_no_model_library(tmp_path, arguments, cause):
    (tmp_path / "in.csv").write_text("id,prompt\n1,a\n2,b,c\n")
    code = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); "
        "sys.modules.update(torch=None, transformers=None, hydra=None, wandb=None); "
        "from lpp.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", code, *arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert cause in done.stdout + done.stderr
    assert (done.returncode, done.stderr.count("\n")) == ((0, 0) if done.stdout else (2, 1))
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]
