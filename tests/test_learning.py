"""Learning lengths from traffic, and `lpp replay`."""

import asyncio
import json
import random
from heapq import heappop, heappush

import numpy as np
import pytest
from mock_server import Mock
from serving import chat, on_loop, serving, until
from sklearn.linear_model import Ridge

from lpp.cli import main
from lpp.cluster.slots import Job, Servers, Speed
from lpp.data.chats import as_chat
from lpp.data.timed_logs import read_log
from lpp.errors import UserError
from lpp.perception import length_model
from lpp.perception.features import features
from lpp.perception.learner import Learner, Scorecard
from lpp.perception.length_model import LengthModel
from lpp.scheduling import Forecast
from lpp.serving.call import settings_of, with_settings


def traffic(count, seed=0, essay=400, name=10):
    """Lengths spread by a factor of 1.35 around those of two kinds of request."""
    rng = random.Random(seed)
    for _ in range(count):
        kind, typical = rng.choice([("an essay", essay), *[("a name", name)] * 3])
        yield (
            f"Write {kind} about topic {rng.random()}",
            round(typical * rng.lognormvariate(0, 0.3)),
        )


def row(text):
    return features(as_chat(text))


def taught(pairs, limit=10**6, model=None):
    model = model or LengthModel()
    for text, length in pairs:
        model.learn(row(text), min(length, limit), length >= limit)
    return model


def test_it_is_calibrated_follows_a_change_and_keeps_bounded(monkeypatch):
    monkeypatch.setattr(length_model, "WINDOW", 512)
    model = taught(traffic(600))
    later = [(model.forecast(row(text)), length) for text, length in traffic(500, 1)]
    for q in (0.5, 0.9):
        assert np.mean([length <= f.quantile(q) for f, length in later]) == pytest.approx(
            q, abs=0.08
        )
    taught(traffic(600, 2, essay=10, name=400), model=model)
    assert model.forecast(row("Write an essay about topic 0.1234567890123456")).length < 20
    assert len(model.rows) == 512


def test_its_scores_are_those_of_ridge_regression():
    model = taught(pairs := list(traffic(400)))
    used = np.unique(np.concatenate([r.indices for r in model.rows]))
    inputs = np.zeros((400, len(used)))
    for i, (indices, values) in enumerate(model.rows):
        inputs[i, used.searchsorted(indices)] = values
    ranks = np.argsort(np.argsort([length for _, length in pairs])) / 400 - 0.5
    expected = Ridge(1.0, fit_intercept=False).fit(inputs, ranks).predict(inputs)
    assert inputs @ model.averaged[used] == pytest.approx(expected, abs=0.08)


def test_a_cut_answer_is_only_a_lower_bound():
    rng, model = random.Random(0), LengthModel()
    for text, length in traffic(900):
        limit = rng.choice([50, 50, 10**6])  # most essays are abandoned early
        model.learn(row(text), min(length, limit), length > limit)
    assert model.forecast(
        row("Write an essay about topic 0.1234567890123456")
    ).length == pytest.approx(400, rel=0.25)


def test_short_answers_that_end_first_do_not_bias_it():
    learner, ends = Learner(), []
    for i, (text, length) in enumerate(traffic(400)):
        learner.forecast(as_chat(text), i)
        learner.began(i)
        heappush(ends, (i + length, i, length))
        while ends and ends[0][0] <= i:
            learner.ended(*heappop(ends)[1:], cut=False)
            while learner.learn_one():
                pass
    learned = learner.model.lengths[: learner.model.seen].tolist()
    assert learned and learned == [length for _, length in traffic(len(learned))]


def test_a_backlog_of_answers_is_bounded(monkeypatch):
    monkeypatch.setattr("lpp.perception.learner._MOST_HELD", 10)
    learner = Learner()
    for i in range(50):
        learner.forecast(as_chat("Hi"), i)
        learner.began(i)
        if i:  # the first never ends
            learner.ended(i, i, cut=False)
    assert sum(iter(learner.learn_one, False)) == 11 and learner.model.lengths[10] == 49


def test_it_reads_settings_and_the_system_prompt_and_distrusts_noise():
    def asked(effort, system):
        messages = [{"role": "system", "content": system}, *as_chat("Go")]
        return features(with_settings(messages, settings_of({"reasoning_effort": effort})))

    rng, model = random.Random(0), LengthModel()
    for _ in range(400):
        effort, system = rng.choice(["low", "high"]), rng.choice(["Be brief", "Be thorough"])
        model.learn(
            asked(effort, system), 10 * 8 ** (effort == "high") * 3 ** ("th" in system), False
        )
    medians = [
        model.forecast(asked(e, s)).length
        for e in ("low", "high")
        for s in ("Be brief", "Be thorough")
    ]
    assert medians == sorted(set(medians))
    texts, lengths = map(list, zip(*traffic(600), strict=True))
    rng.shuffle(lengths)
    assert not taught(zip(texts, lengths, strict=True)).forecast(row("Write an essay")).usable


def test_a_scorecard_worked_by_hand():
    card = Scorecard()
    for guess, length, cut in ((10, 5, False), (30, 20, False), (20, 40, False), (50, 8, True)):
        card.add(Forecast(guess), length, cut)
    # The first is below the three others and the second below the third, of which one is wrong.
    assert (card.kendall_tau(), card.coverage()) == (0.5, pytest.approx(2 / 3))


