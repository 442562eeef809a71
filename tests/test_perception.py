"""Predictors, on a tiny model and a task whose answer is known: the last word sets the length."""

import json
import random

import numpy as np
import pytest
import tiny
import torch
from peft import PeftModel
from reference import engine_for, random_prompts
from transformers import AutoModelForCausalLM, BertConfig, BertModel

from lpp import LLM, SamplingParams
from lpp.data.records import Query
from lpp.engine import Engine, ModelSpec, answers, make_request
from lpp.errors import UserError
from lpp.perception import load_predictor, train_predictor
from lpp.perception import lora as full
from lpp.perception.bert import Bert
from lpp.perception.constant import Constant
from lpp.perception.forecasters import forecaster_for
from lpp.perception.len_token import LenToken
from lpp.perception.lora import Lora
from lpp.perception.lora_paper import REQUEST, PaperLora
from lpp.perception.metrics import accuracy, coverage
from lpp.perception.pia import PerceptionInAdvance
from lpp.perception.po import PerceptionOnly
from lpp.perception.pooling import Pooling
from lpp.perception.probe import Probe
from lpp.perception.prompting import encode, first_number
from lpp.perception.saved import Recipe
from lpp.perception.tfidf import Tfidf
from lpp.perception.tuning import final_states
from lpp.scheduling import Forecast, LengthAware, SequenceScheduling

TUNING = {"epochs": 12, "batch_size": 16, "learning_rate": 2e-2}


def task(count, seed):
    """Short responses have 20 to 40 tokens. Long ones have 200 to 400, or are cut at 512."""
    rng, queries = random.Random(seed), []
    for i in range(count):
        word, lengths = (
            ("no", range(20, 41)) if i % 2 else ("ZZZZZZZZ", [*range(200, 401, 2), *[512] * 5])
        )
        queries.append(Query(f"{rng.randrange(1000)} {word}", tuple(rng.choices(lengths, k=4))))
    return queries


def trained(predictor, engine, folder, count=120, log=lambda _: None):
    train_predictor(predictor, engine, Recipe(task(count, 0), "test", 512), folder, log)
    return load_predictor(folder, engine)


@pytest.fixture(scope="module")
def engine(tiny_llama):
    return engine_for(tiny_llama)


@pytest.fixture(scope="module")
def probe(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    trained(Probe(), engine, folder, count=900)
    return folder


@pytest.fixture(scope="module")
def lora(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    trained(PaperLora(cell=200, rank=32, alpha=32, dropout=0, **TUNING), engine, folder)
    return folder


def check_learned(predictor):
    queries = task(40, 1)
    predicted = [f.length for f in predictor.predict([query.prompt for query in queries])]
    assert np.mean(predicted[::2]) > np.mean(predicted[1::2]) + 150
    odd = ["", "long " * 2000, [5, 6, 7], [{"role": "user", "content": "hi"}]]
    assert all(1 <= forecast.length <= 512 for forecast in predictor.predict(odd))


@pytest.mark.parametrize(
    "predictor", [Tfidf(), Pooling(), LenToken(**TUNING | {"epochs": 5})], ids=lambda p: p.name
)
def test_a_predictor_learns_and_is_saved_without_pickles(predictor, engine, tmp_path):
    check_learned(trained(predictor, engine, tmp_path))
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".safetensors"}


def test_bert_learns(engine, tmp_path):
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    BertModel(BertConfig(vocab_size=288, **sizes)).save_pretrained(tmp_path / "encoder")
    tiny.tokenizer(None).save_pretrained(tmp_path / "encoder")
    bert = Bert(encoder=str(tmp_path / "encoder"), epochs=10, learning_rate=3e-3)
    check_learned(trained(bert, engine, tmp_path / "out"))


def test_the_constant_is_the_median_of_the_targets(engine, tmp_path):
    recipe = Recipe([Query("a", (1, 9)), Query("b", (2, 30)), Query("c", (50, 70))], "test", 512)
    for target, median in (("max", 30), ("mean", 16)):
        train_predictor(Constant(target=target), engine, recipe, tmp_path)
        assert load_predictor(tmp_path).predict(["x"])[0].length == median


def test_the_engine_applies_an_adapter_as_peft_does(engine, lora, tiny_llama):
    predictor, tokens = load_predictor(lora, engine), encode("7 no", engine.tokenizer, REQUEST)
    model, logits = engine.runner.model, []
    with model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output)):
        predictor.predict(["7 no"])
    peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_llama), lora)
    expected = peft(torch.tensor([tokens])).logits[0, -1]
    torch.testing.assert_close(logits[0][0, 0].cpu(), expected, atol=1e-3, rtol=1e-3)


