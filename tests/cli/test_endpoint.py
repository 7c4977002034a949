"""`nemo-vlm-evaluate endpoint=URL`, against a real server and against faulty ones on loopback."""

import base64
import io
import json
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

import nemo_vlm.cli.evaluate_job  # imported once, before the commands are forked
import nemo_vlm.training.run  # noqa: F401
from nemo_vlm.data.conversation import Conversation, Turn
from nemo_vlm.evaluation.endpoint import client
from nemo_vlm.evaluation.endpoint.chat import question_fields, read_completion
from tests.support.commands import read_metrics, run_command, start_command
from tests.support.published import tiny_checkpoint
from tests.support.serving import printed_commands, serving

pytestmark = pytest.mark.slow

KEY, COUNT = "sk-a/secret-key", 6


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def completion(text):
    return json.dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})


@contextmanager
def server(fault=lambda number, attempt: None, models=("tiny",)):
    """Serves "answer N" to "question N", unless `fault` returns a response, "stall" or "drop"."""
    requests, attempts = [], Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.headers, None))
            self.respond(200, json.dumps({"data": [{"id": name} for name in models]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.headers, body))
            number = int(body["messages"][-1]["content"][-1]["text"].split()[-1])
            attempts[number] += 1
            match fault(number, attempts[number]):
                case None:
                    self.respond(200, completion(f" answer {number}\n"))
                case "stall":  # each byte comes in time, and the whole response never does
                    self.respond(200, "", {"Content-Length": "1000"})
                    with suppress(OSError):
                        for _ in range(200):
                            self.wfile.write(b" ")
                            time.sleep(0.1)
                case tuple(response):
                    self.respond(*response)

        def respond(self, status, text, headers=None):
            self.send_response(status)
            for name, value in ({"Content-Length": len(text)} | (headers or {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.02,), daemon=True).start()
        http.url = f"http://127.0.0.1:{http.server_port}"
        http.requests, http.attempts = requests, attempts
        try:
            yield http
        finally:
            http.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Questions with an image each. The last reference is not what the mock server answers."""
    folder, random, records = tmp_path_factory.mktemp("endpoint"), np.random.default_rng(0), []
    for number in range(COUNT):
        pixels = random.integers(0, 256, (2, 2, 3), dtype=np.uint8)
        sideways = Image.Exif()
        sideways[274] = 6 if number == 1 else 1
        name = f"{number}.{('jpg', 'jpg', 'tiff')[number % 3]}"
        Image.fromarray(pixels).resize((32, 20)).save(folder / name, exif=sideways)
        answer = f"answer {number % (COUNT - 1)}"
        records.append({"image": name, "question": f"question {number}", "answer": answer})
    (folder / "val.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


@pytest.fixture
def evaluate(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_WAIT_SECONDS", 0.01)

    def run(url, *overrides, start=run_command, **env):
        paths = f"data.val={folder / 'val.jsonl'}", f"cache_dir={folder / 'cache'}"
        env = {"NEMO_VLM_API_KEY": KEY} | env
        return start(
            "evaluate", f"endpoint={url}", *paths, f"run_dir={tmp_path}", *overrides, env=env
        )

    return run


def assert_complete(result, folder):
    assert result.code == 0, result.err
    predictions = [row["prediction"] for row in rows(folder / "predictions.jsonl")]
    assert predictions == [f"answer {number}" for number in range(COUNT)]
    assert read_metrics(folder)[0]["val/exact_match"] == pytest.approx(5 / 6)
    assert not (folder / "unfinished.jsonl").exists()


def test_a_server_gets_each_question_with_its_image_and_the_settings(evaluate, folder, tmp_path):
    schema = {"type": "object"}
    with server() as http, server() as proxy:
        result = evaluate(
            http.url,
            *("data.system=Be brief.", f"generation.json_schema={json.dumps(schema)}"),
            **dict.fromkeys(("HTTP_PROXY", "http_proxy", "ALL_PROXY"), proxy.url),
            **{"NO_PROXY": None, "no_proxy": None},
        )
    assert_complete(result, tmp_path)
    assert "the server ignores generation.json_schema" in result.err
    assert not proxy.requests
    assert {headers["Authorization"] for headers, _ in http.requests} == {f"Bearer {KEY}"}
    bodies = sorted((b for _, b in http.requests if b), key=lambda b: str(b).split("question")[1])
    images = []
    for body in bodies:
        assert (body["model"], body["temperature"]) == ("tiny", 0)
        assert body["response_format"]["json_schema"]["schema"] == schema
        system, user = body["messages"]  # and no answer
        assert system == {"role": "system", "content": "Be brief."}
        images.append(base64.b64decode(user["content"][0]["image_url"]["url"].partition(",")[2]))
    assert images[0] == (folder / "0.jpg").read_bytes()
    upright, from_tiff = (Image.open(io.BytesIO(image)) for image in images[1:3])
    assert (upright.size, upright.getexif().get(274), from_tiff.format) == ((20, 32), None, "PNG")


def test_stalls_rate_limits_and_errors_are_retried(evaluate, tmp_path):
    faults = ["stall", (429, "", {"Retry-After": "1"}), (503, ""), "drop", (200, "<html>"), None]
    times = []

    def fault(number, attempt):
        times.extend([time.monotonic()] * (number == 1))
        return faults[number] if attempt == 1 else None

    with server(fault) as http:
        assert_complete(evaluate(http.url, "endpoint_timeout_seconds=1"), tmp_path)
    assert all(http.attempts[number] > 1 for number in range(5))
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((429, "slow down"), "HTTP 429 (slow down). Lower endpoint_concurrency"),
        ((401, f"bad key {KEY}\x1b[2J"), "HTTP 401 (bad key <hidden>"),
        ((400, f"too long for {KEY}"), "4: the server returned HTTP 400 (too long"),
        pytest.param("stall", "did not answer within 1 seconds", marks=pytest.mark.exhaustive),
    ],
)
def test_a_failure_loses_no_answer_and_shows_no_key(evaluate, tmp_path, response, message):
    settings, failing = ("endpoint_timeout_seconds=1", "endpoint_retries=1"), {3}
    with server(lambda number, _: response if number in failing else None) as http:
        failed = evaluate(http.url, *settings, "endpoint_concurrency=1")
        assert failed.code == 1 and "Traceback" not in failed.err
        assert message in failed.err and "3 answers are saved" in failed.err
        written = [file.read_text() for file in tmp_path.iterdir()]
        assert not any(KEY in text or "\x1b" in text for text in (failed.out, failed.err, *written))
        failing.clear()
        assert_complete(evaluate(http.url), tmp_path)
    assert [http.attempts[number] for number in (0, 1, 2, 4, 5)] == [1] * 5


def test_a_killed_evaluation_reuses_only_the_answers_to_the_same_requests(evaluate, tmp_path):
    failing, saved = {4}, tmp_path / "unfinished.jsonl"
    with server(lambda number, _: "stall" if number in failing else None) as http:
        running = evaluate(http.url, start=start_command)
        running.wait_until(lambda: saved.exists() and saved.read_text().count("\n") == COUNT - 1)
        running.kill()
        running.wait()
        failing.clear()
        before = saved.read_text() + '{"request": "ab'
        for overrides, sent in ((), 1), (("generation.max_new_tokens=9",), COUNT):
            saved.write_text(before)
            http.attempts.clear()
            assert_complete(evaluate(http.url, *overrides), tmp_path)
            assert http.attempts.total() == sent


def test_a_record_that_the_server_rejects_is_a_bad_sample(evaluate, tmp_path):
    with server(lambda number, _: (500, "no") if number == 2 else None) as http:
        result = evaluate(http.url, "data.max_bad_fraction=0.2", "endpoint_retries=0")
    assert result.code == 0, result.err
    assert [row["line"] for row in rows(tmp_path / "skipped.jsonl")] == [3]
    assert read_metrics(tmp_path)[0]["val/skipped"] == 1


def test_a_redirect_is_not_followed(evaluate):
    with (
        server() as other,
        server(lambda *_: (307, "", {"Location": f"{other.url}/v1/chat/completions"})) as http,
    ):
        result = evaluate(http.url)
    assert result.code == 1 and f"redirects to {other.url}" in result.err
    assert not other.requests


def test_mistakes_get_short_errors_before_any_record_is_sent(evaluate):
    with server(models=("a", "b")) as http:
        for url, overrides, message in [
            (http.url, [], "Name one with endpoint_model=. a, b"),
            (http.url.removeprefix("http://"), [], "not a web address"),
            (http.url.replace("//", "//me:hunter2@"), [], "cannot hold a password"),
            (http.url, ["endpoint_concurrency=0"], "must be above 0"),
            (http.url, ["model.quantize=nf4"], "runs no model"),
            (http.url, ["data.chat_template=with_tools"], "runs no model"),
            (http.url, ["api_key=hunter2"], "NEMO_VLM_API_KEY"),
            ("null", ["model=perceiver_tiny", "endpoint_retries=1"], "Add endpoint=URL"),
        ]:
            result = evaluate(url, *overrides)
            assert result.code == 1 and message in result.err, result.err
            assert "hunter2" not in result.err and "Traceback" not in result.err
    assert not http.attempts


def test_the_server_and_the_baseline_get_the_runs_prompt(evaluate, folder, tmp_path):
    run = folder / "brief"
    data = f"data.train={folder / 'val.jsonl'}", "data.system=Be brief.", "data.num_workers=0"
    settings = "trainer.max_steps=1", "logger=none", f"cache_dir={folder / 'cache'}"
    assert run_command("train", *data, *settings, f"run_dir={run}").code == 0
    with server() as http:
        layout = "trainer.devices=2", "generation.max_new_tokens=2"
        assert_complete(evaluate(http.url, f"baseline={run}", *layout), tmp_path)
    assert http.attempts.total() == COUNT
    assert all(body["messages"][0]["content"] == "Be brief." for _, body in http.requests if body)
    (scores,) = read_metrics(tmp_path)
    assert scores["difference/exact_match"] == pytest.approx(5 / 6)
    assert "baseline/loss" in scores and "val/loss" not in scores


@pytest.mark.exhaustive
def test_transformers_serve_gets_the_runs_scores(evaluate, folder, tmp_path):
    model = f"model.pretrained={tiny_checkpoint('smolvlm', folder / 'base')}"
    data = f"data.train={folder / 'val.jsonl'}", "data.system=Be brief.", "data.num_workers=0"
    settings = "trainer.max_steps=40", "optim.lr=3e-3", "logger=none", "checkpoint.export=false"
    run, cache = folder / "served", f"cache_dir={folder / 'cache'}"
    trained = run_command("train", "model=auto", model, *data, *settings, cache, f"run_dir={run}")
    assert trained.code == 0, trained.err
    exported = run_command("export", f"model.pretrained={run}", "out=export", cwd=folder)
    with serving(printed_commands(exported.out)["transformers"], folder) as url:
        result = evaluate(url, f"baseline={run}", "generation.max_new_tokens=20")
    assert result.code == 0, result.err
    predictions = rows(tmp_path / "predictions.jsonl")
    assert [p["prediction"] for p in predictions] == [p["baseline_prediction"] for p in predictions]
    (scores,) = read_metrics(tmp_path)
    assert scores["val/exact_match"] == scores["baseline/exact_match"] > 0.5


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (("4\nmore", "2\n2", True), ("<think>\n2\n2\n</think>\n\n4", False)),
        (("", "2 and", True), ("<think>\n2 and", True)),
        (("<think>\na\n</think>\n\n4\n5", "", False), ("<think>\na\n</think>\n\n4", False)),
    ],
)
def test_reasoning_and_stop_strings_are_read_as_a_local_models_are(reply, expected):
    assert read_completion(client.Completion(*reply), ("\n",)) == expected


def test_tool_results_are_linked_to_their_calls():
    calls = tuple(
        {"type": "function", "function": {"name": n, "arguments": {"x": 1}}} for n in "ab"
    )
    turns = Turn("user", ("q",)), Turn("assistant", (), tool_calls=calls)
    turns += Turn("tool", ("1",)), Turn("tool", ("2",)), Turn("assistant", ("done",))
    _, asked, *results = question_fields(Conversation(turns), lambda t: "".join(t.parts))[
        "messages"
    ]
    assert [call["id"] for call in asked["tool_calls"]] == [r["tool_call_id"] for r in results]
    assert asked["tool_calls"][1]["function"] == {"name": "b", "arguments": '{"x": 1}'}