@on_loop
async def test_a_server_learns_reorders_and_remembers(tmp_path):
    pairs, state = dict(traffic(120)), ["--slots", 1, "--state", tmp_path / "state"]
    async with serving(mock := Mock(lengths=pairs), *state) as client:
        for text in pairs:
            await client.post(chat(text))
        with pytest.raises(UserError, match="another lpp serve"):
            async with serving(Mock(), *state):
                pass
    async with serving(mock := Mock(), *state) as client:
        essay, name = (
            f"Write {kind} about topic 0.1234567890123456" for kind in ("an essay", "a name")
        )
        _, long = await client.post(chat(essay), "/v1/lengths")
        assert 150 < long["median"] < long["p90"] and long["mean"] > 150
        assert (await client.post(chat(essay, max_tokens=7), "/v1/lengths"))[1]["p90"] == 7
        mock.gate.clear()
        calls = []
        for text in ("first", essay, name):
            calls.append(client.begin(chat(text)))
            await until(lambda: mock.open + client.service.waiting == len(calls))
        mock.gate.set()
        await asyncio.gather(*calls)
        assert [body["messages"][0]["content"] for body in mock.seen] == ["first", name, essay]
    (tmp_path / "state" / length_model.FILE).write_bytes(b"cut")
    with pytest.raises(UserError, match="is damaged"):
        async with serving(Mock(), *state):
            pass


def test_slots_and_their_fitted_speed_worked_by_hand():
    # Alone, a token takes 1 s; beside another, 2 s. The third waits for the second's slot.
    jobs = [Job(as_chat("a"), 0, 99, length, False) for length in (10, 2, 3)]
    began, ended = Servers(1, 2, Speed(1, 1)).serve(jobs, [0, 1, 2], "arrival")
    assert (began.tolist(), ended.tolist()) == ([0, 1, 5], [15, 5, 11])

    jobs = [Job(as_chat(text), 0, 9999, length, False) for text, length in traffic(300)]
    began, ended = Servers(1, 4, Speed(0.02, 0.005)).serve(jobs, list(range(0, 600, 2)), "arrival")
    assert Speed.fit(jobs, began, ended, np.zeros(300))[:2] == pytest.approx((0.02, 0.005), rel=0.1)


def test_prompts_that_only_look_short_cannot_starve_the_others():
    jobs = [Job(as_chat("a"), 0, 4096, 400, False)] * 800
    looks = [Forecast.exact(1), Forecast.exact(400)]
    began, _ = Servers(1, 1, Speed(1)).serve(jobs, [0] * 800, "lpp", lambda i: looks[i == 5])
    assert 5 < (began < began[5]).sum() < 600


@pytest.fixture
def replay(tmp_path, monkeypatch):
    def run(rows, *options, draw=False):
        (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
        with monkeypatch.context() as patch:
            if not draw:
                patch.setattr("lpp.commands.replay.write_report", lambda *_: None)
                patch.setattr("lpp.commands.replay._LOADS", ())
            status = main(["replay", str(log), "-o", str(tmp_path / "out"), *options])
        return status or {
            r["name"]: r
            for r in json.loads((tmp_path / "out" / "results.json").read_text())["rows"]
        }

    return run


@pytest.mark.slow
def test_replay_shows_a_gain_only_where_there_is_one(replay, tmp_path, capsys):
    rows = [{"prompt": text, "usage": {"completion_tokens": n}} for text, n in traffic(500)]
    got = replay(rows, "--slots", "1", draw=True)
    assert (
        got["oracle"]["mean_latency_s"]
        <= got["lpp"]["mean_latency_s"]
        < 0.7 * got["arrival"]["mean_latency_s"]
    )
    assert {"online.png", "learning.png", "report.html"} < {
        f.name for f in (tmp_path / "out").iterdir()
    }
    assert "would lower" in (said := capsys.readouterr().out) and "no timestamps" in said
    replay(
        [
            row | {"timestamp": f"2027-01-04T{i // 60:02}:{i % 60:02}:00"}
            for i, row in enumerate(rows)
        ]
    )
    assert "nothing to gain" in capsys.readouterr().out
    assert replay([rows[0] | {"timestamp": 5}, *rows]) == replay([{"prompt": "Hi"}] * 9) == 2


@on_loop
async def test_a_servers_log_trains_a_predictor_and_replays_to_a_server(replay, tmp_path):
    from scripts import command

    pairs, log = dict(traffic(100)), tmp_path / "served.jsonl"
    async with serving(Mock(lengths=pairs), "--log", log) as client:
        for text in pairs:
            await client.post(chat(text, max_tokens=450))
    assert "online" in command(
        "train_predictor", tmp_path / "mine", "predictor=online", f"data.path={log}"
    )
    async with serving(
        mock := Mock(lengths=pairs), "--predictor", tmp_path / "mine" / "predictor"
    ) as client:
        assert "lpp_forecast_answers_learned 80" in (await client.get("/metrics"))[1]
        rows = map(json.loads, log.read_text().splitlines())
        got = await asyncio.to_thread(replay, rows, "--url", client.url, "--rate", "500")
    assert got["live"]["mean_latency_s"] > 0 and not got["live"]["failed"]
    assert [body["max_tokens"] for body in mock.seen] == [450] * 100


def test_a_log_as_a_spreadsheet_saves_it(tmp_path):
    cells = ['"1,450"', "1.450", "1 450", "1.45E+03", "1450.0"]
    (log := tmp_path / "log.csv").write_text(
        "prompt,num_tokens\n" + "".join(f"a,{c}\n" for c in cells)
    )
    assert [row.length for row in read_log(log)] == [1450] * 5
    log.write_text("prompt,num_tokens,timestamp\na,5,46401.3958\nb,5,46401.3959\n")
    with pytest.raises(UserError, match="a spreadsheet's days"):
        list(read_log(log))