def test_lora_learns_the_number_and_the_end_token_that_is_also_the_pad(engine, lora, tiny_llama):
    assert load_predictor(lora, engine).predict(["5 no"])[0].length == 200
    peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_llama), lora)
    tokens = encode("5 no", engine.tokenizer, REQUEST) + engine.tokenizer.encode_text("200")
    assert peft(torch.tensor([tokens])).logits[0, -1].argmax() == tiny.END


def test_lora_gives_pefts_distribution_in_one_pass(engine, tiny_llama, tmp_path):
    predictor = trained(Lora(**TUNING | {"epochs": 6, "learning_rate": 1e-2}), engine, tmp_path)
    long, short = predictor.predict(["5 ZZZZZZZZ", "5 no"])
    assert predictor.work.steps == 1
    check_learned(predictor)
    # Unrounded, and with the longest of four above a single response.
    assert short.length == pytest.approx(38, abs=15) and long.quantile(0.5) == pytest.approx(
        300, abs=50
    )
    assert long.length == round(long.longest_quantile(0.5)) > long.quantile(0.5)

    peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_llama), tmp_path)
    logits = peft(torch.tensor([encode("5 ZZZZZZZZ", engine.tokenizer, full.REQUEST)])).logits[
        0, -1
    ]
    mass = logits[engine.tokenizer.encode_text("ABCDEFGHIJKLM")].softmax(0)
    np.testing.assert_allclose(long.cdf[1:], mass.cumsum(0)[:-1].detach(), atol=1e-3)
    predictor.cell = 50
    assert predictor.predict(["5 ZZZZZZZZ"])[0].length == -(-long.length // 50) * 50


def test_lora_reads_a_model_on_the_padded_path(tmp_path):
    engine = engine_for(tiny.save(tmp_path / "model", "gemma2", attn_logit_softcapping=2.0))
    predictor = trained(Lora(epochs=1), engine, tmp_path / "out", count=8)
    together, (alone,) = predictor.predict(["a long prompt", "hi"]), predictor.predict(["hi"])
    np.testing.assert_allclose(together[1].cdf, alone.cdf, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_little_memory_and_float16_change_no_gradient(tiny_llama, tmp_path, monkeypatch, caplog):
    def losses(dtype):
        logged = []
        trained(
            Lora(epochs=4, learning_rate=1e-3),
            engine_for(tiny_llama, dtype),
            tmp_path,
            8,
            logged.append,
        )
        return [entry["loss"] for entry in logged]

    roomy = losses("float32")
    assert roomy[-1] < 0.95 * roomy[0] and losses("float16") == pytest.approx(roomy, rel=0.01)
    monkeypatch.setattr("lpp.model.budget.usable_memory", lambda _: 1000)
    with caplog.at_level("INFO", "lpp"):
        assert losses("float32") == pytest.approx(roomy, rel=1e-4)
    assert "computed twice" in caplog.text


def test_predicting_leaves_generation_unchanged_even_when_it_fails(lora, tiny_llama, monkeypatch):
    llm, params = LLM(tiny_llama, dtype="float32", kv_tokens=4096), SamplingParams(max_tokens=10)
    before, predictor = llm.generate(random_prompts(), params), load_predictor(lora, llm.engine)
    assert predictor.engine is llm.engine  # one copy of the model
    predictor.predict(["hi"])
    assert llm.generate(random_prompts(), params) == before
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("lpp.engine.executor.sample", lambda *_: 1 / 0)
        predictor.predict(["hi"])
    assert llm.generate(random_prompts(), params) == before


def test_sharing_the_prefix_in_training_changes_no_state(tiny_llama):
    model, rows = AutoModelForCausalLM.from_pretrained(tiny_llama), [[5, 6, 7, 8, 9], [5, 6, 7, 20]]
    states = final_states(model, rows, 3)
    for row, got in zip(rows, states, strict=True):
        expected = model.model(torch.tensor([row])).last_hidden_state[0, 3:]
        torch.testing.assert_close(got[: len(expected)], expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("quantization", ["4bit", "8bit"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_quantized_base_goes_on_learning_after_an_evaluation(quantization, device, tmp_path):
    name = tiny.save(tmp_path / "model", intermediate_size=128)
    engine, logged = (
        Engine(
            ModelSpec(name=name, quantization=quantization), engine_for(name, device=device).spec
        ),
        [],
    )
    predictor = trained(
        PaperLora(cell=512, **TUNING | {"epochs": 3}), engine, tmp_path / "out", 60, logged.append
    )
    first, _, last = (entry["held_out_loss"] for entry in logged if "epoch" in entry)
    assert last < 0.9 * first
    assert len(predictor.predict(["hi"])) == 1


def test_the_probe_is_calibrated_and_knows_of_censoring(engine, probe):
    predictor, queries = load_predictor(probe, engine), task(400, 1)
    check_learned(predictor)
    forecasts = predictor.predict([query.prompt for query in queries])
    long, lengths = forecasts[::2], [query.lengths for query in queries[::2]]
    assert coverage(long, lengths, 512, [0.5, 0.8]) == pytest.approx([0.5, 0.8], abs=0.07)
    assert np.mean([1 - f.cdf[-1] for f in long]) == pytest.approx(5 / 106, abs=0.03)
    assert all(f.longest_quantile(0.5) > f.quantile(0.5) for f in long)
    assert np.median([f.remaining(300) for f in long]) == pytest.approx(55, abs=20)


def test_the_probe_reads_the_jobs_own_prefill(tiny_llama, probe):
    engine = engine_for(tiny_llama, max_step_tokens=7, max_rows=3)  # chunks cut through the tails
    predictor, prompts = load_predictor(probe, engine), ["1 no", "2 ZZZZZZZZ", "1 no", "3 no, no"]
    params = SamplingParams(max_tokens=4, ignore_eos=True)
    requests = [make_request(i, engine.tokenizer.encode(p), params) for i, p in enumerate(prompts)]
    policy = LengthAware()
    list(answers(engine.core(policy, "live", forecaster_for(predictor, policy, engine)), requests))
    assert predictor.work.tokens == 0
    for request, alone in zip(requests, predictor.predict(prompts), strict=True):
        np.testing.assert_allclose(request.forecast.cdf, alone.cdf, atol=1e-3)


@pytest.mark.parametrize("policy", [LengthAware(), SequenceScheduling()], ids=["lpp", "paper"])
def test_a_predictor_changes_no_answer(tiny_llama, probe, lora, policy):
    prompts, params = ["1 no", "", "2 ZZZZZZZZ", [5, 6]], SamplingParams(max_tokens=9)
    options = {"dtype": "float32", "kv_tokens": 4096, "max_rows": 2, "policy": policy}
    expected = LLM(tiny_llama, **options).generate(prompts, params)
    for folder in (probe, lora):
        outputs = LLM(tiny_llama, predictor=folder, **options).generate(prompts, params)
        assert outputs == expected
        assert outputs[0].forecast


@pytest.mark.parametrize("reply", ["", "0", "quite long", "99999"])
def test_a_useless_estimate_is_marked_and_stands_for_the_limit(engine, reply, monkeypatch):
    monkeypatch.setattr(PerceptionOnly, "replies", lambda *_, **__: [reply])
    predictor = PerceptionOnly()
    predictor.bind(engine, 512)
    (forecast,) = predictor.predict(["hi"])
    assert (forecast.length, forecast.usable) == (512, False)


def test_reading_an_estimate():
    assert [first_number(t) for t in ("about 1,200 words", "100-150.", "none")] == [1200, 125, None]
    assert PerceptionInAdvance.parse(" 40 words\n\n1. Mix.") == (40, "1. Mix.")
    assert PerceptionInAdvance.parse(" a few\n1. Mix.")[0] is None


def test_metrics_on_a_case_worked_by_hand():
    row = accuracy([100, 200, 300, 400], [150, 100, 301, 501])
    assert (row["error"], row["acc50"], row["acc100"], row["underestimated"]) == (
        63,
        0.5,
        0.75,
        0.75,
    )
    assert row["kendall_tau"] == pytest.approx((5 - 1) / 6)
    uniform = Forecast(50, np.array([0.0, 100]), np.array([0.0, 0.8]))
    assert coverage([uniform], [(10, 60, 90, 100)], 100, [0.4, 0.9]) == pytest.approx([0.25, 0.875])


def test_a_folder_that_is_no_predictor_is_refused(probe, tmp_path):
    manifest = json.loads((probe / "predictor.json").read_text())
    for change, message in (
        ({"format": 99}, "newer lpp"),
        ({"kind": "this.Zen"}, "import"),
        ({}, "incomplete"),
    ):
        (tmp_path / "predictor.json").write_text(json.dumps(manifest | change))
        with pytest.raises(UserError, match=message):
            load_predictor(tmp_path)
    with pytest.raises(UserError, match="not a predictor"):
        load_predictor(tmp_path / "nowhere")
